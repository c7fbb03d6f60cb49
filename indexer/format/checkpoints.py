"""Checkpoints in a store, under `checkpoints/<digest of the image that they run>/`.

    <id>            the record: the nameless image that holds the saved files and, encrypted, their key and all the rest
    <id>.profile    what a restore and the first work after it read from the image itself, in hot packs of its own
    catalog         a copy of all the records, which a node reads with one GET

Stores have no conditional write. So a writer changes its own record, and then writes the catalog that the records
imply until they have not changed meanwhile: writers agree in the end, and none loses another's checkpoint.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec

from cache_tiers.digest import Digest, digest_of, format_digest, parse_digest
from cache_tiers.errors import Damaged, Error, NotFound
from cache_tiers.formats import Format
from cache_tiers.stores.base import Store
from indexer.format.names import parse_image
from indexer.format.profiles import LINEAGE, Lineage, lineage_key

PREFIX = "checkpoints/"
PROFILE_SUFFIX = ".profile"
NAMESPACE = "namespace"
"""A key of `Launch.settings`, which only pods have."""
_IMAGE_SOURCE = "image@"
"""The prefix of an image volume's source. No host path has it, so such a volume never matches a -v."""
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
    """The kind of machine on which a checkpoint was made."""

    runtime_version: str
    architecture: str
    cpu_features: list[str]
    gpu_models: list[str]
    gpu_driver: str


class Checkpoint(msgspec.Struct, frozen=True):
    """The store has this only encrypted, inside a `Record`."""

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
    gpu_uuids: list[str] = []
    """The cards that held that GPU state, in the order of their bus addresses."""
    random_state: Literal["unchecked", "reseeded", "shared"] = "unchecked"
    """`shared` means that the user has accepted equal draws in all replicas. An `unchecked` one is not restored."""

    id: str = ""
    key: bytes = b""
    """Decrypts `files`. Every checkpoint has its own, so its files are unreadable once its record has gone."""

    @property
    def namespace(self) -> str:
        """Empty for a container of `casfs run`."""
        return self.launch.settings.get(NAMESPACE, "")

    @property
    def image_by_digest(self) -> str:
        return f"{self.name.partition('@')[0]}@{self.image.hex()}"


class Record(msgspec.Struct, frozen=True):
    """What anyone who reads the store can see of a checkpoint. That is enough to list, copy, check and remove it."""

    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{12}\Z")]
    image: Digest
    name: str
    namespace: str
    architecture: str
    volumes: list[Digest]
    """The images that it has as volumes."""
    files: Digest
    size: int
    created: float
    key_name: str = ""
    """Tells which checkpoint key it needs."""
    encrypted: bytes = b""
    """The `Checkpoint`. Empty for one of an earlier release, which the store holds in the clear."""


CHECKPOINT = Format("checkpoint", 1, Checkpoint)
"""Inside a record, or as earlier releases stored it in place of one."""
PLAIN_CATALOG = Format("checkpoint-catalog", 1, list[dict[str, Any]])
RECORD = Format("checkpoint", 2, Record)
CATALOG = Format("checkpoint-catalog", 2, list[Record])


def image_source(digest: str) -> str:
    return _IMAGE_SOURCE + format_digest(bytes.fromhex(digest))


def volume_images(launch: Launch) -> dict[str, Digest]:
    """Return the image on each path that has one."""
    return {
        target: parse_digest(source.removeprefix(_IMAGE_SOURCE))
        for source, target, _ in launch.volumes
        if source.startswith(_IMAGE_SOURCE)
    }


def public_part(saved: Checkpoint) -> Record:
    volumes = sorted(set(volume_images(saved.launch).values()))
    where = saved.namespace, saved.machine.architecture
    return Record(saved.id, saved.image, saved.name, *where, volumes, saved.files, saved.size, saved.created)


def catalog_key(image: Digest) -> str:
    return f"{PREFIX}{image.hex()}/catalog"


def record_key(image: Digest, checkpoint_id: str) -> str:
    return f"{PREFIX}{image.hex()}/{checkpoint_id}"


def profile_key(image: Digest, checkpoint_id: str) -> str:
    """A document of `indexer.format.profiles.PROFILE`, whose chunk IDs are those of `image`."""
    return record_key(image, checkpoint_id) + PROFILE_SUFFIX


def decode_catalog(data: bytes, image: Digest) -> list[Record]:
    """Newest first."""
    if not data.startswith(b"casfs checkpoint-catalog 1\n"):
        return CATALOG.decode(data, catalog_key(image))
    records = []
    for fields in PLAIN_CATALOG.decode(data, catalog_key(image)):
        plain = CHECKPOINT.parse(msgspec.msgpack.encode(fields), catalog_key(image))
        matched = msgspec.msgpack.encode([fields[name] for name in ("image", "launch", "machine")], order="sorted")
        records.append(public_part(msgspec.structs.replace(plain, id=digest_of(matched).hex()[:12])))
    return records


def load_record(store: Store, key: str) -> Record:
    if (data := store.get(key)).startswith(b"casfs checkpoint 1\n"):
        record = public_part(msgspec.structs.replace(CHECKPOINT.decode(data, key), id=key.rpartition("/")[2]))
    else:
        record = RECORD.decode(data, key)
    if record_key(record.image, record.id) != key:
        raise Damaged(f"{key} is damaged: it is the record of another checkpoint")
    return record


def load_plain(store: Store, record: Record) -> Checkpoint:
    """Return a checkpoint of an earlier release. Nothing shows who wrote it, so it must not be restored."""
    key = record_key(record.image, record.id)
    return CHECKPOINT.decode(store.get(key), key)


def checkpoints_of(store: Store, image: Digest) -> list[Record]:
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
        return [record.files for record in decode_catalog(store.get(key), bytes.fromhex(key.split("/")[1]))]
    return [load_record(store, key).files] if _RECORD_KEY.fullmatch(key) else []


def write_record(store: Store, record: Record) -> None:
    store.put(record_key(record.image, record.id), RECORD.encode(record))
    _write_catalog(store, record.image)


def publish_checkpoint(store: Store, checkpoint: Record, profile: bytes) -> None:
    store.put(profile_key(checkpoint.image, checkpoint.id), profile)
    write_record(store, checkpoint)
    # It only explains a later boot, and a pod's image may have a name that casfs cannot spell.
    with contextlib.suppress(Error):
        key = _lineage_key(checkpoint.name, checkpoint.architecture)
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
    """This deletes the only copy of its files' key. The files stay until gc finds that nothing reaches them."""
    with contextlib.suppress(Error):
        saved = load_record(store, record_key(image, checkpoint_id))
        for volume in saved.volumes:
            store.delete(profile_key(volume, checkpoint_id))
        lineage = saved.name, saved.architecture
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


def _records(store: Store, image: Digest) -> list[Record]:
    records = []
    for info in store.list(f"{PREFIX}{image.hex()}/"):
        if _RECORD_KEY.fullmatch(info.key):
            with contextlib.suppress(NotFound, Damaged):
                records.append(load_record(store, info.key))
    return sorted(records, key=lambda record: (-record.created, record.id))
