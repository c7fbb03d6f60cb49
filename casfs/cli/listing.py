"""An image's entries as plain records and as lines of text, for `casfs inspect --files`."""

import stat
from collections.abc import Iterator
from typing import Any

from cache_tiers.digest import format_digest
from casfs.api.catalog import moment
from casfs.cli.output import printable
from indexer.format.index import Index

_TYPES = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
    stat.S_IFCHR: "char",
    stat.S_IFBLK: "block",
    stat.S_IFIFO: "fifo",
}


def json_text(name: bytes) -> str:
    """Bytes that are not UTF-8 become lone surrogates, which JSON escapes, so that no two names read the same."""
    return name.decode(errors="surrogateescape")


def entry_records(index: Index) -> Iterator[dict[str, Any]]:
    for path, number in index.walk():
        inode = index.inode(number)
        record = {"path": json_text(path), "type": _TYPES[stat.S_IFMT(inode.mode)], "inode": number}
        record |= {"mode": f"{stat.S_IMODE(inode.mode):04o}"}
        record |= {key: getattr(inode, key) for key in ("uid", "gid", "nlink", "size", "mtime", "mtime_nsec")}
        if (row := index.content_of(inode)) is not None:
            record["digest"] = format_digest(index.content_digest(row))
        elif stat.S_ISLNK(inode.mode):
            record["target"] = json_text(index.target(inode))
        elif record["type"] in ("char", "block"):
            record |= {"major": inode.first, "minor": inode.second}
        if xattrs := index.xattrs(inode):
            record["xattrs"] = {json_text(name): value.hex() for name, value in xattrs}
        yield record


def entry_lines(index: Index) -> Iterator[str]:
    """One line for each entry, like `ls -l`, with the start of each file's digest."""
    first_names: dict[int, bytes] = {}
    for path, number in index.walk():
        inode = index.inode(number)
        is_device = stat.S_ISCHR(inode.mode) or stat.S_ISBLK(inode.mode)
        size = f"{inode.first},{inode.second}" if is_device else inode.size
        digest = "-" if (row := index.content_of(inode)) is None else index.content_digest(row).hex()[:12]
        line = f"{stat.filemode(inode.mode)} {f'{inode.uid}:{inode.gid}':<11} {size:>11} {moment(inode.mtime)}"
        line += f" {digest:<12} {printable(path)}"
        if stat.S_ISLNK(inode.mode):
            line += f" -> {printable(index.target(inode))}"
        if inode.nlink > 1 and not stat.S_ISDIR(inode.mode) and first_names.setdefault(number, path) != path:
            line += f" link to {printable(first_names[number])}"
        yield line + "".join(f" [{printable(name)}={printable(value)}]" for name, value in index.xattrs(inode))
