"""A program that loads a model from an image volume, on an empty node, over HTTPS."""

import functools
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from tools.bench.baselines import under_runc, warm
from tools.bench.commands import CASFS, Done, run
from tools.bench.downloads import (
    STORE,
    Folder,
    fill_page_cache,
    indexed,
    s5cmd_download,
    served_folder,
    sharded_model,
    size_of,
    store_directory,
)
from tools.bench.jobs import job
from tools.bench.links import StoreLink
from tools.bench.node import empty_node
from tools.bench.programs import python
from tools.bench.results import MB, Result
from tools.bench.rig import Rig, note
from tools.bench.synthetic import GB

LOADER = "loader"
_HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_AGAINST = "against s5cmd and then a warm start"
LOAD = python(
    "import glob, torch, safetensors.torch as s\n"
    "shards = map(s.load_file, sorted(glob.glob('/mnt/*.safetensors')))\n"
    "print(sum(int(t.view(torch.int32).sum(dtype=torch.int32)) for shard in shards for t in shard.values()))"
)
_STREAM = (
    "import os, torch\n"
    "os.environ.update({env!r}, RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING='0', RUNAI_STREAMER_CONCURRENCY='16')\n"
    "from runai_model_streamer import SafetensorsStreamer\n"
    "with SafetensorsStreamer() as s:\n"
    "    s.stream_files({urls!r})\n"
    "    print(sum(int(t.view(torch.int32).sum(dtype=torch.int32)) for _, t in s.get_tensors()))"
)


def _download_from_hub(folder: Path) -> None:
    import huggingface_hub

    folder.mkdir()
    shutil.copy(huggingface_hub.hf_hub_download(_HUB_MODEL, "model.safetensors"), folder / "model.safetensors")


def _arguments(rig: Rig, model: Folder) -> list[str]:
    image = indexed(rig, LOADER, lambda: f"oci:{rig.image(LOADER)}")
    return ["--mount", f"type=image,src={model.image},dst=/mnt", image, "--", *LOAD]


def with_profile(rig: Rig, model: Folder) -> Folder:
    """Return another image of the same files, after recording its profile and the program's."""

    def link_files(folder: Path) -> None:
        folder.mkdir()  # The folder's own time is what makes this another image.
        for file in model.path.iterdir():
            (folder / file.name).hardlink_to(file)

    def profile(_: Path) -> None:
        arguments = _arguments(rig, twin)
        with empty_node(rig, str(store_directory(rig)), link=rig.fast_link) as node:
            node.casfs("profile", *arguments)

    twin = served_folder(rig, f"{model.image}-profiled", link_files)
    rig.prepared(f"stores/recorded/{twin.image}", profile)
    return twin


def _downloaded_first(rig: Rig, model: Folder, link: StoreLink) -> Done:
    warm(rig, LOADER, LOAD)
    with rig.scratch() as scratch:
        download = s5cmd_download(model, link, scratch)
        start = under_runc(rig, LOADER, LOAD, volume=scratch)
    return Done(download.seconds + start.seconds, start.output, download.cpu + start.cpu)


def _cold(rig: Rig, model: Folder, link: StoreLink, *options: str) -> Done:
    fill_page_cache(store_directory(rig))
    with empty_node(rig, STORE, link=link) as node:
        return node.with_later_work(node.casfs("run", *options, *_arguments(rig, model)))


def _streamed(rig: Rig, model: Folder) -> Done:
    bundle = rig.certificates.bundle
    env = {name: value.replace(str(bundle.parent), "/mnt") for name, value in rig.fast_link.env.items()}
    warm(rig, LOADER, LOAD)
    fill_page_cache(model.path)
    return under_runc(rig, LOADER, python(_STREAM.format(env=env, urls=model.urls)), volume=bundle.parent)


