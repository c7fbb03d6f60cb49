"""Finds the weights that a container's processes have mapped into memory.

A server that maps its weights touches few of them before it is ready, and needs the rest for its first request.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from casfs.containers.images import Images
from casfs.control.client import ContainerRoot
from indexer.format.large_files import LARGE

_MAPPED_PATH = re.compile(rb"^(?:\S+ +){5}(/.*)$", re.MULTILINE)
# In a program's own image, large mapped files are also locale archives and Java's modules, of which little is read.
_WEIGHTS = re.compile(r"\.(safetensors|gguf|ggml|pt|pth|bin|ckpt|onnx|onnx_data|tflite|npy|h5|msgpack)$")


def mapped_weights(images: Images, pids: Iterable[int]) -> Iterator[tuple[ContainerRoot, str, int]]:
    """Yield each file's mount, its path there, and its size."""
    for path in sorted(_mapped_paths(pids)):
        mount, inside = _locate(images, path)
        with contextlib.suppress(OSError):  # It lies in another kind of volume, or has been deleted.
            size = os.lstat(mount.path / inside).st_size
            if size >= LARGE and (mount is not images.root or _WEIGHTS.search(path.name)):
                yield mount, f"/{inside}", size


def _mapped_paths(pids: Iterable[int]) -> set[PurePosixPath]:
    paths: set[bytes] = set()
    for pid in pids:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            paths.update(_MAPPED_PATH.findall(Path(f"/proc/{pid}/maps").read_bytes()))
    return {PurePosixPath(os.fsdecode(path)) for path in paths}


def _locate(images: Images, path: PurePosixPath) -> tuple[ContainerRoot, PurePosixPath]:
    places = {"/": images.root} | {volume.target: mount for volume, mount in images.volumes.items()}
    target = max(filter(path.is_relative_to, places), key=len)
    return places[target], path.relative_to(target)
