"""Notices when another program writes to, cuts or replaces a whole file, and marks it to be hashed again."""

import contextlib
import os
import re
import threading
import weakref

import inotify_simple
import structlog
from inotify_simple import flags

from cache_tiers.digest import Digest
from cache_tiers.disk import seals
from cache_tiers.disk.tier import Disk

_NAME = re.compile("[0-9a-f]{64}")
_EVENTS = flags.MODIFY | flags.CREATE | flags.MOVED_TO | flags.EXCL_UNLINK

log = structlog.get_logger()


class Changes:
    """Create this before the disk tier is loaded. Loading finds earlier changes, so none is then missed."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._lock = threading.Lock()
        self.events: inotify_simple.INotify | None = None
        """Readable when `collect` has something to do. None if the kernel has no inotify instance to spare."""
        try:
            self.events = inotify_simple.INotify(nonblocking=True)
            weakref.finalize(self, self.events.close)
        except OSError as error:
            log.warning("mounts are slower: raise fs.inotify.max_user_instances", error=error.strerror)
        self.found: set[Digest] = set()
        """The files that this watcher has made suspects. The caller removes those that it has dealt with."""
        self._watch = self._watch_folder()

    def _watch_folder(self) -> int | None:
        """Return the number of the inotify watch. It changes only if the folder has been made anew."""
        with contextlib.suppress(OSError):
            return int(self.events.add_watch(self._disk.files, _EVENTS)) if self.events else None
        return None

    @property
    def is_watching(self) -> bool:
        """Whether inotify watches the folder. If it does not, `collect` has to look at every file."""
        return self._watch_folder() is not None

    def collect(self) -> None:
        """When this returns, every file that was changed before the call is a suspect. It may wait for the disk."""
        with self._lock:
            # While a mount holds the folder, the kernel sends no event for its deletion.
            before, self._watch = self._watch, self._watch_folder()
            missed = self._watch is None or self._watch != before
            for event in self.events.read(timeout=0) if self.events else ():
                missed |= bool(event.mask & flags.Q_OVERFLOW)
                # The disk tier never writes in this folder. It renames new files into it, which are sealed.
                if _NAME.fullmatch(event.name) and event.mask & flags.MODIFY:
                    self._suspect(bytes.fromhex(event.name))
                elif _NAME.fullmatch(event.name):
                    self._look_at(event.name)
            with contextlib.suppress(OSError):
                for name in filter(_NAME.fullmatch, os.listdir(self._disk.files) if missed else ()):
                    self._look_at(name)

    def _look_at(self, name: str) -> None:
        digest = bytes.fromhex(name)
        with contextlib.suppress(OSError):
            if digest not in self._disk.suspects and not seals.is_sealed(os.stat(self._disk.path(digest))):
                self._suspect(digest)

    def _suspect(self, digest: Digest) -> None:
        self._disk.suspect(digest)
        self.found.add(digest)
