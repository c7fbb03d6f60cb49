"""Things that happen to a node's daemon, cache and disk. Each returns once the daemon answers again."""

import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Callable

from tools.bench.commands import CASFS
from tools.servers import wait_until
from tools.stress.readers import Readers
from tools.stress.site import Site
from tools.stress.volumes import read_only


def kill(site: Site, readers: Readers) -> None:
    os.kill(site.client.call("ping")["pid"], signal.SIGKILL)
    site.client.call("ping")


def wipe_cache(site: Site, readers: Readers) -> None:
    layout = site.client.layout
    subprocess.run(["rm", "-rf", "--one-file-system", layout.root], capture_output=True, check=False)
    wait_until(lambda: layout.marker.exists() and (layout.data / "chunks").exists(), "the cache to be made again")
    site.client.call("ping")


def kill_on_read_only_cache(site: Site, readers: Readers) -> None:
    with read_only(site.client.layout.root):
        kill(site, readers)
        readers.await_progress()
        wait_until(lambda: site.stats()["daemon"]["failures"], "the daemon to report its cache")
    wait_until(lambda: not site.stats()["daemon"]["failures"], "the daemon to recover")


def crowd_disk(site: Site, readers: Readers) -> None:
    """Something else takes the free space down to a little below the floor."""
    filler, floor = site.directory / "disk/filler", site.min_free
    wait_until(lambda: site.stats()["cache"]["used"] > floor // 4, "the cache to fill")
    with filler.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(filler).free - floor + floor // 100)
    wait_until(lambda: shutil.disk_usage(filler).free >= floor, "the cache to give way")
    readers.await_progress()
    filler.unlink()


def reload_onto_taken_port(site: Site, readers: Readers) -> None:
    before = site.client.call("ping")["pid"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        site.config.write_text(f"listen = {taken.getsockname()[1]}\n")
        command = [*CASFS, "daemon", "--reload", "--cache-dir", str(site.client.layout.root)]
        subprocess.run(command, capture_output=True, check=False)
        wait_until(lambda: site.client.call("ping")["pid"] != before, "the reload")
        readers.await_progress()
        site.config.write_text("")
        subprocess.run(command, capture_output=True, check=True)


UPSETS: list[Callable[[Site, Readers], None]] = [
    crowd_disk,
    wipe_cache,
    kill,
    kill_on_read_only_cache,
    reload_onto_taken_port,
]
