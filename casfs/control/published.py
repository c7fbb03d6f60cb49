"""What `casfs profile` reports of a profile, whether the daemon or the command itself has written it."""

from cache_tiers.digest import format_digest
from cache_tiers.locations import view_u32
from casfs.control.operations import Published
from indexer.format.index import Index
from indexer.format.profiles import Profile


def summary_of(index: Index, profile: Profile, bytes_added: int) -> Published:
    return {
        "digest": format_digest(index.digest),
        "commands": profile.commands,
        "files": len(view_u32(profile.contents)),
        "chunks": len(view_u32(profile.chunk_ids)),
        "bytes": sum(view_u32(profile.locations.length)),
        "bytes_added": bytes_added,
    }
