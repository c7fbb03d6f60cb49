"""A checkpoint's inputs: what its processes had read from their volumes, and so may hold in memory.

Inputs go by their paths inside the container. The volumes may therefore lie elsewhere on the host at the restore.
"""

import os
import re
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

from blake3 import blake3

from cache_tiers.digest import digest_of
from casfs import syscalls
from casfs.containers.request import Volume
from casfs.containers.tree import Tree
from casfs.control.client import Client
from casfs.control.operations import Operations
from indexer.format.checkpoints import Input

# The kubelet keeps the keys of a Secret or a ConfigMap in a folder named after the time, behind the link `..data`.
_KUBELET_FOLDER = re.compile(r"/\.\.(data|\d{4}_[\d_.]+)(?=/|$)")
_LINK = "link:"
_NAMES = "names:"


def mounted_digests(client: Client) -> dict[str, str]:
    """Return the image's digest at each of the daemon's read-only mount points."""
    return {mount["target"]: mount["digest"] for mount in client.ask(Operations.mounts) if not mount["writable"]}


class VolumeFiles:
    """The files of one container's volumes. `images` is what `mounted_digests` returns."""

    def __init__(self, root: str, volumes: Sequence[Volume], images: dict[str, str]) -> None:
        self.tree = Tree(root, volumes)
        self.volumes = self.tree.volumes
        self._casfs_mounts = syscalls.our_mounts()
        self._images = images

    def describe(self, paths: Iterable[str], links: Iterable[str]) -> list[Input]:
        """Of `links` only the destination counts. A path that has gone, or is a socket or a device, is left out."""
        inputs = {_lasting(link): (self._destination(link), "") for link in links}
        for path in paths:
            if found := self.tree.find(path):
                stamp = self._stamp(found)
                if content := self._content(found):
                    inputs[_lasting(path)] = content, stamp
        return [Input(os.fsencode(path), *inputs[path]) for path in sorted(inputs)]

    def first_changed(self, inputs: Iterable[Input]) -> str | None:
        """Return the path of an input that is no longer as it was. A file tells the user more than its folder."""
        files_first = sorted(inputs, key=lambda each: each.content.startswith(_NAMES))
        return next((os.fsdecode(each.path) for each in files_first if not self._holds(each)), None)

    def first_newer(self, time: float) -> str | None:
        """Return a path that may have changed since `time`: all that can be told where no inputs were recorded."""
        for volume in self.volumes:
            for path in [Path(volume.source), *Path(volume.source).rglob("*")]:
                if self._mount_point(str(path)) or path.lstat().st_ctime > time:
                    return str(volume.target / path.relative_to(volume.source))
        return None

    def image_of(self, source: str) -> str | None:
        """Name what a path of the host holds without reading it, which is possible in a read-only casfs mount."""
        if (point := self._mount_point(source)) and (digest := self._images.get(point)):
            return f"image:{digest}:{_digest(os.path.relpath(source, point))}"
        return None

    def _holds(self, saved: Input) -> bool:
        path = os.fsdecode(saved.path)
        if saved.content.startswith(_LINK):
            return self._destination(path) == saved.content
        try:
            if (found := self.tree.find(path)) is None:
                return False
            return bool(saved.stamp and saved.stamp == self._stamp(found)) or self._content(found) == saved.content
        except OSError:
            return False

    def _destination(self, link: str) -> str:
        return _LINK + _digest(_lasting(self.tree.resolve(link) or ""))

    def _content(self, source: str) -> str | None:
        if image := self.image_of(source):
            return image
        mode = os.lstat(source).st_mode
        if stat.S_ISDIR(mode):
            return _NAMES + _digest("/".join(sorted(name for name in os.listdir(source) if not is_kubelets(name))))
        if not stat.S_ISREG(mode):
            return None
        hasher = blake3(max_threads=blake3.AUTO)
        with open(source, "rb") as file:
            while data := file.read(8 << 20):
                hasher.update(data)
        return "file:" + hasher.hexdigest()

    def _stamp(self, source: str) -> str:
        """No program can set a change time back. An image's builder can: it is then whole seconds, or on casfs."""
        status = os.lstat(source)
        if not stat.S_ISREG(status.st_mode) or status.st_ctime_ns % 10**9 == 0 or self._mount_point(source):
            return ""
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    def _mount_point(self, source: str) -> str | None:
        return max((point for point in self._casfs_mounts if f"{source}/".startswith(f"{point}/")), default=None)


def is_kubelets(name: str) -> bool:
    """Whether the kubelet makes and removes an entry of this name whenever it updates a volume."""
    return name == "..data_tmp" or not _lasting(f"/{name}")


def _lasting(path: str) -> str:
    """Return the path as it is in every pod."""
    return _KUBELET_FOLDER.sub("", path)


def _digest(text: str) -> str:
    return digest_of(os.fsencode(text)).hex()
