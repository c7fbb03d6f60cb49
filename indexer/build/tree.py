"""Merges layers into the one tree that containerd's overlayfs snapshotter shows. Pure logic.

As in containerd, each layer is first unpacked into a tree of its own, and only then laid over the layers below. So the
order of entries matters within a layer alone, and its whiteouts and opaque markers cannot touch its own files.
"""

from collections.abc import Callable, Iterable, Iterator

import msgspec
from msgspec.structs import replace

from cache_tiers.errors import Error
from indexer.build.attributes import as_unpacked
from indexer.format import limits
from indexer.format.entries import Entry, Kind

MAX_SYMLINKS = 40
"""In one path, as in Linux."""

_UNLISTED = Entry(b"", Kind.DIRECTORY, mode=0o755)


class Node(msgspec.Struct, eq=False, gc=False):
    """An inode. The names of a hard link share one node."""

    entry: Entry
    """The node's attributes. The entry's `path` need not be where the node is."""


class Directory(Node, eq=False, gc=False):
    children: dict[bytes, Node] = msgspec.field(default_factory=dict)
    # The rest has meaning only until the directory's layer is laid over the lower ones.
    whiteouts: list[bytes] = msgspec.field(default_factory=list)
    opaque: bool = False
    listed: bool = False


def merge_layers(layers: Iterable[Iterable[Entry]], warn: Callable[[str], None]) -> Directory:
    """Return the root. `warn` is called once for each kind of oddity, however often it occurs."""
    root = Directory(_UNLISTED)
    warnings = _Warnings()
    at_most = 0
    for number, entries in enumerate(layers, 1):
        layer = _Layer(root, number, warnings)
        for entry in entries:
            layer.add(entry)
        layer.apply_to_lower()
        # Counting is a walk of the whole tree, so it waits until the limit could have been passed.
        if (at_most := at_most + layer.made) > limits.ENTRIES.most:
            at_most = _count_entries(root)
            limits.ENTRIES.check(at_most, f"the image, up to layer {number},")
    for line in warnings.lines():
        warn(line)
    return root


def _count_entries(root: Directory) -> int:
    directories = [root]
    for directory in directories:
        directories += (node for node in directory.children.values() if isinstance(node, Directory))
    return sum(len(directory.children) for directory in directories)


def _place(path: bytes, layer: int) -> str:
    return f"{limits.quoted(path or b'/')} in layer {layer}"


class _Warnings:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[str, int]] = {}

    def add(self, what: str, path: bytes, layer: int) -> None:
        first, count = self._seen.get(what) or (_place(path, layer), 0)
        self._seen[what] = first, count + 1

    def lines(self) -> Iterator[str]:
        for what, (first, count) in self._seen.items():
            yield f"{what}: {first}" + (f", and {count - 1:,} more" if count > 1 else "")


def _resolve(root: Directory, path: bytes) -> list[bytes] | None:
    """Follow a path's symlinks as a chroot at `root` would. Missing names are kept; None means a loop."""
    names: list[bytes] = []
    nodes: list[Node | None] = [root]
    pending = path.split(b"/")[::-1]
    followed = 0
    while pending:
        name = pending.pop()
        if name in (b"", b".", b".."):
            if name == b".." and names:
                del names[-1], nodes[-1]
            continue
        parent = nodes[-1]
        node = parent.children.get(name) if isinstance(parent, Directory) else None
        if node is None or node.entry.kind is not Kind.SYMLINK:
            names.append(name)
            nodes.append(node)
            continue
        if (followed := followed + 1) > MAX_SYMLINKS:
            return None
        if node.entry.target.startswith(b"/"):
            del names[:], nodes[1:]
        pending += reversed(node.entry.target.split(b"/"))
    return names


def _descend(node: Node | None, names: Iterable[bytes]) -> Node | None:
    for name in names:
        node = node.children.get(name) if isinstance(node, Directory) else None
    return node


def _find(root: Directory, path: bytes) -> Node | None:
    """Follow the symlinks on the way to a path, but not the one that it ends in."""
    folder, _, name = path.rpartition(b"/")
    names = _resolve(root, folder)
    return None if names is None else _descend(root, [*names, name])


