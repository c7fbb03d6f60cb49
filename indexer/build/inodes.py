"""Numbers a merged tree's inodes in path order, and counts their links, for the index and the EROFS image alike."""

import msgspec

from indexer.build.tree import Directory, Node
from indexer.format.entries import FILE_TYPES, Entry


class Numbered(msgspec.Struct, gc=False):
    entry: Entry
    parent: int
    nlink: int
    children: list[tuple[bytes, int]] | None
    """A directory's names and inodes, sorted by name."""

    @property
    def mode(self) -> int:
        return FILE_TYPES[self.entry.kind] | self.entry.mode


def number_inodes(root: Directory) -> list[Numbered]:
    """Depth first, in name order. A hard-linked inode takes its place from its first name."""
    listing: list[tuple[bytes, int]] = []
    inodes = [Numbered(root.entry, 0, 2, listing)]
    numbers: dict[Node, int] = {}
    open_directories = [(0, listing, iter(sorted(root.children.items())))]
    while open_directories:
        parent, listing, children = open_directories[-1]
        for name, node in children:
            number = numbers.setdefault(node, len(inodes))
            listing.append((name, number))
            if isinstance(node, Directory):
                listing = []
                inodes[parent].nlink += 1
                inodes.append(Numbered(node.entry, parent, 2, listing))
                open_directories.append((number, listing, iter(sorted(node.children.items()))))
                break
            if number == len(inodes):
                inodes.append(Numbered(node.entry, parent, 1, None))
            else:
                inodes[number].nlink += 1
        else:
            open_directories.pop()
    return inodes
