"""Copies images to another store, with their profiles and checkpoints. The name comes last, as in indexing."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound, Unavailable, Unsupported
from cache_tiers.locations import Locations
from cache_tiers.packs import pack_key
from cache_tiers.stores.base import Store
from indexer.format import chains, checkpoints, names
from indexer.format.index import Index
from indexer.format.metadata import image_key, load_body, load_locations
from indexer.format.profiles import PROFILE, Profile
from indexer.format.signatures import begin_signing
from indexer.gc import marks
from indexer.ingest import publish
from indexer.ingest.transfer import ImageTransfer
from indexer.profiles.publish import copy_profile, inherit_profile, inherited_hot_chunks
from indexer.promote.tag import images_of
from indexer.repair.pack_check import PackChecker
from indexer.sources.base import Warn
from indexer.sources.reference import parse_repository

_THREADS = 24


class Copied(NamedTuple):
    platforms: dict[str, Digest]
    bytes_read: int
    """Of the source's packs."""
    bytes_added: int
    checkpoints: int


def copy_image(
    source: Store,
    ref: names.ImageRef,
    target: Store,
    new: names.ImageRef,
    warn: Warn,
    *,
    with_checkpoints: bool,
    repositories: Sequence[str] = (),
) -> Copied:
    names.check_nameable(new)
    allowed = list(map(parse_repository, repositories))
    images, sources = images_of(source, ref), names.sources_of(source, ref)
    begin_signing(target)
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(marks.writing(target, warn))
        pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="copy")
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        copy = _Copy(source, target, pool, writer, new.name, warn)
        previous = list(names.current_images(target, new).values())
        for digest in images.values():
            image = copy.image(digest, previous, new.name, allowed)
            copy.bytes_added += inherit_profile(target, new.name, image.tree, image.ours, warn)
            if with_checkpoints:
                copy.checkpoints_of(image)
        writer.confirm()
        names.publish_name(target, new, images, only=ref.digest is None, sources=sources)
    return Copied(images, copy.bytes_read, copy.bytes_added, copy.checkpoints)


class _Image(NamedTuple):
    tree: Index
    theirs: Locations
    ours: Locations


class _Copy:
    def __init__(
        self, source: Store, target: Store, pool: Executor, writer: marks.Writer, name: str, warn: Warn
    ) -> None:
        self._source = source
        self._target = target
        self._pool = pool
        self._writer = writer
        self._name = name
        self._warn = warn
        self.bytes_read = self.bytes_added = self.checkpoints = 0

    def image(
        self, digest: Digest, similar: list[Digest], name: str | None = None, allowed: Sequence[str] = ()
    ) -> _Image:
        """Copy an image and its profile. The target's `similar` images are searched for chunks."""
        body = load_body(self._source, digest, "index")
        index = Index.of_body(body, digest)
        checker = PackChecker(self._target, self._pool, self._writer.marked_packs)
        transfer = ImageTransfer(self._source, self._target, self._pool, checker)
        built = transfer.bring(index, body, [*similar, digest])
        self.bytes_read += built.summary.bytes_read
        self.bytes_added += built.summary.bytes_added
        diff_ids = index.tables.diff_ids
        origins = publish.allowed_origins(allowed, len(diff_ids))
        prefixes = (diff_ids[: place + 1] for place in range(len(diff_ids)))
        known = self._pool.map(lambda prefix: chains.origins_of(self._source, prefix), prefixes)
        for held_by, theirs in zip(origins, known, strict=True):
            held_by += theirs
        self.bytes_added += publish.publish_built(self._target, self._pool, self._writer, built, name, origins)
        image = _Image(index, load_locations(self._source, index), built.locations)
        self._profile(image, image_key(digest, "profile"))
        return image

    def checkpoints_of(self, image: _Image) -> None:
        digest = image.tree.digest
        present = checkpoints.checkpoints_of(self._target, digest)
        saved = checkpoints.checkpoints_of(self._source, digest)
        for checkpoint in saved:
            if any(each.id == checkpoint.id and each.created >= checkpoint.created for each in present):
                continue
            if not checkpoint.encrypted:
                self._warn(f"checkpoint {checkpoint.id} is not copied: run `casfs checkpoint encrypt` first")
                continue
            record = checkpoints.record_key(digest, checkpoint.id)
            for files in checkpoints.images_named_by(self._source, record):
                self.image(files, [digest, *checkpoint.volumes])
            key = checkpoints.profile_key(digest, checkpoint.id)
            self._writer.claim(digest, planned=[record, checkpoints.catalog_key(digest)])
            document = self._profile_document(image, key, PROFILE.decode(self._source.get(key), key), None)
            self._writer.confirm()
            checkpoints.publish_checkpoint(self._target, checkpoint, document)
            self.checkpoints += 1
        # What other images' checkpoints read from this one, as their volume. An HTTP store cannot list those.
        own = {checkpoints.profile_key(digest, checkpoint.id) for checkpoint in saved}
        with contextlib.suppress(Unsupported):
            for key, _, _ in self._source.list(f"{checkpoints.PREFIX}{digest.hex()}/"):
                if key.endswith(checkpoints.PROFILE_SUFFIX) and key not in own:
                    self._profile(image, key)

    def _profile(self, image: _Image, key: str) -> None:
        theirs, ours = self._load_profile(self._source, key), self._load_profile(self._target, key)
        if theirs and not (ours and set(theirs.reads) <= set(ours.reads)):
            self._target.put(key, self._profile_document(image, key, theirs, ours))

    def _load_profile(self, store: Store, key: str) -> Profile | None:
        try:
            return PROFILE.decode(store.get(key), store.describe(key))
        except Damaged as error:
            self._warn(f"passing over a profile: {error}")
        except NotFound:
            pass
        return None

    def _profile_document(self, image: _Image, key: str, theirs: Profile, ours: Profile | None) -> bytes:
        """Return the document for `key`, once gc can no longer take what it points to."""
        hot = inherited_hot_chunks(self._target, self._name, image.tree.tables.platform)
        profile, written = copy_profile(self._target, image.tree, image.ours, theirs, image.theirs, ours, hot)
        if lost := self._writer.claim(image.tree.digest, map(pack_key, profile.locations.packs), [key]):
            raise Unavailable(f"gc has just removed {self._target.describe(lost[0])}: run this again")
        document = PROFILE.encode(profile)
        self.bytes_added += written + len(document)
        return document
