"""Notes which files of its volumes a container reads while it boots.

inotify follows inodes, so it sees reads under any runtime and through any mount. It cannot tell who reads: what the
host reads meanwhile counts too, which can cost a needless boot but never gives a stale restore.

Mapping a file raises no event, so a file that is only opened counts as read. For one that is also written, such as a
log, the access time decides. Nor does looking for a file that is absent, so the folders where a program is likely to
look count as listed.
"""

import collections
import contextlib
import errno
import os
import select
import stat
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from inotify_simple import INotify, flags

from cache_tiers.errors import Error
from casfs import syscalls
from casfs.checkpoints.inputs import VolumeFiles, is_kubelets
from indexer.format.checkpoints import Input

MAX_ENTRIES = 1_000_000
_CHANGED = flags.MODIFY | flags.MOVED_FROM | flags.MOVED_TO | flags.DELETE | flags.CREATE


class _Version(NamedTuple):
    inode: int
    size: int
    modified: int


class VolumeReads:
    """A context manager. Enter it before the container starts, and call `inputs` once the container is saved."""

    def __init__(self, files: VolumeFiles, sandboxed: bool = False) -> None:
        self._files = files
        # gVisor also opens for reading each file that the container only writes.
        self._reading = flags.ACCESS if sandboxed else flags.ACCESS | flags.CLOSE_NOWRITE
        self._images = {volume.target for volume in files.volumes if files.image_of(volume.source)}
        self._watched: dict[int, list[str]] = collections.defaultdict(list)
        self._read: set[str] = set()
        self._opened: set[str] = set()
        """Opened, and not written since. Reading through mmap raises no event, so these count as read."""
        self._writable: set[str] = set()
        """Opened for writing at some time."""
        self._written: set[str] = set()
        """Opened and then written, on a writable volume."""
        self._touched: set[str] = set()
        """Changed at any time."""
        self._changed: set[str] = set()
        """Changed after they were read."""
        self._since_listed: set[str] = set()
        """Made, moved or removed after their folder was listed, on a read-only volume."""
        self._retimed: set[str] = set()
        """Their times may have been set, as a cache does to mark what it has used."""
        self._new_folders: set[str] = set()
        self._overflowed = False
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._follower = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self) -> "VolumeReads":
        entries = dict(self._walk())
        self._links = {
            path: self._files.tree.resolve(path) for path, source in entries.items() if os.path.islink(source)
        }
        self._at_start = set(entries)
        self._versions = {path: found for path, source in entries.items() if (found := _version_with_data(source))}
        self._access_times = {path: _telling_access_time(entries[path]) for path in self._writable_files()}
        targets = {volume.target for volume in self._files.volumes}
        with contextlib.ExitStack() as undo:
            self._inotify = undo.enter_context(INotify(nonblocking=True))
            for path, source in entries.items():
                if path in targets or (path not in self._links and os.path.isdir(source)):
                    self._watch(path, source)
            undo.pop_all()
        self._follower.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        self._follower.join()
        self._inotify.close()

    def inputs(self, mapped: Iterable[str] = ()) -> list[Input]:
        """`mapped` are the files that the container's processes had mapped at the save, on volumes or not."""
        mapped = set(mapped)
        with self._lock:
            self._drain()
            # A file that was opened for writing and has no data is a lock or a marker.
            markers = {path for path in self._opened & self._writable if not self._version_now(path)}
            read = self._read | (self._opened - markers)
            rewritten = (self._written & self._versions.keys()) - read - mapped
            earlier = (read | mapped) & self._versions.keys()
            unseen = tuple(f"{folder}/" for folder in self._new_folders)
        self._check_unread(rewritten)
        watched = {path for paths in self._watched.values() for path in paths if not f"{path}/".startswith(unseen)}
        links, folders = {}, set()
        for path, source in self._walk():
            if os.path.islink(source):
                links[path] = self._files.tree.resolve(path)
            elif os.path.isdir(source) and not self._overflowed:
                folders.add(path)
            # Nothing was seen of a folder that was made during the boot, or of events that the kernel dropped.
            elif self._overflowed or (os.path.isfile(source) and watched.isdisjoint([path, os.path.dirname(path)])):
                read.add(path)
            if path in mapped:
                read.add(path)
        inputs = self._files.describe(
            read | self._searched(folders, earlier) | self._images, self._followed(links, read)
        )
        with self._lock:
            self._drain()
            moved = {link for link in self._followed(self._links, read) if links.get(link) != self._links[link]}
            # No event names a file that is replaced with its folder, that is a volume by itself, or that is written
            # through another link or by another machine.
            swapped = {path for path in earlier - self._touched if self._differs(path)}
            for path in sorted(self._changed & (read | mapped) | moved | swapped | self._outdated_listings() & read):
                # What was made on a writable volume during the boot is taken to be the container's own.
                if path in earlier or path in moved or self._is_read_only(path):
                    raise Error(
                        f"{path} changed after the container had read it, so a restore would answer from the old one:"
                        " try again once it is settled, or keep what every boot changes off the volume"
                    )
        return inputs

    def _searched(self, folders: set[str], read: set[str]) -> set[str]:
        """Return the folders in which the container may have looked for a file that was not there.

        Those are all of a read-only volume's. A writable volume's gain the container's own files, so of them only one
        counts that the boot read from and did not write to.
        """
        with self._lock:
            only_read = set(map(os.path.dirname, read)) - set(map(os.path.dirname, self._touched))
        return {folder for folder in folders if folder in only_read or self._is_read_only(folder)}

    def _writable_files(self) -> Iterator[str]:
        return (path for path in self._versions if not self._is_read_only(path))

    def _is_read_only(self, path: str) -> bool:
        return bool((volume := self._files.tree.volume_of(path)) and volume.read_only)

    def _outdated_listings(self) -> set[str]:
        """Return the folders that have gained or lost a name since they were listed."""
        outdated = set()
        for path in self._since_listed:
            folder, name = os.path.split(path)
            # The kubelet's folder for one version of a Secret goes as a whole, and its files are compared.
            if not any(map(is_kubelets, path.split("/"))):
                found = self._files.tree.find(folder)
                if bool(found and os.path.lexists(f"{found}/{name}")) != (path in self._at_start):
                    outdated.add(folder)
        return outdated

    def _check_unread(self, paths: set[str]) -> None:
        """These files had data before the boot, which may have been mapped before they were written."""
        for path in sorted(paths):
            found = self._files.tree.find(path)
            now = os.lstat(found) if found else None
            if found and not _keeps_access_times(found):
                why = "its file system keeps no access times to rule that out:"
            elif not now or (now.st_ino, now.st_atime_ns) != (self._versions[path].inode, self._access_times[path]):
                why = "its access time does not rule that out: try again,"
            else:
                continue
            raise Error(
                f"{path} changed during the boot, perhaps after the container had mapped it, and {why}"
                " empty it beforehand, or keep it off the volume"
            )

    def _differs(self, path: str) -> bool:
        before, now = self._versions[path], self._version_now(path)
        if now and path in self._retimed:
            before = before._replace(modified=now.modified)
        return now != before

    def _version_now(self, path: str) -> _Version | None:
        return _version_with_data(found) if (found := self._files.tree.find(path)) else None

    def _followed(self, links: dict[str, str | None], read: set[str]) -> set[str]:
        """Following a link raises no event. So take each that leads to what was read, or out of what is watched."""
        followed: set[str] = set()
        reached: set[str] = set()
        found = read | self._images
        while True:
            reached |= found | {str(parent) for path in found for parent in PurePosixPath(path).parents}
            found = {link for link, end in links.items() if end in reached or self._is_unwatched(end)} - followed
            if not found:
                return followed
            followed |= found

    def _is_unwatched(self, path: str | None) -> bool:
        return path is not None and (not (volume := self._files.tree.volume_of(path)) or volume.target in self._images)

    def _walk(self) -> Iterator[tuple[str, str]]:
        """Yield every path in the volumes that are no images, with the host's path for it."""
        pending = [(volume.target, volume.source) for volume in self._files.volumes]
        targets = {target for target, _ in pending}
        for count, (path, source) in enumerate(pending):
            if count == MAX_ENTRIES:
                raise Error(f"the volumes hold over {MAX_ENTRIES:,} files, too many to watch: mount less of them")
            if path in self._images:
                continue
            yield path, source
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                names = [] if os.path.islink(source) else os.listdir(source)
                pending += [(f"{path}/{name}", f"{source}/{name}") for name in names if f"{path}/{name}" not in targets]

    def _watch(self, path: str, source: str) -> None:
        try:
            events = flags.OPEN | flags.CLOSE_WRITE | flags.ATTRIB | self._reading | _CHANGED
            watch = self._inotify.add_watch(source, events)
        except FileNotFoundError:
            return
        except OSError as error:
            why = "mount less, or raise fs.inotify.max_user_watches" if error.errno == errno.ENOSPC else error.strerror
            raise Error(f"casfs cannot watch what the container reads from {path}: {why}") from error
        self._watched[watch].append(path)

    def _follow(self) -> None:
        while not self._closing.wait(0.005):
            if select.select([self._inotify], [], [], 0.05)[0]:
                with self._lock:
                    self._drain()

    def _drain(self) -> None:
        for event in self._inotify.read(timeout=0):
            self._overflowed |= bool(event.mask & flags.Q_OVERFLOW)
            for watched in self._watched.get(event.wd, []):
                self._note(f"{watched}/{event.name}" if event.name else watched, event.mask)

    def _note(self, path: str, mask: int) -> None:
        if mask & flags.ATTRIB:
            self._retimed.add(path)
        if mask & _CHANGED:
            self._touched.add(path)
            if path in self._read or path in self._opened:
                self._changed.add(path)
            if not mask & flags.MODIFY and os.path.dirname(path) in self._read and self._is_read_only(path):
                self._since_listed.add(path)
        if mask & flags.ISDIR:
            if mask & (flags.CREATE | flags.MOVED_TO):
                self._new_folders.add(path)
            elif mask & flags.ACCESS:
                self._read.add(path)
        elif mask & self._reading:
            self._read.add(path)
        elif mask & flags.OPEN:
            self._opened.add(path)
        elif mask & flags.CLOSE_WRITE:
            self._writable.add(path)
        elif mask & flags.MODIFY and not self._is_read_only(path):
            self._opened.discard(path)
            self._written.add(path)


def _telling_access_time(source: str) -> int | None:
    """Return None if a read might leave it as it is. Under relatime, only the first read after a change moves it."""
    with contextlib.suppress(OSError):
        status = os.lstat(source)
        if status.st_atime_ns <= status.st_ctime_ns or not os.statvfs(source).f_flag & (os.ST_RELATIME | os.ST_NOATIME):
            return status.st_atime_ns
    return None


def _keeps_access_times(source: str) -> bool:
    """NFS and FUSE, for example, do not note a mapping."""
    local = syscalls.file_system_type(Path(source).resolve()) in ("ext4", "xfs", "btrfs", "tmpfs")
    return local and not os.statvfs(source).f_flag & os.ST_NOATIME


def _version_with_data(source: str) -> _Version | None:
    """Return None for anything but a plain file that is not empty."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISREG((status := os.lstat(source)).st_mode) and status.st_size:
            return _Version(status.st_ino, status.st_size, status.st_mtime_ns)
    return None
