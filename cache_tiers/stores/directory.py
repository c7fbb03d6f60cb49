"""A store in a directory.

A root daemon may open a store that a user can write, so no symlink below the top is followed and only plain files are
read. What root writes there is given to the directory's owner.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator, Sequence

from cache_tiers.errors import Damaged, Denied, Error, NotFound, Unavailable, Unreachable
from cache_tiers.stores.base import NoStore, ObjectInfo, Pieces, Store, check_key, check_prefix, piece_size

STAGING = "tmp"
"""Holds objects while they are written. It is listed only when asked for by name, as gc does."""

_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_TRANSIENT = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOTCONN}
_TRANSIENT |= {errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ECONNABORTED, errno.ECONNRESET, errno.ENODEV}


class DirectoryStore(Store):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.url = os.path.abspath(path)
        self._was_there = False

    def stream(self, key: str, start: int = 0, length: int | None = None) -> Pieces:
        with self._classified("read", key), self._file(key) as (file, status):
            end = max(start, status.st_size) if length is None else start + length
            while start < end:
                if not (piece := os.pread(file, min(piece_size(length), end - start), start)):
                    raise Damaged(f"{key} in the store {self.url} ends before byte {end}")
                start += len(piece)
                yield piece

    def stat(self, key: str) -> ObjectInfo:
        with self._classified("read", key), self._file(key) as (_, status):
            return ObjectInfo(key, status.st_size, status.st_mtime)

    def put(self, key: str, data: bytes) -> None:
        *parents, name = check_key(key).split("/")
        staged = os.urandom(16).hex()
        with self._classified("write", key):
            if self._was_there and self._is_vacant():
                raise self._gone()
            os.makedirs(self.url, exist_ok=True)
            with self._folder([STAGING], make=True) as staging:
                try:
                    with open(
                        os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=staging), "wb"
                    ) as file:
                        _give_to_owner(file.fileno(), staging)
                        file.write(data)
                        file.flush()
                        os.fsync(file.fileno())
                    self._place(staging, staged, parents, name)
                    self._was_there = True
                except BaseException:
                    with contextlib.suppress(OSError):
                        os.unlink(staged, dir_fd=staging)
                    raise

    def _place(self, staging: int, staged: str, parents: Sequence[str], name: str) -> None:
        while True:
            try:
                with self._folder(parents, make=True) as folder:
                    os.rename(staged, name, src_dir_fd=staging, dst_dir_fd=folder)
                    return _sync_folder(folder)
            except FileNotFoundError:
                # Unless the staged file itself is gone, a `delete` has just removed the folder because it was empty.
                os.stat(staged, dir_fd=staging, follow_symlinks=False)

    def delete(self, key: str) -> None:
        parts = check_key(key).split("/")
        with contextlib.suppress(NotFound), self._classified("delete", key), self._folder(parts[:-1]) as folder:
            os.unlink(parts[-1], dir_fd=folder)
            # The order of gc's deletions must outlast a power cut.
            _sync_folder(folder)
        with contextlib.suppress(OSError):
            for depth in range(len(parts) - 2, 0, -1):
                with self._folder(parts[:depth]) as folder:
                    os.rmdir(parts[depth], dir_fd=folder)

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        with self._classified("list", prefix or "/"):
            before = os.stat(self.url)
            found = [*self._walk(check_prefix(prefix))]
            # A folder that vanishes is passed over, which is right unless the whole share went with it.
            if not os.path.samestat(before, os.stat(self.url)) or (self._was_there and self._is_vacant()):
                raise self._gone()
        yield from found

    def _walk(self, prefix: str) -> Iterator[ObjectInfo]:
        found = []
        with contextlib.suppress(FileNotFoundError), self._folder(prefix.split("/")[:-1]) as folder:
            for name in sorted(os.listdir(folder)):
                with contextlib.suppress(FileNotFoundError):
                    found.append((prefix + name, os.stat(name, dir_fd=folder, follow_symlinks=False)))
        for key, status in found:
            if not stat.S_ISDIR(status.st_mode):
                # Even a symlink is listed, so that gc stops at it and does not take what it hides for garbage.
                yield ObjectInfo(key, status.st_size, status.st_mtime)
            elif key != STAGING:
                yield from self._walk(key + "/")

    @contextlib.contextmanager
    def _folder(self, names: Sequence[str], *, make: bool = False) -> Iterator[int]:
        folder = os.open(self.url, _FOLDER)
        try:
            for name in names:
                child = _enter(folder, name, make)
                os.close(folder)
                folder = child
            yield folder
        finally:
            os.close(folder)

    @contextlib.contextmanager
    def _file(self, key: str) -> Iterator[tuple[int, os.stat_result]]:
        *parents, name = check_key(key).split("/")
        with self._folder(parents) as folder:
            file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
        try:
            status = os.fstat(file)
            if stat.S_ISDIR(status.st_mode):
                raise FileNotFoundError
            if not stat.S_ISREG(status.st_mode):
                raise Damaged(f"{key} in the store {self.url} is not a plain file")
            self._was_there = True
            yield file, status
        finally:
            os.close(file)

    @contextlib.contextmanager
    def _classified(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._failure(error, verb, key) from error

    def _failure(self, error: OSError, verb: str, key: str) -> Error:
        message = f"cannot {verb} {key} in the store {self.url}: {error.strerror}"
        if isinstance(error, PermissionError):
            return Denied(f"{message}; check the directory's owner and mode")
        if error.errno in _TRANSIENT:
            return Unavailable(message)
        if os.path.exists(self.url) and not os.path.isdir(self.url):
            return Error(f"the store {self.url} is not a directory: check --store")
        if isinstance(error, FileNotFoundError) and verb != "write":
            return self._absence(key)
        if error.errno in (errno.ELOOP, errno.ENOTDIR) and os.path.isdir(self.url):
            return Damaged(f"cannot {verb} {key} in the store {self.url}: a symlink or a file is in its way")
        return Error(message)

    def _absence(self, key: str) -> Error:
        if not self._is_vacant():
            return NotFound(f"{key} is not in the store {self.url}")
        if self._was_there:
            return self._gone()
        state = "is empty" if os.path.isdir(self.url) else "does not exist"
        return NoStore(f"the store directory {self.url} {state}: check --store, or run `casfs index` first")

    def _is_vacant(self) -> bool:
        """Tell whether this looks like the mount point of an absent share. gc never leaves a store that empty."""
        try:
            return all(name.startswith(".") or name == "lost+found" for name in os.listdir(self.url))
        except PermissionError:
            return False
        except OSError:
            return True

    def _gone(self) -> Unreachable:
        return Unreachable(f"the store directory {self.url} is now empty or gone: check that its share is mounted")


def _sync_folder(folder: int) -> None:
    try:
        os.fsync(folder)
    except OSError as error:
        # Some network file systems cannot sync a directory. Their server has made the change when the call returns.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def _enter(parent: int, name: str, make: bool) -> int:
    try:
        return os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=parent)
    except FileNotFoundError:
        if not make:
            raise
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, dir_fd=parent)
    _sync_folder(parent)
    folder = os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=parent)
    _give_to_owner(folder, parent)
    return folder


def _give_to_owner(made: int, parent: int) -> None:
    if os.geteuid() == 0 and (owner := os.fstat(parent)).st_uid != 0:
        # NFS with root squashing, and user namespaces, refuse this.
        with contextlib.suppress(OSError):
            os.fchown(made, owner.st_uid, owner.st_gid)
