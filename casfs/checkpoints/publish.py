"""Puts a checkpoint in the store: first its encrypted files, and at last its profiles and its record."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from cache_tiers.digest import Digest
from cache_tiers.errors import Unavailable
from cache_tiers.packs import pack_key
from cache_tiers.stores.base import Store
from indexer.format import checkpoints
from indexer.format.checkpoint_keys import CheckpointKeys
from indexer.format.checkpoints import Checkpoint, Record, volume_images
from indexer.format.metadata import image_key, load_index, load_locations
from indexer.format.profile_reads import Read, compact
from indexer.format.profiles import PROFILE
from indexer.gc import marks
from indexer.ingest.encrypt import PlainFiles, files_in_folder, files_in_store, store_encrypted
from indexer.profiles.publish import build_profile


class Publisher:
    """For one checkpoint. `writer` keeps gc away until its record is written."""

    def __init__(self, store: Store, writer: marks.Writer, keys: CheckpointKeys) -> None:
        self._store = store
        self._writer = writer
        self._keys = keys
        self.bytes_added = 0
        self.chunks: set[Digest] = set()
        """Those of the checkpoint's files."""

    def store_folder(self, draft: Checkpoint, folder: Path, warn: Callable[[str], None]) -> Checkpoint:
        return self.store_files(draft, files_in_folder(folder, warn))

    def store_files(self, draft: Checkpoint, files: PlainFiles) -> Checkpoint:
        """Return the checkpoint with its ID, its files and their key."""
        # Memory often holds copies of the files of the image and its volumes, such as weights.
        images = [draft.image, *volume_images(draft.launch).values()]
        stored = store_encrypted(self._store, self._writer, files, images)
        self.bytes_added += stored.bytes_added
        self.chunks = set(map(files.tree.chunks.digest, range(len(files.tree.chunks))))
        size = files.tree.tables.size
        return replace(draft, id=self._keys.id_of(draft), files=stored.digest, key=stored.key, size=size)

    def publish(self, checkpoint: Checkpoint, reads: dict[Digest, list[Read]]) -> None:
        """Each image's profile lies under that image, so gc keeps its packs for as long as they can be of use."""
        documents = {image: self._claim_profile(checkpoint, image, reads[image]) for image in reads}
        self._writer.confirm()
        own = documents.pop(checkpoint.image)
        for image, document in documents.items():
            self._store.put(checkpoints.profile_key(image, checkpoint.id), document)
        checkpoints.publish_checkpoint(self._store, self._keys.encrypt(checkpoint), own)

    def _claim_profile(self, checkpoint: Checkpoint, image: Digest, reads: list[Read]) -> bytes:
        """Return the profile's document, once gc can no longer take what it points to."""
        index = load_index(self._store, image)
        profile, _ = build_profile(self._store, index, load_locations(self._store, index), [], compact(index, reads))
        needed = [image_key(image, "index"), *map(pack_key, profile.locations.packs)]
        planned = [checkpoints.profile_key(image, checkpoint.id)]
        if image == checkpoint.image:
            planned += [checkpoints.record_key(image, checkpoint.id), checkpoints.catalog_key(image)]
        if self._writer.claim(image, needed, planned):
            raise Unavailable(
                f"gc removed part of {checkpoint.name} while its checkpoint was being made: run this again"
            )
        return PROFILE.encode(profile)


def encrypt_plain(store: Store, record: Record, keys: CheckpointKeys) -> str:
    """Replace a checkpoint of an earlier release with an encrypted one, and return the ID of the latter."""
    plain = checkpoints.load_plain(store, record)
    new_id = keys.id_of(plain)
    # An earlier run may have been cut short, or the user may have made the checkpoint again since.
    if not any(
        each.id == new_id and each.created >= plain.created for each in checkpoints.checkpoints_of(store, plain.image)
    ):
        reads: dict[Digest, list[Read]] = {plain.image: []}
        for image in [plain.image, *record.volumes]:
            if store.exists(key := checkpoints.profile_key(image, record.id)):
                reads[image] = PROFILE.decode(store.get(key), key).reads
        with marks.writing(store) as writer:
            publisher = Publisher(store, writer, keys)
            publisher.publish(publisher.store_files(plain, files_in_store(store, plain.files)), reads)
    checkpoints.remove_checkpoint(store, record.image, record.id)
    return new_id


def accept_shared_random_state(store: Store, record: Record, keys: CheckpointKeys) -> bool:
    """Let an encrypted checkpoint of an earlier release be restored. Return False if it needed no such consent."""
    if (saved := keys.decrypt(record)).random_state != "unchecked":
        return False
    checkpoints.write_record(store, keys.encrypt(replace(saved, random_state="shared")))
    return True
