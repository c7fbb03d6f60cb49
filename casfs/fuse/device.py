"""Opens a FUSE connection and answers the kernel's INIT, so that any process that is given the descriptor can serve it.

libfuse cannot take up a connection that another process began, which is why casfs speaks the protocol itself.
"""

import errno
import os
import select
import socket
import struct
import subprocess
from pathlib import Path

from cache_tiers.digest import Buffer
from cache_tiers.errors import Error
from casfs import syscalls
from casfs.fuse.wire import IN_HEADER, OUT_HEADER, UNANSWERED, reply_header

_NOTIFY_INVALIDATE_INODE, _NOTIFY_INVALIDATE_ENTRY, _NOTIFY_STORE, _NOTIFY_RESEND = 2, 3, 4, 7
_MAJOR, _MINOR = 7, 31
_ASYNC_READ, _READDIRPLUS, _ASYNC_DIO, _PARALLEL_DIROPS = 1 << 0, 1 << 13, 1 << 15, 1 << 18
_POSIX_ACL, _MAX_PAGES, _CACHE_SYMLINKS = 1 << 20, 1 << 22, 1 << 23
_FLAGS = _ASYNC_READ | _READDIRPLUS | _ASYNC_DIO | _PARALLEL_DIROPS | _MAX_PAGES | _CACHE_SYMLINKS

MAX_BACKGROUND = 4000
"""Reads that may be unanswered at once. At the kernel's default of 12, cached reads would queue behind slow ones."""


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


def is_connected(descriptor: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLERR)
    return not poll.poll(0)


def resend(descriptor: int) -> bool:
    """Have the kernel queue again the requests that were read but not answered. Return False before Linux 6.9."""
    try:
        _notify(descriptor, _NOTIFY_RESEND)
    except OSError:
        return False
    return True


def fail_request(descriptor: int) -> None:
    """Take one request, and answer it with EIO."""
    _, operation, unique, *_ = IN_HEADER.unpack_from(os.read(descriptor, 1 << 16))
    if operation not in UNANSWERED:
        os.write(descriptor, reply_header(unique, 0, errno.EIO))


def invalidate_entry(descriptor: int, parent: int, name: bytes) -> None:
    """Have the kernel forget a name, and what is unused below it. This blocks. Raises `OSError` if it had none such."""
    _notify(descriptor, _NOTIFY_INVALIDATE_ENTRY, struct.pack("<QI4x", parent, len(name)), name + b"\0")


def invalidate_attributes(descriptor: int, inode: int) -> None:
    """Have the kernel ask for an inode's attributes again. Raises `OSError` if it does not hold that inode."""
    _notify(descriptor, _NOTIFY_INVALIDATE_INODE, struct.pack("<Qqq", inode, -1, 0))


def store_pages(descriptor: int, inode: int, offset: int, data: Buffer) -> None:
    """Put bytes into a file's page cache. This blocks. Raises `OSError` if the kernel does not hold that inode."""
    _notify(descriptor, _NOTIFY_STORE, struct.pack("<QQI4x", inode, offset, len(data)), data)


def _notify(descriptor: int, code: int, *pieces: Buffer) -> None:
    os.writev(descriptor, [OUT_HEADER.pack(OUT_HEADER.size + sum(map(len, pieces)), code, 0), *pieces])


def _answer_init(descriptor: int, wanted: int, max_pages: int = 256) -> None:
    request = os.read(descriptor, 1 << 20)
    unique = IN_HEADER.unpack_from(request)[2]
    _, _, readahead, offered = struct.unpack_from("<IIII", request, IN_HEADER.size)
    limits = MAX_BACKGROUND, MAX_BACKGROUND, 4096, 1, max_pages
    body = struct.pack("<IIIIHHIIH34x", _MAJOR, _MINOR, readahead, wanted & offered, *limits)
    os.write(descriptor, reply_header(unique, len(body)) + body)
