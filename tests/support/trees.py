"""Images built straight from entries, and what their index shows, in the form of `tools.tree.tree_dump`."""

import hashlib
import os
import stat
import struct
from collections import defaultdict

from cache_tiers.digest import digest_of
from cache_tiers.packs import Location
from indexer.build.image import build_image
from indexer.format.entries import CHUNK_REF, Content, Entry, Kind
from indexer.format.index import Index
from indexer.format.metadata import decode_erofs
from tools.tree import Node

NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
"""The file capability cap_net_raw=ep."""
NOBODY = 0xFFFFFFFF
BYTES_BY_DIGEST = {}


def acl(*rules):
    """From (tag, rights, id) rules; the tags are 1 owner, 2 user, 4 owning group, 8 group, 16 mask and 32 other."""
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *rule) for rule in rules)


READABLE_BY_1000 = acl((1, 6, NOBODY), (2, 4, 1000), (4, 0, NOBODY), (16, 4, NOBODY), (32, 0, NOBODY))
"""The ACL of a file of mode 0640."""


def entry(path, kind=Kind.FILE, data=b"", *, target="", xattrs=None, **fields):
    fields.setdefault("mode", 0o755 if kind is Kind.DIRECTORY else 0o644)
    if data:
        digest = digest_of(data)
        BYTES_BY_DIGEST[digest] = data
        fields.update(size=len(data), content=Content(digest, len(data), b"", CHUNK_REF.pack(digest, len(data))))
    pairs = tuple(sorted((os.fsencode(name), value) for name, value in (xattrs or {}).items()))
    return Entry(os.fsencode(path), kind, target=os.fsencode(target), xattrs=pairs, **fields)


class Built:
    def __init__(self, *layers, locate=lambda digest: Location(bytes(32), 0, 1)):
        self.warnings = []
        self.documents = build_image(
            layers, platform="linux/amd64", config=b"{}", diff_ids=[], locate=locate, warn=self.warnings.append
        )
        self.index = Index.decode(self.documents.index_data, self.documents.digest)

    @property
    def erofs(self):
        return decode_erofs(self.documents.erofs_data, self.index)

    def dump(self):
        paths = {os.fsdecode(path[1:]) or ".": number for path, number in self.index.walk()}
        names = defaultdict(list)
        for path, number in paths.items():
            names[number].append(path)
        return {path: self._node(number, names[number]) for path, number in paths.items()}

    def _node(self, number, names):
        inode = self.index.inode(number)
        kind = stat.filemode(inode.mode)[0]
        content = os.fsdecode(self.index.target(inode)) if kind == "l" else None
        if kind == "-":
            data = BYTES_BY_DIGEST[self.index.content_digest(inode.first)] if inode.size else b""
            content = hashlib.sha256(data).hexdigest()
        return Node(
            type=kind,
            mode=stat.S_IMODE(inode.mode),
            uid=inode.uid,
            gid=inode.gid,
            mtime_ns=inode.mtime * 10**9 + inode.mtime_nsec,
            size=inode.size if kind in "-l" else None,
            content=content,
            device=(inode.first, inode.second) if kind in "bc" else None,
            xattrs={os.fsdecode(name): value for name, value in self.index.xattrs(inode)},
            nlink=None if kind == "d" else inode.nlink,
            links=tuple(sorted(names)) if len(names) > 1 else (),
        )
