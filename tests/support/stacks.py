"""Random stacks of layers over a few names, so that paths collide, and a plain model of the tree that they make."""

import hashlib
import posixpath

from hypothesis import strategies as st

from indexer.format.entries import Kind
from tests.support import layers
from tests.support.trees import BYTES_BY_DIGEST, entry
from tools.tree import Node

_KINDS = [Kind.FILE] * 4 + [Kind.DIRECTORY] * 4 + [Kind.SYMLINK, Kind.HARDLINK, Kind.WHITEOUT] * 2
_KINDS += [Kind.OPAQUE, Kind.FIFO]
_TARGETS = ["a", "b", "/c", "/a/b", "..", "../b", "../../../a", "b/../c", ".", "/"]
_LETTERS = {Kind.FILE: "-", Kind.DIRECTORY: "d", Kind.SYMLINK: "l", Kind.FIFO: "p"}
_UNLISTED = {"kind": Kind.DIRECTORY, "mode": 0o755, "uid": 0, "mtime": 0, "xattrs": {}}


class Refused(Exception):
    pass


def random_stack(chance, acceptable=lambda stack: True):
    """Grow a stack entry by entry, keeping those that leave it acceptable. No two entries have the same attributes."""
    stack, serial = [], 0
    for _ in range(chance.randint(1, 4)):
        stack.append([])
        for _ in range(chance.randint(0, 9)):
            serial += 1
            stack[-1].append(_random_entry(chance, serial, [each for layer in stack for each in layer]))
            if not acceptable(stack):
                stack[-1].pop()
    return stack


def _random_entry(chance, serial, earlier):
    kind = chance.choice(_KINDS)
    path = "/".join(chance.choice("aabc") for _ in range(chance.choice([1, 1, 2, 2, 3])))
    fields = {"uid": serial, "mtime": serial, "mode": 0o700 + serial}
    if kind is Kind.SYMLINK:
        fields["target"] = chance.choice(_TARGETS)
    if kind is Kind.HARDLINK:
        fields["target"] = chance.choice(earlier).path or "a" if earlier else "a"
    if kind in (Kind.FILE, Kind.DIRECTORY) and serial % 3 == 0:
        fields["xattrs"] = {f"user.{serial}": b"x"}
    if kind is Kind.OPAQUE:
        path = posixpath.dirname(path)
    return entry(path, kind, b"%d" % serial if kind is Kind.FILE else b"", **fields)


def is_valid(stack):
    try:
        return bool(model(stack))
    except Refused:
        return False


any_stacks = st.randoms(use_true_random=False).map(random_stack)
valid_stacks = st.randoms(use_true_random=False).map(lambda chance: random_stack(chance, is_valid))


def as_tar(entries):
    return layers.layer(*map(_tar_entry, entries))


def _tar_entry(each):
    path, target = each.path.decode(), each.target.decode()
    xattrs = {name.decode(): value for name, value in each.xattrs}
    fields = {"uid": each.uid, "mtime": each.mtime, "xattrs": xattrs}
    return {
        Kind.FILE: lambda: layers.file(path, BYTES_BY_DIGEST[each.content.digest], mode=each.mode, **fields),
        Kind.DIRECTORY: lambda: layers.directory(path, mode=each.mode, **fields),
        Kind.SYMLINK: lambda: layers.symlink(path, target, **fields),
        Kind.HARDLINK: lambda: layers.hardlink(path, target, mode=each.mode, **fields),
        Kind.FIFO: lambda: layers.fifo(path, mode=each.mode, **fields),
        Kind.WHITEOUT: lambda: layers.whiteout(path),
        Kind.OPAQUE: lambda: layers.opaque(path),
    }[each.kind]()


# The model keeps a tree as a flat dict from absolute paths to inodes, which are dicts too.


def _real(tree, path, hops=0):
    """Return a path with every symlink on it followed."""
    done = "/"
    names = path.split("/")
    for place, name in enumerate(names):
        step = posixpath.normpath(posixpath.join(done, name))
        if tree.get(step, {}).get("kind") is Kind.SYMLINK:
            if hops == 40:
                return None
            return _real(tree, posixpath.join(done, tree[step]["target"], *names[place + 1 :]), hops + 1)
        done = step
    return done


def _remove_under(tree, path):
    for other in [other for other in tree if other.startswith(path.rstrip("/") + "/") and other != "/"]:
        del tree[other]


def _is_directory(inode):
    return bool(inode) and inode["kind"] is Kind.DIRECTORY


def _make_directories(upper, lower, path):
    if path not in upper and _make_directories(upper, lower, posixpath.dirname(path)):
        below = lower.get(_real(lower, path))
        upper[path] = dict(below if _is_directory(below) else _UNLISTED)
    return _is_directory(upper.get(path))


def _inode(each, upper, lower):
    stated = {"mode": each.mode, "uid": each.uid, "mtime": each.mtime}
    if each.kind is not Kind.HARDLINK:
        data = BYTES_BY_DIGEST[each.content.digest] if each.content else b""
        return {"kind": each.kind, "target": each.target.decode(), "data": data, "xattrs": dict(each.xattrs), **stated}
    folder, name = posixpath.split(each.target.decode())
    found = [tree.get(posixpath.join(_real(tree, folder) or "loop", name)) for tree in (upper, lower)]
    inode = found[0] or found[1]
    if not inode or _is_directory(inode):
        raise Refused
    inode.update(stated)
    return inode


def _unpack(layer, lower):
    """Return a layer's own tree, and its whiteouts and opaque markers as (directory, name or "")."""
    upper, markers = {"/": lower["/"]}, []
    for each in layer:
        folder, name = (each.path.decode(), "") if each.kind is Kind.OPAQUE else posixpath.split(each.path.decode())
        if (folder := _real(upper, folder)) is None:
            raise Refused
        placed, path = _make_directories(upper, lower, folder), posixpath.join(folder, name)
        if each.kind in (Kind.WHITEOUT, Kind.OPAQUE):
            markers += [(folder, name)] if placed and path != "/" else []
            continue
        if not placed:
            raise Refused
        inode = _inode(each, upper, lower)
        if not (_is_directory(inode) and _is_directory(upper.get(path))):
            _remove_under(upper, path)
            markers = [marker for marker in markers if not f"{marker[0]}/".startswith(f"{path}/")]
        upper[path] = inode
    return upper, markers


def model(stack):
    """Return what `tree_dump` would show of a stack, or raise Refused."""
    tree = {"/": _UNLISTED}
    for layer in stack:
        upper, markers = _unpack(layer, tree)
        for folder, name in markers:
            _remove_under(tree, posixpath.join(folder, name))
            if name:
                tree.pop(posixpath.join(folder, name), None)
        for path, inode in upper.items():
            if not _is_directory(inode):
                _remove_under(tree, path)
        tree.update(upper)
    return {path[1:] or ".": _node(inode, tree) for path, inode in tree.items()}


def _node(inode, tree):
    kind = _LETTERS[inode["kind"]]
    names = sorted(path[1:] for path, other in tree.items() if other is inode)
    text = {"-": inode.get("data"), "l": inode.get("target")}.get(kind)
    return Node(
        type=kind,
        mode=0o777 if kind == "l" else inode["mode"],
        uid=inode["uid"],
        gid=0,
        mtime_ns=inode["mtime"] * 10**9,
        size=None if text is None else len(text),
        content=hashlib.sha256(text).hexdigest() if kind == "-" else text,
        device=None,
        xattrs={name.decode(): value for name, value in inode["xattrs"].items()},
        nlink=None if kind == "d" else len(names),
        links=tuple(names) if len(names) > 1 else (),
    )
