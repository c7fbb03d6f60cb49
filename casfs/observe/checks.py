"""The checks behind `casfs doctor`. They start no daemon and leave nothing behind."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from humanfriendly import format_size

from cache_tiers.errors import Denied, Error, NotFound, Unavailable, Unsupported
from cache_tiers.stores.base import NoStore, Store
from cache_tiers.stores.opener import open_store
from casfs import __version__
from casfs.cache_layout import CacheLayout, nearest_existing
from casfs.containers.runtimes import RUNTIMES
from casfs.control.client import Client, NoDaemon
from casfs.control.operations import Operations
from casfs.mounts.support import kernel_mode_obstacle, writable_layer_obstacle
from casfs.observe.containerd import passes_on_claims
from casfs.support import fuse_obstacle

LOW_SPACE = 2 * 10**9
LOW_INODES = 100_000
DAEMON_SECONDS = 10.0


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "failed"]
    """With a warning casfs works, but slower or without some feature."""
    detail: str
    fix: str = ""


def check_fuse() -> Finding:
    if obstacle := fuse_obstacle():
        return Finding("fuse", "failed", obstacle, "nothing can be mounted until that is fixed; indexing works")
    return Finding("fuse", "ok", "/dev/fuse is usable")


def _scratch(cache_dir: Path) -> Path:
    """Return where to try a mount: in the state directory, whose file system matters, unless that is still unused."""
    state = CacheLayout(cache_dir).state
    return state if os.access(state / "format", os.W_OK) else Path(tempfile.gettempdir())


def check_kernel(cache_dir: Path) -> Finding:
    fix = "for native speed, run as root on Linux 6.5 or later, after `modprobe -a erofs overlay loop`"
    if os.geteuid() != 0:
        return Finding("kernel", "warning", "without root, mounts use FUSE mode", fix)
    if obstacle := writable_layer_obstacle(_scratch(cache_dir)):
        return Finding("kernel", "warning", f"containers cannot start: {obstacle}", "set another `state-dir`")
    if obstacle := kernel_mode_obstacle(_scratch(cache_dir)):
        return Finding("kernel", "warning", f"mounts use FUSE mode: {obstacle}", fix)
    return Finding("kernel", "ok", f"kernel mode works on Linux {os.uname().release}")


def check_user_namespaces(cache_dir: Path) -> Finding:
    if os.geteuid() != 0:
        return Finding("userns", "ok", "not tried: only root serves pods")
    fix = "pods with `hostUsers: false` need Linux 6.5 for native speed, and 5.19 for layers that are not indexed"
    if writable_layer_obstacle(_scratch(cache_dir), mapped=True):
        return Finding("userns", "warning", "no ID-mapped layers: only indexed images run in user namespaces", fix)
    if obstacle := kernel_mode_obstacle(_scratch(cache_dir), mapped=True):
        return Finding("userns", "warning", f"pods in user namespaces use FUSE mode: {obstacle}", fix)
    return Finding("userns", "ok", "pods in user namespaces get ID-mapped mounts")


def _by_trial(name: str, check: Callable[[Path], Finding], cache_dir: Path) -> Finding:
    """A trial mount needs a few files, for which a full or read-only file system has no place."""
    try:
        return check(cache_dir)
    except OSError as error:
        detail = f"not tried: cannot write to {_scratch(cache_dir)} ({error.strerror})"
        return Finding(name, "warning", detail, "free some space and inodes there, and run `casfs doctor` again")


def check_state(cache_dir: Path) -> Finding:
    layout, elsewhere = CacheLayout(cache_dir), "set `state-dir` in config.toml"
    try:
        layout.check()
    except (Error, OSError) as error:
        return Finding("state", "failed", str(error), "correct --cache-dir or `state-dir`")
    if layout.needs_upgrade:
        fix = "run `casfs daemon --reload`, or start the daemon, which moves them"
        return Finding("state", "warning", "writable layers and pins are still in the cache", fix)
    if not os.access(existing := nearest_existing(layout.state), os.W_OK | os.X_OK):
        return Finding("state", "failed", f"{existing} is not a directory that you can write to", elsewhere)
    if layout.state.is_relative_to(cache_dir):
        return Finding("state", "warning", f"{layout.state} is in the cache, so do not empty that", elsewhere)
    return Finding("state", "ok", f"{layout.state} has {format_size(shutil.disk_usage(existing).free)} free")


def check_runtimes() -> Finding:
    if not (found := [name for name in RUNTIMES if shutil.which(name)]):
        return Finding("runtimes", "warning", "`casfs run` has no runtime on PATH", "install runc, crun or runsc")
    if os.geteuid() != 0:
        return Finding("runtimes", "warning", f"found {', '.join(found)}, but `casfs run` needs root", "use sudo")
    checkpoints = "runsc" in found or ("runc" in found and shutil.which("criu"))
    return Finding("runtimes", "ok", ", ".join(found) + ("" if checkpoints else " (checkpoints need runsc or criu)"))


def check_containerd() -> Iterator[Finding]:
    if (is_open := passes_on_claims()) is None:
        return
    if is_open:
        detail = "an image can claim to come from any repository, so pull secrets would not hold"
        yield Finding("cri", "failed", detail, "set disable_snapshot_annotations = false, and restart containerd")
    else:
        yield Finding("cri", "ok", "containerd's settings tell casfs where a pod's image comes from")


def check_cache(cache_dir: Path) -> Finding:
    existing = nearest_existing(cache_dir)
    elsewhere = "give another --cache-dir"
    if existing == cache_dir and existing.is_dir():
        if (owner := cache_dir.stat().st_uid) != os.geteuid():
            return Finding("cache", "failed", f"{cache_dir} belongs to user {owner}", f"be that user, or {elsewhere}")
        if CacheLayout(cache_dir).holds_other_files("cache"):
            return Finding("cache", "failed", f"{cache_dir} is not empty and is not a casfs cache", elsewhere)
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        return Finding("cache", "failed", f"{existing} is not a directory that you can write to", elsewhere)
    space = os.statvfs(existing)
    free = space.f_bavail * space.f_frsize
    detail = f"{cache_dir}{'' if existing == cache_dir else ' (not made yet)'} has {format_size(free)} free"
    if space.f_files and space.f_favail < min(space.f_files // 20, LOW_INODES):
        fix = f"delete some files on its file system, as with `casfs cache prune`, or {elsewhere}"
        return Finding(
            "cache", "warning" if space.f_favail else "failed", f"{detail}, but {space.f_favail} inodes", fix
        )
    if free < LOW_SPACE:
        return Finding("cache", "warning", detail, f"free some space, as with `casfs cache prune`, or {elsewhere}")
    return Finding("cache", "ok", detail)


def _has_images(store: Store) -> bool | None:
    """Return None for a store that can be read but not listed, which is enough for a node."""
    try:
        return next(store.list("names/"), None) is not None
    except (Unsupported, Denied):
        try:
            store.get("names/casfs-doctor/absent")
        except NoStore:
            raise
        except NotFound:
            pass
        return None


def check_store(url: str) -> Finding:
    index = "run `casfs index SOURCE`, or give another --store"
    try:
        store = open_store(url, retry=False)
        if _has_images(store) is False:
            return Finding("store", "warning", f"{store.url} holds no image yet", index)
    except NoStore as error:
        if "://" not in url:
            return Finding("store", "warning", f"{url} does not exist yet", index)
        return Finding("store", "failed", str(error), "create the bucket, or give another --store")
    except Denied as error:
        fix = "give credentials that may read and list the store (on S3: s3:GetObject and s3:ListBucket)"
        return Finding("store", "failed", str(error), fix)
    except Unavailable as error:
        return Finding("store", "failed", str(error), "check the network, --store and any endpoint that is set")
    except Error as error:
        return Finding("store", "failed", str(error), "check --store and its credentials")
    return Finding("store", "ok", f"{store.url} answers")


def judge_daemon(stats: Any) -> Finding:
    daemon = stats["daemon"]
    running = f"casfs {daemon['version']} runs as process {daemon['holder_pid']}"
    if failures := daemon["failures"]:
        return Finding("daemon", "failed", f"{running}, but {'; and '.join(failures)}", "it recovers once that is done")
    if warnings := daemon["warnings"]:
        fix = "correct the setting, and run `casfs daemon --reload`"
        return Finding("daemon", "warning", f"{running}, but {'; and '.join(warnings)}", fix)
    with contextlib.suppress(OSError):
        if os.readlink(f"/proc/{daemon['holder_pid']}/ns/mnt") != os.readlink("/proc/self/ns/mnt"):
            fix = "start it in this namespace; a systemd unit must have no sandboxing such as PrivateTmp"
            return Finding("daemon", "warning", f"{running} in another mount namespace, which hides its mounts", fix)
    if daemon["version"] != __version__:
        return Finding("daemon", "warning", f"{running}, but this is {__version__}", "run `casfs daemon --reload`")
    troubles = {"crashes": daemon["restarts"], **{f"{kind} errors": n for kind, n in stats["errors"].items()}}
    # A failed request is tried again, and counts as a read error if that never helps.
    if seen := [f"{count} {what}" for what, count in troubles.items() if count and what != "store errors"]:
        fix = "read its log: daemon.log in the cache, or `journalctl -u casfs`"
        return Finding("daemon", "warning", f"{running} and has seen {', '.join(seen)}", fix)
    return Finding("daemon", "ok", running)


def check_daemon(cache_dir: Path) -> Finding:
    try:
        stats = Client(cache_dir, start=False, timeout=DAEMON_SECONDS).ask(Operations.stats)
    except (NoDaemon, NotADirectoryError):
        return Finding("daemon", "ok", "not running; `casfs mount` starts one")
    except TimeoutError:
        fix = f"kill the child of the process in {CacheLayout(cache_dir).pid}: it is replaced, and mounts stay"
        return Finding("daemon", "failed", f"no answer in {DAEMON_SECONDS:g} s", fix)
    except (Error, OSError) as error:
        return Finding("daemon", "failed", str(error), "check --cache-dir, and read the daemon's log")
    return judge_daemon(stats)


def examine(cache_dir: Path, store: str) -> Iterator[Finding]:
    yield check_fuse()
    yield _by_trial("kernel", check_kernel, cache_dir)
    yield _by_trial("userns", check_user_namespaces, cache_dir)
    yield check_runtimes()
    yield from check_containerd()
    yield check_cache(cache_dir)
    yield check_state(cache_dir)
    yield check_store(store)
    yield check_daemon(cache_dir)
