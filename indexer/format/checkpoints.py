"""Checkpoints in a store, under `checkpoints/<digest of the image that they run>/`.

    <id>            the record: what a container must match, and the nameless image that holds the saved files
    <id>.profile    what a restore and the first work after it read from the image itself, in hot packs of its own
    catalog         a copy of all the records, which a node reads with one GET

Stores have no conditional write. So a writer changes its own record, and then writes the catalog that the records
imply until they have not changed meanwhile: writers agree in the end, and none loses another's checkpoint.
"""

import contextlib
import re
from collections.abc import Iterator

import msgspec

from cache_tiers.digest import Digest, digest_of
from cache_tiers.errors import Damaged, Error, NotFound
from cache_tiers.formats import Format
from cache_tiers.stores.base import Store
from indexer.format.names import parse_image
from indexer.format.profiles import LINEAGE, Lineage, lineage_key

PREFIX = "checkpoints/"
PROFILE_SUFFIX = ".profile"
_RECORD_KEY = re.compile(r"checkpoints/([0-9a-f]{64})/([0-9a-f]{12})")


class Launch(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a container was started. Defaults are not encoded, so a new field leaves older checkpoints their IDs."""

    runtime: str
    args: list[str]
    env: dict[str, str]
    cwd: str
    user: str
    volumes: list[tuple[str, str, bool]]
    """Source, target, and whether it is read-only."""
    gpus: str
    settings: dict[str, str] = {}
    """Whatever else must be equal, such as a pod's namespace. A mismatch names the key, and never the value."""


class Input(msgspec.Struct, frozen=True, array_like=True):
    """A file, a folder's list of names, a symlink or a whole casfs mount that the container had read from a volume."""

    path: bytes
    """Inside the container."""
    content: str
    """Its kind, a colon and a digest."""
    stamp: str
    """A file's inode, size and times. While they are the same, it need not be hashed again. Empty if unreliable."""


class Machine(msgspec.Struct, frozen=True):
    """What it ran on."""

    runtime_version: str
    architecture: str
    cpu_features: list[str]
    gpu_models: list[str]
    gpu_driver: str


class Checkpoint(msgspec.Struct, frozen=True):
    image: Digest
    name: str
    """The image as it was named when the checkpoint was made; only for people."""
    launch: Launch
    machine: Machine
    files: Digest
    """The nameless image with the memory and the writable layer."""
    size: int
    created: float
    ports: list[tuple[str, int]] = []
    """Where the container listens: on the host's network, or inside its sandbox."""
    gpu_processes: list[int] = []
    """Processes whose GPU state lies in their memory, by their IDs inside the container."""
    inputs: list[Input] | None = None
    """None if they were not recorded."""
    ignored_env: list[str] = []
    """Patterns for the variables that may differ at a restore. `launch` leaves those variables out."""

    @property
    def id(self) -> str:
        """A later checkpoint of the same launch on the same kind of machine replaces this one."""
        return digest_of(msgspec.msgpack.encode((self.image, self.launch, self.machine), order="sorted")).hex()[:12]

    @property
    def image_by_digest(self) -> str:
        return f"{self.name.partition('@')[0]}@{self.image.hex()}"


CHECKPOINT = Format("checkpoint", 1, Checkpoint)
CATALOG = Format("checkpoint-catalog", 1, list[Checkpoint])


def catalog_key(image: Digest) -> str:
    return f"{PREFIX}{image.hex()}/catalog"


def record_key(image: Digest, checkpoint_id: str) -> str:
    return f"{PREFIX}{image.hex()}/{checkpoint_id}"


def profile_key(image: Digest, checkpoint_id: str) -> str:
    """A document of `indexer.format.profiles.PROFILE`, whose rows are those of `image`."""
    return record_key(image, checkpoint_id) + PROFILE_SUFFIX


def decode_catalog(data: bytes, image: Digest) -> list[Checkpoint]:
    """Newest first."""
    return CATALOG.decode(data, catalog_key(image))


def load_checkpoint(store: Store, key: str) -> Checkpoint:
    return CHECKPOINT.decode(store.get(key), key)


def checkpoints_of(store: Store, image: Digest) -> list[Checkpoint]:
    try:
        return decode_catalog(store.get(catalog_key(image)), image)
    except NotFound:
        return []


def record_keys(store: Store) -> Iterator[tuple[Digest, str]]:
    """Yield the image and the ID of every checkpoint in the store."""
    for info in store.list(PREFIX):
        if match := _RECORD_KEY.fullmatch(info.key):
            yield bytes.fromhex(match[1]), match[2]


def images_named_by(store: Store, key: str) -> list[Digest]:
    """Return the nameless images that an object under `PREFIX` keeps alive."""
    if key.endswith("/catalog"):
        return [checkpoint.files for checkpoint in CATALOG.decode(store.get(key), key)]
    return [load_checkpoint(store, key).files] if _RECORD_KEY.fullmatch(key) else []


def publish_checkpoint(store: Store, checkpoint: Checkpoint, profile: bytes) -> None:
    store.put(profile_key(checkpoint.image, checkpoint.id), profile)
    store.put(record_key(checkpoint.image, checkpoint.id), CHECKPOINT.encode(checkpoint))
    _write_catalog(store, checkpoint.image)
    # It only explains a later boot, and a pod's image may have a name that casfs cannot spell.
    with contextlib.suppress(Error):
        key = _lineage_key(checkpoint.name, checkpoint.machine.architecture)
        store.put(key, LINEAGE.encode(Lineage(checkpoint.image)))


def checkpointed_build(store: Store, name: str, architecture: str) -> Digest | None:
    """Return the image that was last checkpointed under this name, with any tag."""
    try:
        key = _lineage_key(name, architecture)
        return LINEAGE.decode(store.get(key), key).image
    except NotFound:
        return None


def _lineage_key(name: str, architecture: str) -> str:
    return lineage_key(parse_image(name).name, f"checkpoint/{architecture}")


def remove_checkpoint(store: Store, image: Digest, checkpoint_id: str) -> None:
    """Its chunks stay until gc finds that nothing reaches them."""
    with contextlib.suppress(Error):
        saved = load_checkpoint(store, record_key(image, checkpoint_id))
        lineage = saved.name, saved.machine.architecture
        if len(_records(store, image)) == 1 and checkpointed_build(store, *lineage) == image:
            store.delete(_lineage_key(*lineage))
    store.delete(record_key(image, checkpoint_id))
    _write_catalog(store, image)
    store.delete(profile_key(image, checkpoint_id))


def _write_catalog(store: Store, image: Digest) -> None:
    written = None
    while (records := _records(store, image)) != written:
        if records:
            store.put(catalog_key(image), CATALOG.encode(records))
        else:
            store.delete(catalog_key(image))
        written = records


def _records(store: Store, image: Digest) -> list[Checkpoint]:
    records = []
    for info in store.list(f"{PREFIX}{image.hex()}/"):
        if _RECORD_KEY.fullmatch(info.key):
            with contextlib.suppress(NotFound, Damaged):
                records.append(load_checkpoint(store, info.key))
    return sorted(records, key=lambda record: (-record.created, record.id))
