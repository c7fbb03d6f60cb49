"""`casfs cat` and `casfs cp`: an image's files, with no root, no FUSE and no daemon."""

import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import click

from cache_tiers.errors import Damaged, Error
from casfs.api.filesystem import FileSystem
from casfs.cli.options import Image, platform_option, store_option
from casfs.cli.output import warn
from casfs.short_digests import in_full
from indexer.format.names import parse_image

_BLOCK = 32 << 20
_FILES_AT_ONCE = 8

Info = dict[str, Any]


def _write(files: FileSystem, path: str, output: IO[bytes]) -> None:
    start = 0
    while block := files.cat_file(path, start, start + _BLOCK):
        output.write(block)
        start += len(block)


@click.command()
@click.argument("image", type=Image())
@click.argument("path")
@platform_option
@store_option
def cat(image: str, path: str, platform: str | None, store: str) -> None:
    """Write the file PATH of IMAGE to standard output."""
    _write(FileSystem(store, platform=platform, cache=False), f"{parse_image(image)}:/{path}", sys.stdout.buffer)
    sys.stdout.buffer.flush()


@click.command()
@click.argument("source", metavar="IMAGE:PATH")
@click.argument("dest", type=click.Path())
@platform_option
@store_option
def cp(source: str, dest: str, platform: str | None, store: str) -> None:
    """Copy a file or a directory out of an image, to DEST or, if that is a directory, into it.

    Modes, times and the symlinks in a directory are kept. Owners, set-ID bits and devices are not.
    """
    image, colon, path = source.partition(":/") if ":/" in source else source.rpartition(":")
    if not (image and colon):
        raise click.UsageError("give the source as IMAGE:PATH, such as app:1:/etc/hostname")
    files = FileSystem(store, platform=platform, cache=False)
    top = files.info(f"{parse_image(in_full(store, image))}:/{path}")
    if top["type"] not in ("file", "directory"):
        raise Error(f"{top['name']} is neither a file nor a directory, nor a link to one")
    name, destination = os.path.basename(path.rstrip("/")), Path(dest)
    if not (folder := destination if dest.endswith("/") else destination.parent).is_dir():
        raise Error(f"there is no directory {folder}: make it first")
    if destination.is_dir():
        destination = destination.resolve() / ("" if name == ".." else name)
    entries = list(_walk(files, top | {"islink": False}, destination))
    pool = ThreadPoolExecutor(_FILES_AT_ONCE)
    try:
        list(pool.map(lambda entry: _copy(files, *entry), entries))
    finally:
        pool.shutdown(cancel_futures=True)


def _walk(files: FileSystem, info: Info, target: Path) -> Iterator[tuple[Info, Path]]:
    """Make the directories, and yield all else. Nothing is written through a symlink that lies in their place."""
    if info["type"] != "directory":
        yield info, target
        return
    if target.is_symlink():
        raise Error(f"{target} is a symlink, where the image has a directory: remove it, or copy elsewhere")
    target.mkdir(stat.S_IMODE(info["mode"]) & 0o777 | 0o700, exist_ok=True)
    for child in files.ls(info["name"]):
        if (name := child["name"].removeprefix(f"{info['name']}/")) in ("", ".", "..") or "/" in name:
            raise Damaged(f"{info['name']} has an entry named {name!r}, which no indexer writes")
        yield from _walk(files, child, target / name)


def _copy(files: FileSystem, info: Info, target: Path) -> None:
    if info["islink"]:
        target.unlink(missing_ok=True)
        target.symlink_to(info["destination"])
    elif info["type"] != "file":
        warn(f"left out {info['name']}, which is a device or a pipe")
    elif target.exists() and not (target.is_file() or target.is_symlink()):
        raise Error(f"{target} is in the way, and is not a file: remove it, or use `casfs cat`")
    else:
        # A file appears whole or not at all.
        descriptor, staged = tempfile.mkstemp(prefix=".casfs-", dir=target.parent)
        try:
            with open(descriptor, "wb") as output:
                _write(files, info["name"], output)
            os.chmod(staged, info["mode"] & 0o777)
            os.utime(staged, (info["mtime"], info["mtime"]))
            os.replace(staged, target)
        except BaseException:
            os.unlink(staged)
            raise
