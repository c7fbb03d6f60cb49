"""`casfs download` of a model, with no daemon, over HTTPS."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.bench.commands import CASFS, Done, run
from tools.bench.downloads import Folder, fill_page_cache, sharded_model, size_of, store_directory
from tools.bench.jobs import job
from tools.bench.node import empty_node
from tools.bench.results import MB, Result
from tools.bench.rig import Rig, note

_PROCESSES = 4


def _download(rig: Rig, model: Folder, cache: Path) -> Done:
    env = rig.fast_link.env | {"CASFS_STORE": model.store, "CASFS_DOWNLOAD_DIR": str(cache)}
    done = run(*CASFS, "download", "--quiet", "--json", model.image, env=env)
    if size_of(folder := Path(json.loads(done.output)["path"])) != model.size:
        raise RuntimeError(f"{folder} does not have all of {model.image}")
    return done


@job("download", "`casfs download` of 2 GB of bf16 shards, behind the fast link")
def download(rig: Rig, result: Result) -> None:
    model, ours, warms = sharded_model(rig), [], []
    for _ in range(rig.runs):
        fill_page_cache(store_directory(rig))
        with empty_node(rig, model.store, link=rig.fast_link) as node:
            warms.append(model.size / MB / node.casfs("warm", model.image, "--all").seconds)
        fill_page_cache(store_directory(rig))
        with rig.scratch() as cache:
            ours.append(model.size / MB / _download(rig, model, cache).seconds)
        note(f"  download {ours[-1]:.0f} MB/s, warm {warms[-1]:.0f} MB/s")
    result.ratio("against `warm --all`", ours, warms, "MB/s", at_least=0.9)


@job("download-shared", "The same by four processes at once, and then once more")
def download_shared(rig: Rig, result: Result) -> None:
    model, link = sharded_model(rig), rig.fast_link
    link.take_counts()
    with rig.scratch() as cache:
        _download(rig, model, cache)
    alone = link.take_counts().bytes / MB
    together, again = [], []
    for _ in range(rig.runs):
        with rig.scratch() as cache, ThreadPoolExecutor(_PROCESSES) as pool:
            list(pool.map(lambda cache: _download(rig, model, cache), [cache] * _PROCESSES))
            together.append(link.take_counts().bytes / MB)
            again.append(json.loads(_download(rig, model, cache).output)["fetched"])
            link.take_counts()
    # The weights are stored compressed, so the model's own size would be too easy a baseline.
    result.ratio("fetched by four, against one", together, [alone], "MB", at_most=1.02)
    result.figure("chunks fetched by a second call", again, "bytes", at_most=0)
