"""ID-mapped views of the ordinary layers that lie over a lazy tree. All of it blocks.

containerd can map a mount's lower layers itself, but only all or none, and a lazy tree comes mapped already. So each
such snapshot gets one mapped, read-only mount of the folder that has all layers, at `<root>/mapped/<id>`.
"""

import contextlib
import os
import threading
from pathlib import Path

from cache_tiers.errors import Unsupported
from casfs import syscalls
from casfs.id_maps import IdMap


class MappedLayers:
    def __init__(self, root: Path) -> None:
        self._path = root / "mapped"
        self._lock = threading.Lock()

    def show(self, id_: int, layers: list[Path], ids: IdMap) -> list[Path]:
        """Return where the snapshot finds these layers, each `<root>/snapshots/<id>/fs`, with their owners mapped."""
        point = self._path / str(id_)
        with self._lock:
            self._path.mkdir(mode=0o700, exist_ok=True)
            point.mkdir(exist_ok=True)
            if not any(point.iterdir()):
                try:
                    syscalls.bind_mapped(layers[0].parents[1], point, ids.users, ids.groups)
                except OSError as error:
                    raise Unsupported(
                        f"cannot map the IDs of layers in {self._path.parent} ({error.strerror}): "
                        "that needs Linux 5.19, and ext4, XFS or Btrfs"
                    ) from error
        return [point / layer.parent.name / layer.name for layer in layers]

    def release(self, id_: int) -> None:
        with self._lock, contextlib.suppress(FileNotFoundError):
            syscalls.detach(point := self._path / str(id_))
            point.rmdir()

    def owners(self) -> list[int]:
        return [int(name) for name in os.listdir(self._path) if name.isdecimal()] if self._path.exists() else []
