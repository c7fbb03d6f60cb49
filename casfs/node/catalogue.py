"""The catalogue: which image each name and chain ID last meant, for when the store cannot be asked.

Each entry is an *alias*, a small document beside its image's others in the disk tier, and is evicted with them.
"""

import time

import msgspec

from cache_tiers.digest import Digest, digest_of
from cache_tiers.disk.tier import Disk
from cache_tiers.formats import Format
from cache_tiers.tasks import blocking
from casfs import records


class Alias(msgspec.Struct, frozen=True):
    store: str
    name: str
    digest: Digest
    checked: float

    @property
    def document(self) -> str:
        return f"{self.digest.hex()}.{digest_of(msgspec.msgpack.encode([self.store, self.name])).hex()[:32]}.alias"


ALIAS = Format("alias", 1, Alias)


class Catalogue:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self.aliases: dict[tuple[str, str], Alias] = {}

    def load(self) -> None:
        """Blocks."""
        found = records.load_all((self._disk.root / "documents").glob("*.alias"), ALIAS)
        self.aliases = {(each.store, each.name): each for each in sorted(found, key=lambda each: each.checked)}

    def find(self, store: str, name: str) -> Digest | None:
        alias = self.aliases.get((store, name))
        return alias.digest if alias else None

    async def remember(self, store: str, name: str, digest: Digest) -> str:
        """Return the name of the alias's document."""
        alias = Alias(store, name, digest, time.time())
        if self.find(store, name) != digest or not self._disk.has(alias.document):
            await self.forget(store, name)
            self.aliases[store, name] = alias
            await blocking(self._disk.write_document, alias.document, ALIAS.encode(alias))
        return alias.document

    async def forget(self, store: str, name: str) -> None:
        if alias := self.aliases.pop((store, name), None):
            await blocking(self._disk.drop, alias.document)
