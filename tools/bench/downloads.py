"""Large files behind sendstore: each folder is kept as an image, and as plain objects for s5cmd to download."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tools import servers
from tools.bench.commands import CASFS, Done, run
from tools.bench.links import StoreLink
from tools.bench.rig import Rig
from tools.bench.synthetic import TENSOR, write_weights

STORE = f"s3://{servers.BUCKET}/store"
_CONNECTIONS, _PART_MIB = 16, 16
"""s5cmd's defaults, 5 and 50, reach only half as much on the fast link."""
_SHARDS = 4


class Folder(NamedTuple):
    image: str
    path: Path
    store: str

    @property
    def size(self) -> int:
        return size_of(self.path)

    @property
    def urls(self) -> list[str]:
        return [f"s3://files/{self.image}/{name}" for name in sorted(os.listdir(self.path))]


def size_of(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def store_directory(rig: Rig, store: str = STORE) -> Path:
    """Where a store that sendstore serves can be written."""
    return rig.buckets / store.removeprefix("s3://")


def indexed(rig: Rig, image: str, source: Callable[[], str], store: str = STORE) -> str:
    """Add an image to a store, unless an earlier run has."""
    command = [*CASFS, "index", "--store", store_directory(rig, store)]
    rig.prepared(f"stores/indexed/{image}", lambda _: run(*command, source(), image))
    return image


def served_folder(rig: Rig, image: str, write: Callable[[Path], object], store: str = STORE) -> Folder:
    path = rig.prepared(f"files/{image}", write)
    return Folder(indexed(rig, image, lambda: f"path:{path}", store), path, store)


def indexed_folder(rig: Rig, image: str, write: Callable[[Path], object], store: str) -> Folder:
    """Like `served_folder`, for files that no baseline downloads. Once indexed they become holes, to spare the disk."""
    path = rig.directory / "files" / image

    def source() -> str:
        shutil.rmtree(path, ignore_errors=True)
        write(path)
        return f"path:{path}"

    indexed(rig, image, source, store)
    for file in path.iterdir():
        size = file.stat().st_size
        with file.open("wb") as hollow:
            hollow.truncate(size)
    return Folder(image, path, store)


def tensors_in(rig: Rig, gigabytes: float) -> int:
    return max(round(gigabytes * 1e9 * rig.scale / TENSOR), _SHARDS)


def sharded_model(rig: Rig) -> Folder:
    """2 GB of bf16 weights in four files, in `STORE`. No job records a profile for this image."""
    tensors = round(tensors_in(rig, 2) / _SHARDS)

    def write(folder: Path) -> None:
        for shard in range(1, _SHARDS + 1):
            write_weights(folder / f"model-{shard:05}-of-{_SHARDS:05}.safetensors", f"{shard}", tensors)

    return served_folder(rig, f"shards-{tensors * _SHARDS}", write)


def fill_page_cache(directory: Path) -> None:
    """A real store's disk is not the node's, so the server should not have to read from it during a measurement."""
    run("find", directory, "-type", "f", "-exec", "sh", "-c", 'cat "$@" >/dev/null', "sh", "{}", "+")


def s5cmd_script(folder: Folder, target: Path | str) -> str:
    """Return the lines for `s5cmd run` that download all the folder's files at once."""
    options = f"--concurrency {max(_CONNECTIONS // len(folder.urls), 5)} --part-size {_PART_MIB}"
    return "".join(f"cp {options} {url} {target}/\n" for url in folder.urls)


def s5cmd_download(folder: Folder, link: StoreLink, target: Path) -> Done:
    fill_page_cache(folder.path)
    (script := target / "s5cmd.txt").write_text(s5cmd_script(folder, target))
    return run("s5cmd", "--endpoint-url", link.url, "run", script, env=link.env)