def _in_turn(rig: Rig, ways: Mapping[str, Callable[[], Done]]) -> dict[str, list[Done]]:
    runs = []
    for _ in range(rig.runs):
        runs.append({name: way() for name, way in ways.items()})
        note("  " + ", ".join(f"{name} {done.seconds:.2f} s" for name, done in runs[-1].items()))
    if len(sums := {done.output.split()[-1] for each in runs for done in each.values()}) != 1:
        raise RuntimeError(f"the weights have different sums: {sums}")
    return {name: [each[name] for each in runs] for name in ways}


def _add_rows(
    result: Result, label: str, model: Folder, ours: list[Done], theirs: list[Done], at_most: float | None = None
) -> None:
    result.ratio(label, [done.seconds for done in ours], [done.seconds for done in theirs], at_most=at_most)
    cpu, their_cpu = ([done.cpu / model.size * GB for done in side] for side in (ours, theirs))
    result.ratio(f"{label}: CPU for a GB, the program's included", cpu, their_cpu, "core-s")


def _shards(rig: Rig, result: Result, link: StoreLink, at_most: float) -> None:
    model = sharded_model(rig)
    done = _in_turn(
        rig,
        {
            "s5cmd": functools.partial(_downloaded_first, rig, model, link),
            "profiles": functools.partial(_cold, rig, with_profile(rig, model), link),
            "the program's profile": functools.partial(_cold, rig, model, link),
        },
    )
    _add_rows(result, f"with profiles, {_AGAINST}", model, done["profiles"], done["s5cmd"], at_most)
    label = f"with none for the model, {_AGAINST}"
    _add_rows(result, label, model, done["the program's profile"], done["s5cmd"], at_most)


@job("shards", "Importing torch, then loading and summing 2 GB of bf16 shards, behind the fast link")
def shards(rig: Rig, result: Result) -> None:
    _shards(rig, result, rig.fast_link, 1.1)


@job("shards-slow", "The same behind the reference link")
def shards_slow(rig: Rig, result: Result) -> None:
    _shards(rig, result, rig.reference_link, 0.75)


@job("shards-no-profile", "The same behind the fast link, with no profile for either image")
def shards_without_profile(rig: Rig, result: Result) -> None:
    model, link = sharded_model(rig), rig.fast_link
    ours = functools.partial(_cold, rig, with_profile(rig, model), link, "--no-prefetch")
    done = _in_turn(rig, {"s5cmd": functools.partial(_downloaded_first, rig, model, link), "casfs": ours})
    _add_rows(result, f"with no profiles, {_AGAINST}", model, done["casfs"], done["s5cmd"], 1.25)


@job("shards-streamer", "The same with profiles, beside the Run:ai streamer")
def shards_beside_streamer(rig: Rig, result: Result) -> None:
    model = sharded_model(rig)
    ours = functools.partial(_cold, rig, with_profile(rig, model), rig.fast_link)
    done = _in_turn(rig, {"Run:ai": functools.partial(_streamed, rig, model), "casfs": ours})
    _add_rows(result, "against the Run:ai streamer on a warm node", model, done["casfs"], done["Run:ai"])


@job("hub-model", f"The same for {_HUB_MODEL}, 269 MB of bf16 in one file")
def hub_model(rig: Rig, result: Result) -> None:
    model = served_folder(rig, "smollm2", _download_from_hub)
    for name, link in (("fast link", rig.fast_link), ("reference link", rig.reference_link)):
        ours = functools.partial(_cold, rig, with_profile(rig, model), link)
        done = _in_turn(rig, {"s5cmd": functools.partial(_downloaded_first, rig, model, link), "casfs": ours})
        _add_rows(result, f"{name}: with profiles, {_AGAINST}", model, done["casfs"], done["s5cmd"])
    with rig.scratch() as store:
        run(*CASFS, "index", "--store", store, f"path:{model.path}", model.image)
        result.ratio("stored size against the file's", [size_of(store) / MB], [model.size / MB], "MB", at_most=0.69)
