"""What it takes for criu to save stock servers: its options, a container without io_uring, and its links kept."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from casfs.checkpoints.criu_images import remapped_links
from casfs.containers.seccomp import architectures
from casfs.containers.spec import Spec

# Connections to the outside are closed at a restore, so nothing needs to keep their packets away meanwhile.
RESTORE_OPTIONS = ("tcp-established", "network-lock skip")
DUMP_OPTIONS = (
    *RESTORE_OPTIONS,
    "skip-in-flight",  # A client, such as kubelet's probe, may be knocking at any time.
    "link-remap",  # A POSIX semaphore is mapped under a name that was removed at once.
    "ghost-limit 1024G",  # A tensor in shared memory is a deleted file.
)
IGNORE_CGROUPS = "--manage-cgroups-mode=ignore"
"""A flag of runc's. A new pod has its own control groups, with its own limits."""
_OPTIONS_FILE = "criu.conf"
_IO_URING = "io_uring_setup"


def work_folder(bundle: Path) -> Path:
    """Has criu's logs."""
    return bundle / "criu"


def runc_flags(bundle: Path) -> list[str]:
    return [f"--work-path={work_folder(bundle)}", "--file-locks"]


def name_options_file(spec: Spec, bundle: Path) -> None:
    """runc has flags for only a few of criu's options, and passes this file on for the others."""
    spec["annotations"] = spec.get("annotations", {}) | {"org.criu.config": str(bundle / _OPTIONS_FILE)}


def set_options(bundle: Path, *options: str) -> None:
    (bundle / _OPTIONS_FILE).write_text("".join(f"{option}\n" for option in options))


def without_plugins(scratch: Path) -> dict[str, str]:
    """Return the environment for a dump.

    casfs moves GPU state itself, and criu's CUDA plugin would do it a second time on nodes that happen to have that.
    A plugin that took no part in the dump stays out of the restore.
    """
    (empty := scratch / "no-plugins").mkdir(exist_ok=True)
    return os.environ | {"CRIU_LIBS_DIR": str(empty)}


def forbid_io_uring(spec: Spec) -> None:
    """criu cannot save an io_uring. libuv, and so uvloop and Node, fall back to epoll where there is none."""
    allow_all = {"defaultAction": "SCMP_ACT_ALLOW", "architectures": architectures()}
    seccomp: dict[str, Any] = spec["linux"].get("seccomp") or allow_all
    rules = [rule | {"names": [n for n in rule["names"] if n != _IO_URING]} for rule in seccomp.get("syscalls") or []]
    if seccomp["defaultAction"] in ("SCMP_ACT_ALLOW", "SCMP_ACT_LOG"):
        rules.append({"names": [_IO_URING], "action": "SCMP_ACT_ERRNO", "errnoRet": errno.ENOSYS})
    spec["linux"]["seccomp"] = seccomp | {"syscalls": [rule for rule in rules if rule["names"]]}


@contextlib.contextmanager
def remapped_links_kept(images: Path, pids: list[int]) -> Iterator[None]:
    """Put back, for as long as the paused container's files are being copied, the links that a restore will look for.

    criu makes one for each file that is in use under a removed name, and deletes them if the container is to run on.
    """
    links = remapped_links(images)
    in_use = _deleted_files(pids) if links else {}
    with contextlib.ExitStack() as made:
        for name, link in links:
            if found := in_use.get(name):
                # A link cannot leave its file's mount, so no symlink of the container's can lead this out of it.
                pid, source = found
                folder = os.open(f"/proc/{pid}/root{os.path.dirname(link)}", os.O_PATH | os.O_DIRECTORY)
                made.callback(os.close, folder)
                with contextlib.suppress(FileExistsError):
                    os.link(source, os.path.basename(link), dst_dir_fd=folder, follow_symlinks=True)
                    made.callback(os.unlink, os.path.basename(link), dir_fd=folder)
        yield


def _deleted_files(pids: list[int]) -> dict[str, tuple[int, Path]]:
    entries = (
        (pid, entry) for pid in pids for kind in ("fd", "map_files") for entry in Path(f"/proc/{pid}", kind).glob("*")
    )
    named = ((os.readlink(entry), pid, entry) for pid, entry in entries)
    return {name.removesuffix(" (deleted)"): (pid, entry) for name, pid, entry in named if name.endswith(" (deleted)")}
