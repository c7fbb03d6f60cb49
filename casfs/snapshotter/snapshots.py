"""containerd's snapshot operations, over lazy and ordinary layers in any order.

A lazy layer stands for the whole prefix that ends with it. So a mount is the ordinary layers down to the nearest lazy
one, over that prefix's tree; whatever lies below, lazy or not, is left out.
"""

import os
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import structlog
from msgspec.structs import replace

from cache_tiers.errors import Error, NotFound
from casfs.id_maps import IdMap, format_ranges, parse_ranges
from casfs.rpc.errors import Exists, Invalid
from casfs.snapshotter.filters import parse_filters
from casfs.snapshotter.mapped_layers import MappedLayers
from casfs.snapshotter.mounts import MountSpec, plan_mount
from casfs.snapshotter.node import LazyImages
from casfs.snapshotter.origins import display_name
from casfs.snapshotter.pulls import Pulls
from casfs.snapshotter.records import Kind, Records, Snapshot
from casfs.snapshotter.upcoming import ContentStore
from casfs.trees import disk_usage, remove_tree

log = structlog.get_logger()

TARGET_LABEL = "containerd.io/snapshot.ref"
"""On a Prepare, the chain ID of the layer that containerd is about to pull."""

ID_LABELS = ("containerd.io/snapshot/uidmapping", "containerd.io/snapshot/gidmapping")
"""On the snapshot of a container in a user namespace."""

_OWNER = "snapshot-"


