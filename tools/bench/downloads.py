"""Large files behind sendstore: each folder is kept as an image, and as plain objects for s5cmd to download."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tools import servers
from tools.bench.commands import CASFS, run
from tools.bench.rig import Rig

STORE = f"s3://{servers.BUCKET}/store"
_CONNECTIONS, _PART_MIB = 16, 16
"""s5cmd's defaults, 5 and 50, reach only half as much on the fast link."""


class Folder(NamedTuple):
    image: str
    path: Path

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.path.iterdir())

    @property
    def urls(self) -> list[str]:
        return [f"s3://{servers.BUCKET}/{self.image}/{name}" for name in sorted(os.listdir(self.path))]


def store_directory(rig: Rig) -> Path:
    """Where `STORE` can be written."""
    return rig.buckets / servers.BUCKET / "store"


def indexed(rig: Rig, image: str, source: Callable[[], str]) -> str:
    """Add an image to `STORE`, unless an earlier run has."""
    command = [*CASFS, "index", "--store", store_directory(rig)]
    rig.prepared(f"stores/indexed/{image}", lambda _: run(*command, source(), image))
    return image


def served_folder(rig: Rig, image: str, write: Callable[[Path], object]) -> Folder:
    path = rig.prepared(f"stores/buckets/{servers.BUCKET}/{image}", write)
    return Folder(indexed(rig, image, lambda: f"path:{path}"), path)


def s5cmd_download(folder: Folder, link: servers.Link, target: Path) -> float:
    """Return the seconds that it takes to download all the folder's files at once."""
    options = f"--concurrency {max(_CONNECTIONS // len(folder.urls), 5)} --part-size {_PART_MIB}"
    (script := target / "s5cmd.txt").write_text("".join(f"cp {options} {url} {target}/\n" for url in folder.urls))
    server = servers.S3(link.port)
    return run("s5cmd", "--endpoint-url", server.url, "run", script, env=server.env).seconds
