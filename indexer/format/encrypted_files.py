"""A checkpoint's files in a store: an ordinary, nameless image, the *outer* one, that hides the real tree.

The outer image has a single file. Its chunks are those of the real tree, one for one: each is either compressed and
then encrypted, or is a chunk of the container's own images. Its config holds the real index and EROFS image, encrypted.
So gc, verify and copy need no key, and no digest in the store can be used to test a guess at a page of memory.
"""

import msgspec

from cache_tiers.digest import Buffer, Digest, format_digest
from cache_tiers.errors import Damaged
from cache_tiers.formats import Format
from indexer.format.encryption import Cipher
from indexer.format.index import Index, IndexTables

_HEADER = b"casfs encrypted-files 1\n"


class _Tree(msgspec.Struct, frozen=True):
    index: IndexTables
    erofs: bytes


_TREE = Format("checkpoint-tree", 1, _Tree)


def outer_config(cipher: Cipher, index: Index, erofs: bytes) -> bytes:
    return _HEADER + cipher.encrypt(_TREE.encode(_Tree(index.tables, erofs)), _HEADER)


class DecryptedFiles:
    def __init__(self, outer: Index, key: bytes) -> None:
        self._cipher = Cipher(key)
        what = f"the checkpoint's files {format_digest(outer.digest)}"
        try:
            tree = _TREE.decode(self._cipher.decrypt(outer.tables.config.removeprefix(_HEADER), _HEADER), "their tree")
        except Damaged as error:
            raise Damaged(f"{what} cannot be decrypted: {error}") from error
        self.index = Index(tree.index, outer.digest)
        """The real tree. It goes by the outer image's digest, under which its locations are stored."""
        self.erofs = tree.erofs
        chunks = self.index.chunks
        self.private = {
            chunk
            for chunk_id in range(len(chunks))
            if (chunk := chunks.digest(chunk_id)) != outer.chunks.digest(chunk_id)
        }
        """The chunks that are stored encrypted."""

    def decrypt_chunk(self, digest: Digest, stored: Buffer) -> Buffer:
        """Return a chunk as an ordinary pack would hold it. A changed one is left as it is, to fail its digest."""
        try:
            return self._cipher.decrypt(stored, digest) if digest in self.private else stored
        except Damaged:
            return stored
