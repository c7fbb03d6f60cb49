"""Things that happen to a node's daemon, cache, disk and store while its readers work, and how often each does."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from functools import partial

from tools.bench.commands import CASFS
from tools.servers import wait_until
from tools.stress.damage import cut, cut_before_mount, delete, flip, harm_file, rot
from tools.stress.stage import Stage
from tools.stress.volumes import attach, drop_out, read_only, take_inodes

_TURNS = 4
"""How many turns each reader takes during an upset that lasts."""


def kill(stage: Stage) -> None:
    stage.count_errors()
    with stage.reading(_TURNS, container=True):
        stage.site.kill()


def wipe_cache(stage: Stage) -> None:
    layout = stage.site.client.layout
    with stage.reading(_TURNS, container=True):
        subprocess.run(["rm", "-rf", "--one-file-system", layout.root], capture_output=True, check=False)
    stage.read(container=True)
    wait_until((layout.data / "files").exists, "the cache to be made again")


def remount_volume(stage: Stage) -> None:
    """The kernel's own reads fail on a file system that is gone, so its mounts and the container are made again."""
    site = stage.site
    stage.container.stop()
    stage.count_errors()
    with stage.kernel_mount_renewed(), stage.fuse.reading(2 * _TURNS):
        drop_out(site.disk)
        time.sleep(stage.dice.choice([0, 1]))  # In a second, the daemon makes a cache beneath the mount point.
        attach(site.disk)
    stage.container.start()
    for digest in stage.cached("files"):
        if (found := stage.files.get(digest.name)) and stage.dice.random() < 0.5:
            stage.read(found[0], stage.dice.randrange(found[1]))


def kill_on_read_only_cache(stage: Stage) -> None:
    site = stage.site
    with read_only(site.client.layout.root):
        kill(stage)
        wait_until(lambda: site.stats()["daemon"]["failures"], "the daemon to report its cache")
    wait_until(lambda: not site.stats()["daemon"]["failures"], "the daemon to recover")


def crowd_disk(stage: Stage) -> None:
    """Something else takes the free space down to a little below the floor."""
    site, floor = stage.site, stage.site.min_free

    def has_given_way() -> bool:
        if shutil.disk_usage(site.disk).free >= floor:
            return True
        # Whole files that a mount may hold are not evicted, and an open download keeps its empty file.
        with contextlib.suppress(FileNotFoundError):
            return all(path.stat().st_blocks < 64 for path in stage.cached("segments") + stage.cached("partial"))
        return False

    with stage.reading(), (filler := site.disk / "filler").open("wb") as file, contextlib.suppress(OSError):
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(filler).free - floor + floor // 100)
    wait_until(has_given_way, "the cache to give way")
    stage.read()
    filler.unlink()


def fill_disk(stage: Stage) -> None:
    with stage.reading(), (filler := stage.site.disk / "filler").open("wb") as file, contextlib.suppress(OSError):
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(filler).total)
    stage.read(container=True)
    filler.unlink()


def fill_inode_table(stage: Stage) -> None:
    with stage.reading():
        take_inodes(folder := stage.site.disk / "empty-files")
    stage.read(container=True)
    shutil.rmtree(folder)


def interrupt_store(stage: Stage) -> None:
    """The store goes down until a reader has met that."""
    proxy, seen = stage.site.proxy, len(stage.site.proxy.requests)
    proxy.down = True
    with stage.reading():
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: len(proxy.requests) > seen, "a request", 0.1)
        proxy.down = False


def reload_onto_taken_port(stage: Stage) -> None:
    site = stage.site
    stage.count_errors()
    before = site.client.call("ping")["pid"]
    command = [*CASFS, "daemon", "--reload", "--cache-dir", str(site.client.layout.root)]
    with socket.create_server(("127.0.0.1", 0)) as taken, stage.reading(_TURNS, container=True):
        site.config.write_text(f"listen = {taken.getsockname()[1]}\n")
        subprocess.run(command, capture_output=True, check=False)
        wait_until(lambda: site.client.call("ping")["pid"] != before, "the reload")
    site.config.write_text("")
    subprocess.run(command, capture_output=True, check=True)


UPSETS: dict[str, tuple[int, Callable[[Stage], bool | None]]] = {
    "whole files cut": (300, partial(harm_file, "files", cut)),
    "whole files changed": (300, partial(harm_file, "files", flip)),
    "whole files deleted": (60, partial(harm_file, "files", delete)),
    "whole files rotten": (20, partial(harm_file, "files", rot)),
    "whole files cut before a mount": (60, cut_before_mount),
    "segments cut": (240, partial(harm_file, "segments", cut)),
    "segments changed": (240, partial(harm_file, "segments", flip)),
    "segments deleted": (120, partial(harm_file, "segments", delete)),
    "partial files cut": (100, partial(harm_file, "partial", cut)),
    "partial files deleted": (30, partial(harm_file, "partial", delete)),
    "chunk lists cut": (60, partial(harm_file, "chunks", cut)),
    "chunk lists changed": (60, partial(harm_file, "chunks", flip)),
    "documents cut": (60, partial(harm_file, "documents", cut)),
    "documents changed": (60, partial(harm_file, "documents", flip)),
    "documents deleted": (40, partial(harm_file, "documents", delete)),
    "outages of the store": (100, interrupt_store),
    "full inode tables": (40, fill_inode_table),
    "full disks": (20, fill_disk),
    "crowded disks": (10, crowd_disk),
    "wipes": (20, wipe_cache),
    "kills": (8, kill),
    "remounts": (6, remount_volume),
    "kills on a read-only cache": (2, kill_on_read_only_cache),
    "reloads onto a taken port": (1, reload_onto_taken_port),
}
"""Each with its weight, which is low for those that take seconds. One that returns False could not happen."""
