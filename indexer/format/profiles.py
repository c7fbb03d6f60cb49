"""Profiles: what a start reads, with those chunks copied into hot packs in first-use order.

A profile is kept as paths and ranges, so that the next build under the same name can inherit it. It lies outside the
index digest, and nothing depends on it but speed. Large data files that a start reads whole are not copied: their own
packs hold them in order already.
"""

import msgspec

from cache_tiers.digest import Digest, format_digest
from cache_tiers.errors import NotFound
from cache_tiers.formats import Format
from cache_tiers.locations import Locations, LocationTables, view_u32
from cache_tiers.packs import Location
from cache_tiers.stores.base import Store
from indexer.format.index import Index
from indexer.format.metadata import image_key
from indexer.format.names import quote_name
from indexer.format.profile_reads import Read


class Profile(msgspec.Struct, frozen=True, omit_defaults=True):
    commands: list[list[str]]
    """The program of each recorded start, alone in its list. Release 0.1.0 also stored the arguments."""
    reads: list[Read]
    """In first-use order."""
    chunk_ids: bytes = msgspec.field(name="rows")
    """u32: the chunks of `reads`."""
    locations: LocationTables
    """Parallel to `chunk_ids`."""
    contents: bytes
    """u32: the files of `reads`, as file IDs, so that a node need not look paths up."""
    until_ready: bool = False
    """Whether the last recording ended when a server was ready, and so lacks the code that its first request runs."""

    def fits(self, index: Index) -> bool:
        """Tell whether the IDs exist in this index. No digest ties a profile to its image, so it may be another's."""
        return (
            len(self.chunk_ids) == len(self.locations.pack)
            and len(self.chunk_ids) % 4 == len(self.contents) % 4 == 0
            and max(view_u32(self.chunk_ids), default=-1) < len(index.chunks)
            and max(view_u32(self.contents), default=-1) < index.content_count
        )

    def places(self) -> dict[int, Location]:
        locations = Locations(self.locations)
        return {chunk_id: locations[place] for place, chunk_id in enumerate(view_u32(self.chunk_ids))}


class Lineage(msgspec.Struct):
    """Points from a name to the image whose profile its next build inherits."""

    image: Digest


PROFILE = Format("profile", 2, Profile, version_for=lambda profile: profile.locations.version())
LINEAGE = Format("lineage", 1, Lineage)


def lineage_key(name: str, platform: str) -> str:
    return f"lineage/{quote_name(name)}/{quote_name(platform)}"


def decode_profile(data: bytes, digest: Digest) -> Profile:
    return without_arguments(PROFILE.decode(data, f"the profile of {format_digest(digest)}"))


def without_arguments(profile: Profile) -> Profile:
    """Arguments often hold secrets, and every reader of the store can read a profile."""
    programs = dict.fromkeys(tuple(command[:1]) for command in profile.commands)
    return msgspec.structs.replace(profile, commands=list(map(list, programs)))


def load_profile(store: Store, digest: Digest) -> Profile | None:
    try:
        return decode_profile(store.get(image_key(digest, "profile")), digest)
    except NotFound:
        return None
