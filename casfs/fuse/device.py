"""Opens a FUSE connection and answers the kernel's INIT, so that any process that is given the descriptor can serve it.

libfuse expects to do this itself, once in a connection's life. Each serving process feeds it a made-up INIT instead,
and throws its answer away: the terms agreed here are the ones that hold.
"""

import errno
import os
import select
import socket
import struct
import subprocess
from pathlib import Path

from cache_tiers.errors import Error
from casfs import syscalls

IN_HEADER = struct.Struct("<IIQQIIII")
OUT_HEADER = struct.Struct("<IiQ")
_INIT = 26
UNANSWERED = {2, 36, 42}  # FORGET, INTERRUPT, BATCH_FORGET
_NOTIFY_INVALIDATE_ENTRY, _NOTIFY_RESEND = 3, 7
_MAJOR, _MINOR = 7, 31
_ASYNC_READ, _READDIRPLUS, _ASYNC_DIO, _PARALLEL_DIROPS = 1 << 0, 1 << 13, 1 << 15, 1 << 18
_POSIX_ACL, _MAX_PAGES, _CACHE_SYMLINKS = 1 << 20, 1 << 22, 1 << 23
_FLAGS = _ASYNC_READ | _READDIRPLUS | _ASYNC_DIO | _PARALLEL_DIROPS | _MAX_PAGES | _CACHE_SYMLINKS

MAX_BACKGROUND = 4000
"""Reads that may be unanswered at once. At the kernel's default of 12, cached reads would queue behind slow ones."""
JOURNAL_SIZE = 32 << 20
"""Only what is used of it takes memory."""


def mount_as_root(target: Path, spliced: bool = False) -> int:
    """Mount for all users, with the kernel checking permissions."""
    descriptor = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={descriptor},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions"
    try:
        syscalls.mount(
            syscalls.SOURCE, target, "fuse.casfs", syscalls.RDONLY | syscalls.NOSUID | syscalls.NODEV, options
        )
    except OSError as error:
        raise Error(f"cannot mount FUSE ({error.strerror}): in a container, casfs needs CAP_SYS_ADMIN") from error
    _answer_init(descriptor, *((_FLAGS, 255) if spliced else (_FLAGS | _POSIX_ACL, 256)))
    return descriptor


def mount_as_user(target: Path) -> int:
    """Mount for this user alone, who may then read every file: they can read the store, after all."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        done = subprocess.run(
            ["fusermount3", "-o", f"ro,nosuid,nodev,fsname={syscalls.SOURCE},subtype=casfs", "--", target],
            env=os.environ | {"_FUSE_COMMFD": str(theirs.fileno())},
            pass_fds=[theirs.fileno()],
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise Error(f"cannot mount on {target}: {' '.join(done.stderr.split())}")
        descriptor = socket.recv_fds(ours, 1, 1)[1][0]
    _answer_init(descriptor, _FLAGS)
    return descriptor


def create_journal() -> int:
    """Return memory for two connections' requests in hand. Never use it for others, whose numbers are alike."""
    descriptor = os.memfd_create("casfs-journal")
    os.ftruncate(descriptor, 2 * JOURNAL_SIZE)
    return descriptor


def is_connected(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLERR)
    return not poll.poll(0)


def made_up_init() -> bytes:
    body = struct.pack("<IIII48x", _MAJOR, _MINOR, 128 << 10, _FLAGS)
    return IN_HEADER.pack(IN_HEADER.size + len(body), _INIT, 2, 0, 0, 0, 0, 0) + body


def resend(descriptor: int) -> bool:
    """Have the kernel queue again the requests that were read but not answered. Return False before Linux 6.9."""
    try:
        os.write(descriptor, OUT_HEADER.pack(OUT_HEADER.size, _NOTIFY_RESEND, 0))
    except OSError:
        return False
    return True


def fail_request(descriptor: int) -> None:
    """Take one request, and answer it with EIO."""
    _, operation, unique, *_ = IN_HEADER.unpack_from(os.read(descriptor, 1 << 16))
    if operation not in UNANSWERED:
        os.write(descriptor, OUT_HEADER.pack(OUT_HEADER.size, -errno.EIO, unique))


def invalidate_entry(descriptor: int, parent: int, name: bytes) -> None:
    """Have the kernel forget a name, and what is unused below it. Blocks. Raises `OSError` if it had none such."""
    body = struct.pack("<QI4x", parent, len(name)) + name + b"\0"
    os.write(descriptor, OUT_HEADER.pack(OUT_HEADER.size + len(body), _NOTIFY_INVALIDATE_ENTRY, 0) + body)


def _answer_init(descriptor: int, wanted: int, max_pages: int = 256) -> None:
    request = os.read(descriptor, 1 << 20)
    unique = IN_HEADER.unpack_from(request)[2]
    _, _, readahead, offered = struct.unpack_from("<IIII", request, IN_HEADER.size)
    limits = MAX_BACKGROUND, MAX_BACKGROUND, 4096, 1, max_pages
    body = struct.pack("<IIIIHHIIH34x", _MAJOR, _MINOR, readahead, wanted & offered, *limits)
    os.write(descriptor, OUT_HEADER.pack(OUT_HEADER.size + len(body), 0, unique) + body)
