"""Where the chaos happens: an image of noise in S3, a faulty proxy, and a node on a file system of its own."""

import contextlib
import os
import re
import signal
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil

from casfs.cache_layout import CacheLayout
from casfs.control.client import Client
from casfs.daemon.config import REPLACE_ME
from indexer.format.large_files import LARGE
from tools import servers
from tools.bench.commands import CASFS, run
from tools.faults import FaultyProxy, faulty_proxy
from tools.stress.reader import expected
from tools.stress.volumes import disk_use, file_system

IMAGE = "noise"
_REBUILT = "noise:rebuilt"
"""The same files after one more, so that their chunks have other IDs in its index."""
_INODES = "-N1024"
"""Few, so that they are quickly used up."""
_FILE_SIZES = (4_000_000, 20_000, 700_000, 3_000, 1_300_000, 150_000)


def index_noise(directory: Path, s3: servers.S3, size: int) -> str:
    """Return a new store that has `IMAGE`, of at least `size` bytes, and a rebuild of it."""
    folder, store = directory / "noise", f"s3://{s3.bucket}/scratch/{uuid.uuid4().hex}"
    folder.mkdir()
    small = _FILE_SIZES * -(-(size // 2) // sum(_FILE_SIZES))
    # Half is in large files. One can become whole, and one is larger than a cache of a third of the image.
    for number, length in enumerate((*small, max(size // 8, LARGE), max(size * 3 // 8, LARGE))):
        (folder / f"file{number}").write_bytes(expected(f"file{number}", 0, length))
    run(*CASFS, "index", "--store", store, f"path:{folder}", IMAGE, env=s3.env)
    (folder / "added").write_bytes(expected("added", 0, 1_000_000))
    run(*CASFS, "index", "--store", store, f"path:{folder}", _REBUILT, env=s3.env)
    run("rm", "-r", folder)
    return store


def log_tail(directory: Path) -> str:
    upsets = directory / "upsets.log"
    last = f"The last upsets were:\n{upsets.read_text()[-500:]}" if upsets.exists() else ""
    return f"{last}The daemon's log ends:\n{(directory / 'server.log').read_text()[-3000:]}"


class Site:
    def __init__(
        self,
        directory: Path,
        s3: servers.S3,
        store: str,
        proxy: FaultyProxy,
        supervisor: int,
        unused: int,
        min_free: int,
    ) -> None:
        self.directory = directory
        self.disk = directory / "disk"
        """The cache, which is a file system of its own."""
        self.s3 = s3
        self.store = store
        self.proxy = proxy
        self.supervisor = psutil.Process(supervisor)
        self.client = Client(self.disk, start=False, timeout=60)
        self.config = directory / "casfs.toml"
        self.min_free = min_free
        self._unused = unused

    def disk_use(self) -> int:
        return disk_use(self.disk) - self._unused

    def crashes(self) -> int:
        """Count the serving processes that ended neither by `kill` nor to hand over to the next."""
        statuses = re.findall(r"serving process ended with status (-?\d+)", (self.directory / "server.log").read_text())
        return sum(int(status) not in (-signal.SIGKILL, REPLACE_ME) for status in statuses)

    def note(self, upset: str) -> None:
        with (self.directory / "upsets.log").open("a") as log:
            print(datetime.now(UTC).isoformat(), upset, file=log)

    def kill(self) -> None:
        """Kill the serving process, and return once the next one answers."""
        os.kill(self.client.call("ping")["pid"], signal.SIGKILL)
        self.client.call("ping")

    def stats(self) -> Any:
        return self.client.call("stats")

    def mount(self, name: str, mode: str, rw: bool = False, store: str | None = None, image: str = IMAGE) -> Path:
        target = self.directory / name
        what = {"store": store or self.store, "image": image, "target": str(target), "mode": mode, "rw": rw}
        self.client.call("mount", id=os.urandom(8).hex(), **what)
        return target

    def umount(self, target: Path) -> None:
        self.client.call("umount", target=str(target))

    def mount_in_both_modes(self) -> list[Path]:
        """Mount the image in each mode, and beside it the rebuild, which shares its downloads."""
        return [*(self.mount(mode, mode) for mode in ("kernel", "fuse")), self.mount("rebuilt", "fuse", image=_REBUILT)]


@contextlib.contextmanager
def new_site(parent: Path, s3: servers.S3, store: str, limit: int, seed: int, kind: str = "ext4") -> Iterator[Site]:
    """The file system has room for the whole image and more, so that only the daemon keeps the cache to `limit`."""
    directory = parent / uuid.uuid4().hex[:8]
    directory.mkdir()
    with file_system(directory / "disk", kind, 8 * limit, _INODES) as disk, faulty_proxy(s3.port, seed=seed) as proxy:
        unused = disk_use(disk)
        (layout := CacheLayout(disk, directory / "disk-state")).claim()
        command = [*CASFS, "daemon", "--cache-dir", disk, "--cache-size", limit, "--memory-size", limit // 8]
        command += ["--min-free", 2 * limit]
        (config := directory / "casfs.toml").touch()
        environment = servers.S3(proxy.port).env | {"CASFS_CONFIG": str(config)}
        with servers.running(command, directory, layout.socket.exists, environment, grace=30) as supervisor:
            site = Site(directory, s3, store, proxy, supervisor.pid, unused, 2 * limit)
            try:
                servers.wait_until(lambda: site.supervisor.children(), "the serving process")
                site.client.call("ping")
                yield site
            except Exception as error:
                error.add_note(log_tail(directory))
                raise
