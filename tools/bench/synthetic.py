"""Inputs that no reference image has: very large files, very many files, and an image with one more layer."""

import io
import itertools
import json
import os
import shutil
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy
from blake3 import blake3

from indexer.ingest.chunking import cut_file
from tools.bench.commands import run

GB = 1_000_000_000
_BLOCK = 10_000_000
_SHAPE = (4096, 2048)
TENSOR = 2 * _SHAPE[0] * _SHAPE[1]
"""The bytes in each tensor of `write_weights`."""
_PERIOD, _STAMP = 256 << 10, 4096


def noise(seed: str, size: int) -> Iterator[bytes]:
    """Give incompressible bytes, the same for the same seed, in blocks of 10 MB."""
    for offset in range(0, size, _BLOCK):
        yield blake3(seed.encode()).digest(min(_BLOCK, size - offset), seek=offset)


def write_folder(folder: Path, blocks: Iterable[bytes]) -> None:
    """Make a folder with the one file `data`."""
    folder.mkdir(exist_ok=True)
    with (folder / "data").open("wb") as file:
        file.writelines(blocks)


def write_weights(path: Path, seed: str, tensors: int) -> None:
    """Write bf16 numbers as a safetensors file. Normal with a deviation of 0.02, they compress as real weights do.

    Drawing billions of numbers would take minutes. So one tensor is drawn, and each copy of it gets other signs and
    other low bits. That keeps the distribution, and leaves no two chunks alike.
    """
    dice, count = numpy.random.default_rng(list(seed.encode())), TENSOR // 2
    drawn = ((dice.standard_normal(count, numpy.float32) * numpy.float32(0.02)).view("u4") >> 16).astype("<u2")
    flips = dice.integers(1 << 16, size=count + tensors, dtype=numpy.uint16) & 0x800F
    entries = {
        f"layers.{seed}.{n}": {"dtype": "BF16", "shape": _SHAPE, "data_offsets": (n * TENSOR, (n + 1) * TENSOR)}
        for n in range(tensors)
    }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines((drawn ^ flips[n : n + count]).data for n in range(tensors))


def _stamp_that_cuts() -> bytes:
    """Find a block at which the chunker cuts. Holes alone would give a few huge chunks, which are too easy."""
    periods = 8
    for stamp in (blake3(b"%d" % seed).digest(_STAMP) for seed in itertools.count()):
        sample = stamp.ljust(_PERIOD, b"\0") * periods
        if len(list(cut_file(io.BytesIO(sample), len(sample), lambda *_: None).chunks())) >= periods:
            break
    return stamp


def write_sparse_folder(folder: Path, size: int) -> None:
    """Like `write_folder`, with 4 KiB of numbered noise in every 256 KiB: as many distinct chunks as real data has."""
    stamp = _stamp_that_cuts()
    folder.mkdir()
    with (folder / "data").open("wb") as file:
        for offset in range(0, size, _PERIOD):
            os.pwrite(file.fileno(), offset.to_bytes(8) + stamp[8:], offset)
        file.truncate(size)


def small_files(count: int) -> Iterator[tuple[str, bytes]]:
    """Give distinct text files of 200 to 2,200 bytes, 20 to a directory."""
    for number in range(count):
        text = blake3(b"%d" % number).hexdigest(100 + number * 7919 % 1000)
        yield f"lib/package{number // 1000}/part{number // 20 % 50}/module{number}.txt", text.encode()


def copy_layout(source: Path, target: Path) -> None:
    shutil.copytree(source / "blobs", target / "blobs", copy_function=os.link)
    for name in ("index.json", "oci-layout"):
        shutil.copy(source / name, target)


def add_layer(layout: Path, base: str, tag: str, files: Iterable[tuple[str, bytes]]) -> str:
    """Tag a new image of the layout, which is `base` and a layer of these files, and return its source."""
    path = layout / "layer.tar"
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as tar:
        for name, data in files:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    run("umoci", "raw", "add-layer", "--image", f"{layout}:{base}", "--tag", tag, path)
    path.unlink()
    return f"oci:{layout}:{tag}"
