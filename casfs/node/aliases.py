"""Remember which image each name and chain ID last meant, so that images open while the store is unreachable.

Each such record is an *alias*. It lies among its image's documents in the disk tier, and is evicted with them.
"""

import time

import msgspec

from cache_tiers.digest import Digest, digest_of
from cache_tiers.disk.tier import Disk
from cache_tiers.formats import Format
from cache_tiers.tasks import blocking
from casfs import records
from indexer.format import keys


class Alias(msgspec.Struct, frozen=True):
    store: str
    name: str
    digest: Digest
    checked: float
    signer: keys.PublicKey = b""
    """The key that had signed the store's record, if signatures were checked."""
    serial: int = 0
    """For a name, the highest serial number seen. For a chain ID, the stamp of its last repair."""
    removed: bool = False
    """The store no longer has the name. The serial number is kept, in case an earlier head is put there."""

    @property
    def document(self) -> str:
        return f"{self.digest.hex()}.{digest_of(msgspec.msgpack.encode([self.store, self.name])).hex()[:32]}.alias"

    def is_trusted(self) -> bool:
        trusted = keys.trusted_keys()
        return trusted is None or self.signer in trusted


ALIAS = Format("alias", 1, Alias)
# No name in a store has a space, so a pod's name for an image is never taken for one of those.
_LABEL = "pod "


class Aliases:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._all: dict[tuple[str, str], Alias] = {}

    def load(self) -> None:
        """Read the aliases from disk. Call it from a worker thread."""
        found = records.load_all((self._disk.root / "documents").glob("*.alias"), ALIAS)
        self._all = {(each.store, each.name): each for each in sorted(found, key=lambda each: each.checked)}

    def last_seen(self, store: str, name: str) -> Alias | None:
        """Return the alias, even of a name that has been removed."""
        return self._all.get((store, name))

    def find(self, store: str, name: str) -> Digest | None:
        alias = self.last_seen(store, name)
        return alias.digest if alias and not alias.removed else None

    async def remember(self, store: str, name: str, digest: Digest, signer: bytes = b"", serial: int = 0) -> str:
        """Record that `name` means `digest`, and return the name of the alias's document."""
        alias, old = Alias(store, name, digest, time.time(), signer, serial), self.last_seen(store, name)
        if not old or msgspec.structs.replace(old, checked=alias.checked) != alias or not self._disk.has(old.document):
            await self._replace(old, alias)
        return alias.document

    async def save_if_lost(self, alias: Alias) -> None:
        if not self._disk.has(alias.document):
            await blocking(self._disk.write_document, alias.document, ALIAS.encode(alias))

    async def label(self, store: str, name: str, digest: Digest) -> str:
        """Note what pods call an image, for display. Return the name of the alias's document."""
        return await self.remember(store, _LABEL + name, digest)

    def display_names(self) -> dict[tuple[str, Digest], list[str]]:
        """Return the names of each image, by store and digest. Chain IDs count only if there is no other name."""
        names: dict[tuple[str, Digest], list[str]] = {}
        for alias in self._all.values():
            if not alias.removed:
                names.setdefault((alias.store, alias.digest), []).append(alias.name.removeprefix(_LABEL))
        return {key: [name for name in all_ if not name.startswith("sha256:")] or all_ for key, all_ in names.items()}

    async def forget(self, store: str, name: str) -> None:
        if (old := self.last_seen(store, name)) and old.signer:
            await self._replace(old, msgspec.structs.replace(old, removed=True))
        elif old:
            del self._all[store, name]
            await blocking(self._disk.drop, old.document)

    async def _replace(self, old: Alias | None, new: Alias) -> None:
        self._all[new.store, new.name] = new
        if old:
            await blocking(self._disk.drop, old.document)
        await blocking(self._disk.write_document, new.document, ALIAS.encode(new))
