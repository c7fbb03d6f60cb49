"""Where keys are trusted, refuses a name's earlier signed value that someone has put back, as a node does.

Each name has a directory in the user's cache, with an empty file named by the highest serial number seen. So processes
need no lock.
"""

import contextlib
import os

from cache_tiers.digest import Digest, digest_of
from cache_tiers.errors import Denied
from cache_tiers.stores.base import Store
from casfs.api import user_cache
from casfs.api.reporting import warn
from indexer.format import keys, names
from indexer.format.signatures import Untrusted


def resolve_forward(store: Store, ref: names.ImageRef, platform: str | None) -> Digest:
    if ref.digest or keys.trusted_keys() is None:
        return names.resolve(store, ref, platform)
    try:
        seen = user_cache.directory("names-v1", 0o700) / digest_of(os.fsencode(f"{store.url} {ref} {platform}")).hex()
        seen.mkdir(exist_ok=True)
        # Read this before asking the store, or another process could note a value newer than the store's answer.
        earlier = [int(name) for name in os.listdir(seen) if name.isdecimal()]
    except (OSError, Denied) as error:
        warn(f"cannot tell whether {ref} has been set back ({error}): set CASFS_DOWNLOAD_DIR to a directory with room")
        return names.resolve(store, ref, platform)
    digest, *_, serial = names.resolve_tag(store, ref, platform)
    if serial < max(earlier, default=0):
        raise Untrusted(
            f"{ref} in the store {store.url} is older than when you last read it: "
            f"if it was put back on purpose, run `casfs tag {ref} {ref}`"
        )
    with contextlib.suppress(OSError):
        (seen / str(serial)).touch()
        for number in set(earlier) - {serial}:
            (seen / str(number)).unlink()
    return digest
