"""Locks between the processes that share the download cache. The holder of an exclusive lock may delete its file."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path


def lock_path(directory: Path) -> Path:
    return directory.with_name(f"{directory.name}.lock")


def acquire(directory: Path, operation: int) -> int:
    """Return the descriptor that holds a directory's lock. With `LOCK_NB`, raises `BlockingIOError`."""
    while True:
        with contextlib.ExitStack() as unless_locked:
            descriptor = os.open(lock_path(directory), os.O_RDWR | os.O_CREAT, 0o600)
            unless_locked.callback(os.close, descriptor)
            fcntl.flock(descriptor, operation)
            if os.fstat(descriptor).st_nlink:  # Otherwise the file was deleted while we waited.
                unless_locked.pop_all()
                return descriptor


@contextlib.contextmanager
def exclusive(directory: Path, on_wait: Callable[[], None] | None) -> Iterator[None]:
    """Without `on_wait`, a lock that is taken raises `BlockingIOError`."""
    try:
        descriptor = acquire(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if on_wait is None:
            raise
        on_wait()
        descriptor = acquire(directory, fcntl.LOCK_EX)
    try:
        yield
    finally:
        if not directory.exists():
            lock_path(directory).unlink(missing_ok=True)
        # Unlock explicitly, since a fork by another thread would keep the lock after we close the file.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