class Snapshots:
    """Thread-safe. Names come from containerd, which makes them unique across its namespaces."""

    def __init__(self, root: Path, node: LazyImages, lazy: bool = True) -> None:
        self._records = Records(root)
        self._mapped = MappedLayers(root)
        self._node = node
        self._pulls = Pulls(node, ContentStore(root.parent), lazy)
        # Never held across a call to the node or a walk of a tree: one slow pull must not stall other containers.
        self._lock = threading.Lock()
        self._keeping = threading.Lock()
        self._cleaning = threading.Lock()
        self._committed_usage: dict[int, tuple[int, int]] = {}
        # Before any ID is handed out: after a kill, a tree may be left under the ID that comes next.
        self._release_orphans()
        self._keep_documents()

    def prepare(self, key: str, parent: str, labels: Mapping[str, str]) -> MountSpec:
        """Make a writable snapshot, or raise `Exists` for a layer that needs no download."""
        if chain_id := labels.get(TARGET_LABEL):
            with self._lock:
                self._check_new(key, parent)
            if self._pulls.is_lazy(key, parent, chain_id, labels):
                self._create("committed", key, parent, labels, chain_id)
                self._keep_documents()
                raise Exists(f"layer {chain_id} is served from the casfs store")
        return self._open("active", key, parent, labels)

    def view(self, key: str, parent: str, labels: Mapping[str, str]) -> MountSpec:
        return self._open("view", key, parent, labels)

    def mounts(self, key: str) -> MountSpec:
        with self._lock:
            snapshot = self._records.get(key)
            ancestors = list(self._records.ancestors(snapshot))
        if snapshot.kind == "committed":
            raise Error(f"snapshot {key!r} is committed: mount a view of it")
        ids = self._id_map(snapshot.labels, ancestors[0] if ancestors else None)
        lower: list[Path] = []
        for layer in ancestors:
            if layer.chain_id:
                if ids and lower:
                    lower = self._mapped.show(snapshot.id, lower, ids)
                lower.append(self._lazy_tree(snapshot, layer.chain_id, ids, display_name(layer.labels)))
                ids = None  # All is mapped now, and containerd must not map it again.
                break
            lower.append(self._records.folder(layer.id) / "fs")
        mount = plan_mount(self._records.folder(snapshot.id), lower, writable=snapshot.kind == "active")
        if ids and lower:
            mount.options.extend([f"uidmap={format_ranges(ids.users)}", f"gidmap={format_ranges(ids.groups)}"])
        return mount

    def commit(self, name: str, key: str, labels: Mapping[str, str]) -> None:
        with self._lock:
            active = self._records.get(key)
            if active.kind != "active":
                raise Error(f"snapshot {key!r} is not active, so it cannot be committed")
            self._check_new(name, active.parent)
            now = time.time_ns()
            self._records.put(Snapshot(active.id, name, active.parent, "committed", dict(labels), now, now), active)
        self._release(active.id)
        self._pulls.finished(key, committed_as=name)

    def remove(self, key: str) -> None:
        """The files go in `cleanup`, which containerd calls next, once it has let other requests go on."""
        with self._lock:
            snapshot = self._records.get(key)
            if any(other.parent == key for other in self._records):
                raise Error(f"snapshot {key!r} has children: remove them first")
            self._records.delete(snapshot)
            self._committed_usage.pop(snapshot.id, None)
        self._pulls.finished(key)
        if snapshot.chain_id:
            self._keep_documents()
        else:
            self._release(snapshot.id)

    def stat(self, key: str) -> Snapshot:
        with self._lock:
            return self._records.get(key)

    def update(self, name: str, labels: Mapping[str, str], paths: Sequence[str]) -> Snapshot:
        with self._lock:
            old = self._records.get(name)
            merged = dict(old.labels)
            for path in paths or ["labels"]:
                field, _, label = path.partition(".")
                if field != "labels":
                    raise Invalid(f"cannot update {path!r} of snapshot {name!r}: only labels can change")
                merged = {**merged, label: labels.get(label, "")} if label else dict(labels)
            new = replace(old, labels={k: v for k, v in merged.items() if v}, updated_ns=time.time_ns())
            self._records.put(new)
            return new

    def select(self, filters: Sequence[str]) -> list[Snapshot]:
        """Newest first: containerd adopts the first layer with a chain ID, which is then the one just made for it."""
        passes = parse_filters(filters)
        with self._lock:
            snapshots = list(self._records)
        return sorted(filter(passes, snapshots), key=lambda snapshot: -snapshot.id)

    def usage(self, key: str) -> tuple[int, int]:
        """Return the bytes and inodes that this snapshot adds to its parents', since containerd sums them."""
        with self._lock:
            snapshot = self._records.get(key)
            if measured := self._committed_usage.get(snapshot.id):
                return measured
            prefixes = [layer.chain_id for layer in self._records.ancestors(snapshot) if layer.chain_id]
        if snapshot.chain_id:
            size, inodes = self._node.usage(snapshot.chain_id)
            sizes, counts = zip((0, 0), *map(self._node.usage, prefixes if size or inodes else []), strict=True)
            return max(0, size - max(sizes)), max(0, inodes - max(counts))
        usage = disk_usage(self._records.folder(snapshot.id) / "fs")
        if snapshot.kind == "committed":
            self._committed_usage[snapshot.id] = usage
        return usage

    def cleanup(self) -> None:
        """Free what removed snapshots, and requests that were cut short, have left behind."""
        with self._cleaning:
            self._release_orphans()
            with self._lock:
                garbage = self._records.garbage()
            for folder in garbage:
                remove_tree(folder)

    def _check_new(self, name: str, parent: str) -> None:
        if not name:
            raise Invalid("a snapshot needs a name")
        if name in self._records:
            raise Exists(f"snapshot {name!r} already exists")
        if parent and self._records.get(parent).kind != "committed":
            raise Invalid(f"snapshot {parent!r} cannot be a parent: commit it first")

    def _create(self, kind: Kind, key: str, parent: str, labels: Mapping[str, str], chain_id: str | None) -> None:
        with self._lock:
            self._check_new(key, parent)
            below = self._records.get(parent) if parent else None
            ids = self._id_map(labels, below)
            id_ = self._records.new_folder()
            if chain_id is None:
                self._make_layer(self._records.folder(id_), ids.owner(0, 0) if ids else self._root_owner(below))
            now = time.time_ns()
            self._records.put(Snapshot(id_, key, parent, kind, dict(labels), now, now, chain_id))

    def _make_layer(self, folder: Path, owner: tuple[int, int] | None) -> None:
        (folder / "work").mkdir(mode=0o700)
        files = folder / "fs"
        files.mkdir()
        # This folder is the container's `/`: its mode must not follow the umask, and a user namespace needs its owner.
        files.chmod(0o755)
        if owner:
            os.chown(files, *owner)

    def _root_owner(self, layer: Snapshot | None) -> tuple[int, int] | None:
        """Return who owns a layer's `/`, unless that is still us. Unpacking never changes it."""
        if layer is None or layer.chain_id:
            return None
        status = (self._records.folder(layer.id) / "fs").stat()
        return None if (owner := (status.st_uid, status.st_gid)) == (os.geteuid(), os.getegid()) else owner

    def _id_map(self, labels: Mapping[str, str], parent: Snapshot | None) -> IdMap | None:
        """Return how a snapshot's lower layers are to be mapped, if at all.

        A containerd that is not told of our `remap-ids` capability sends the labels too, but on a parent that it has
        copied and chowned. And those of a layer being pulled come from the image, which has no say in this.
        """
        if TARGET_LABEL in labels or not any(map(labels.get, ID_LABELS)) or self._root_owner(parent):
            return None
        return IdMap(*(parse_ranges(labels.get(label, "")) for label in ID_LABELS))

    def _open(self, kind: Kind, key: str, parent: str, labels: Mapping[str, str]) -> MountSpec:
        self._create(kind, key, parent, labels, None)
        try:
            return self.mounts(key)
        except BaseException:
            self.remove(key)
            raise

    def _lazy_tree(self, snapshot: Snapshot, chain_id: str, ids: IdMap | None, name: str | None) -> Path:
        try:
            tree = self._node.mount(chain_id, f"{_OWNER}{snapshot.id}", ids, name)
        except NotFound as error:
            # As NOT_FOUND, containerd would try to unpack blobs that it never downloaded, and report those instead.
            raise Error(
                f"layer {chain_id} was pulled lazily and is no longer in the casfs store ({error}): index its image "
                "again, or remove the images that have it from this node (`crictl rmi`) and pull again"
            ) from error
        # Mount options must fit in a page. containerd shortens them by the folder that all lower layers share, so the
        # tree gets a name among the others.
        link = self._records.folder(snapshot.id) / "lazy"
        with self._lock:
            if not (link.is_symlink() and link.readlink() == tree):
                link.unlink(missing_ok=True)
                link.symlink_to(tree)
        return link

    def _release(self, id_: int) -> None:
        try:
            self._mapped.release(id_)
            self._node.release(f"{_OWNER}{id_}")
        except (Error, OSError) as error:
            # The change is recorded already, so containerd must not hear of a failure. `cleanup` tries again.
            log.warning("lazy tree still mounted", snapshot=id_, error=str(error))

    def _release_orphans(self) -> None:
        ids = [int(owner.removeprefix(_OWNER)) for owner in self._node.owners() if owner.startswith(_OWNER)]
        with self._lock:
            committed = {snapshot.id for snapshot in self._records if snapshot.kind == "committed"}
        for id_ in {*ids, *self._mapped.owners()}:
            if id_ in committed or not self._records.is_recorded(id_):
                self._release(id_)

    def _keep_documents(self) -> None:
        with self._keeping:
            with self._lock:
                chain_ids = {snapshot.chain_id for snapshot in self._records if snapshot.chain_id}
            self._node.keep(chain_ids)