class _Layer:
    def __init__(self, lower: Directory, number: int, warnings: _Warnings) -> None:
        self._lower = lower
        self._root = Directory(lower.entry)
        self._number = number
        self._warnings = warnings
        self._where = f"layer {number}"
        self.made = 0
        self._path = b""
        self._folders: dict[bytes, Directory] = {}
        """Paths already resolved. Replacing a directory or a symlink, or adding a symlink, voids them all."""

    def add(self, entry: Entry) -> None:
        self._path = entry.path
        if entry.kind is Kind.OPAQUE:
            if (directory := self._directory(entry.path)) is self._root:
                self._note("ignored an opaque marker in the root, as containerd does")
            elif directory:
                directory.opaque = True
            return
        if not entry.path:
            # The root's mode and owner are the runtime's; a layer made in a private folder must not lock users out.
            if entry.kind is Kind.DIRECTORY:
                stated = as_unpacked(entry, self._note)
                self._root.entry = replace(_UNLISTED, mtime=stated.mtime, mtime_nsec=stated.mtime_nsec)
            return
        folder, _, name = entry.path.rpartition(b"/")
        parent = self._directory(folder)
        if entry.kind is Kind.WHITEOUT:
            if parent:
                parent.whiteouts.append(name)
        elif parent:
            self._put(parent, name, entry)
        else:
            raise self._refusal("lies under something that is not a directory")

    def _put(self, parent: Directory, name: bytes, entry: Entry) -> None:
        old = parent.children.get(name)
        if entry.kind is Kind.DIRECTORY and isinstance(old, Directory):
            old.entry, old.listed = as_unpacked(entry, self._note), True
            return
        self._count()
        node = parent.children[name] = self._linked(entry) if entry.kind is Kind.HARDLINK else self._node(entry)
        if old is not None or node.entry.kind is Kind.SYMLINK:
            self._folders.clear()

    def _node(self, entry: Entry) -> Node:
        if entry.kind is Kind.DIRECTORY:
            return Directory(as_unpacked(entry, self._note), listed=True)
        if entry.kind is Kind.SYMLINK and not entry.target:
            raise self._refusal("is a symlink with no target")
        if _is_overlay_whiteout(entry):
            self._note("dropped a 0,0 character device, which overlayfs would take for a whiteout")
        return Node(as_unpacked(entry, self._note))

    def _linked(self, link: Entry) -> Node:
        node = _find(self._root, link.target) or _find(self._lower, link.target)
        if node is None or isinstance(node, Directory):
            raise self._refusal("is a hard link to a directory, or to a path that no earlier entry made")
        # A link has a header of its own, which containerd applies to the inode.
        restated = replace(
            node.entry,
            mode=link.mode,
            uid=link.uid,
            gid=link.gid,
            mtime=link.mtime,
            mtime_nsec=link.mtime_nsec,
            xattrs=node.entry.xattrs + link.xattrs,
        )
        node.entry = as_unpacked(restated, self._note)
        if link.xattrs:
            limits.check_xattrs(dict(node.entry.xattrs), link.path, self._where)
        return node

    def _directory(self, path: bytes) -> Directory | None:
        """Return this layer's directory at a path, making those that it does not list; None if a file is there."""
        if cached := self._folders.get(path):
            return cached
        names = _resolve(self._root, path)
        if names is None:
            raise self._refusal(f"lies behind a loop of symlinks, or more than {MAX_SYMLINKS} of them")
        limits.check_path(b"/".join(names), self._where)
        directory = self._root
        below: Node | None = self._lower
        for depth, name in enumerate(names, 1):
            below = _descend(below, [name])
            if below and below.entry.kind is Kind.SYMLINK:
                target = _resolve(self._lower, b"/".join(names[:depth]))
                below = None if target is None else _descend(self._lower, target)
            if name not in directory.children:
                self._count()
                directory.children[name] = Directory(below.entry if isinstance(below, Directory) else _UNLISTED)
            if not isinstance(child := directory.children[name], Directory):
                return None
            directory = child
        self._folders[path] = directory
        return directory

    def apply_to_lower(self) -> None:
        self._lower.entry = self._root.entry
        pending = [(b"", self._root, self._lower)]
        while pending:
            base, upper, lower = pending.pop()
            if upper.opaque:
                lower.children.clear()
            for name in upper.whiteouts:
                lower.children.pop(name, None)
            for name, node in upper.children.items():
                if isinstance(node, Directory):
                    pending.append((base + name + b"/", node, self._merged_directory(lower, base, name, node)))
                elif not _is_overlay_whiteout(node.entry):
                    lower.children[name] = node

    def _merged_directory(self, parent: Directory, base: bytes, name: bytes, upper: Directory) -> Directory:
        """Return the directory of the merged tree that takes the children of `upper`."""
        lower = parent.children.get(name)
        if isinstance(lower, Directory):
            lower.entry = upper.entry
            return lower
        if lower and lower.entry.kind is Kind.SYMLINK and not upper.listed:
            what = "a lower layer's symlink became a directory, as in containerd, because files were put under it"
            self._warnings.add(what, base + name, self._number)
        fresh = parent.children[name] = Directory(upper.entry)
        return fresh

    def _count(self) -> None:
        self.made += 1
        limits.ENTRIES.check(self.made, self._where)

    def _note(self, what: str) -> None:
        self._warnings.add(what, self._path, self._number)

    def _refusal(self, why: str) -> Error:
        return Error(f"{_place(self._path, self._number)} {why}: rebuild the image without it")


def _is_overlay_whiteout(entry: Entry) -> bool:
    return entry.kind is Kind.CHAR and not entry.major and not entry.minor
