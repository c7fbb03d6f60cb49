"""Opens an image's catalog of checkpoints with this node's key."""

from collections.abc import Callable
from pathlib import Path

from cache_tiers.digest import Digest
from cache_tiers.errors import Error, NotFound
from casfs import settings
from casfs.cache_layout import CacheLayout
from indexer.format.checkpoint_keys import CheckpointKeys, check_encrypted, create_key_file, read_keys
from indexer.format.checkpoints import Checkpoint, Record


def key_file(layout: CacheLayout) -> Path:
    return Path(settings.checkpoint_key() or layout.checkpoint_key)


def keys_for_saving(path: Path, layout: CacheLayout, say: Callable[[str], None]) -> CheckpointKeys:
    """Only the default file is made. A missing file that the user named is a mistake, which a new key would hide."""
    if path == layout.checkpoint_key:
        layout.claim()
        if create_key_file(path):
            say(
                f"made the checkpoint key {path}: to restore on another node, copy it there or set CASFS_CHECKPOINT_KEY"
            )
    return read_keys(path)


def decrypt_record(record: Record, image: Digest, keys: Path) -> Checkpoint:
    try:
        check_encrypted(record)
        if record.image != image:
            raise Error("it belongs to another image")
        return read_keys(keys).decrypt(record)
    except Error as error:
        raise NotFound(f"checkpoint {record.id} cannot be used, since {error}") from error


def usable_checkpoints(catalog: list[Record], image: Digest, namespace: str, keys: Path) -> list[Checkpoint]:
    """Return the namespace's authentic checkpoints, newest first. If there are none, the error says why."""
    usable, failures = [], []
    for record in (each for each in catalog if each.namespace == namespace):
        try:
            usable.append(decrypt_record(record, image, keys))
        except NotFound as error:
            failures.append(error)
    if usable:
        return sorted(usable, key=lambda each: -each.created)
    whose = f" of the namespace {namespace}" if namespace else " of `casfs run`"
    raise failures[0] if failures else NotFound(f"the image has no checkpoint{whose if catalog else ''}")
