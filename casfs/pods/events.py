"""Warnings about pods, waiting in a folder of the cache to become Kubernetes Events.

The node has no credentials for the cluster. The installer's pod has, so it makes the folder and empties it.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from cache_tiers.errors import Damaged, Unsupported
from cache_tiers.formats import Format

_MOST_WAITING = 256


class PodEvent(msgspec.Struct, frozen=True):
    namespace: str
    pod: str
    pod_uid: str
    container: str
    reason: str
    message: str
    time: float


_EVENT = Format("pod-event", 1, PodEvent)


def leave_event(folder: Path, event: PodEvent) -> None:
    """Do nothing if nobody collects events, or has stopped. The container's log has the same words."""
    with contextlib.suppress(OSError):
        if len(os.listdir(folder)) < _MOST_WAITING:
            name = os.urandom(8).hex()
            (staged := folder / f"{name}.new").write_bytes(_EVENT.encode(event))
            staged.rename(folder / name)


def waiting_events(folder: Path) -> Iterator[tuple[Path, PodEvent]]:
    """The caller deletes the file of each event that it has dealt with."""
    for path in folder.iterdir():
        if not path.suffix:
            try:
                yield path, _EVENT.decode(path.read_bytes(), str(path))
            except (Damaged, Unsupported):
                path.unlink()
