"""From a name or a chain ID to an open image, in few round trips, and without the store when it is down."""

import contextlib
import functools
import os
import time
from collections.abc import MutableMapping
from dataclasses import dataclass, field

import cachetools
import structlog
import trio

from cache_tiers.digest import Digest
from cache_tiers.errors import Error, NotFound, Unavailable
from cache_tiers.stores.base import NoStore, Store
from cache_tiers.tasks import blocking, together
from casfs.node.aliases import Alias, Aliases
from casfs.node.image import OpenImage
from casfs.node.metadata import HASTY, PATIENT, Metadata, build_prefix, find_chain, persist
from casfs.node.open_images import ImageHandle, OpenImages
from casfs.node.outages import check_tag
from indexer.format import chains
from indexer.format.checkpoints import catalog_key, checkpointed_build, profile_key
from indexer.format.learned import fetch_records
from indexer.format.metadata import image_key
from indexer.format.names import ImageRef, Resolved, parse_image, resolve_tag
from indexer.format.profiles import Profile, decode_profile
from indexer.format.signatures import Untrusted, checked_signer

# Seconds to wait for an answer that cannot change a container's files, such as a profile, and for one that can.
_BRIEF = 2.5
_LONG = 30.0
_PULL_TO_MOUNT = 3.0
"""Seconds for which a chain is not read again, so that the mount after a pull costs no round trip."""

log = structlog.get_logger()


@dataclass
class Found:
    handle: ImageHandle
    checkpoints: bytes | None = None
    warnings: list[str] = field(default_factory=list)
    checkpointed: Digest | None = None
    """Another build of the same name that has a checkpoint."""


class Resolver:
    def __init__(self, open_images: OpenImages, aliases: Aliases) -> None:
        self._open_images = open_images
        self._aliases = aliases
        self._just_read: MutableMapping[tuple[str, str], chains.Chain] = cachetools.TTLCache(1024, _PULL_TO_MOUNT)

    async def by_name(self, store_url: str, text: str, *, erofs: bool = False, checkpoints: bool = False) -> Found:
        async def find() -> Found:
            found = await self._by_name(store_url, text, erofs, checkpoints)
            on_failure.enter_context(found.handle)
            return found

        if not checkpoints:
            return await self._by_name(store_url, text, erofs, checkpoints)
        with contextlib.ExitStack() as on_failure:
            results = await together(find, functools.partial(self.checkpointed_build, store_url, text))
            on_failure.pop_all()
        found: Found = results[0]
        found.checkpointed = results[1] if results[1] != found.handle.image.index.digest else None
        return found

    async def checkpointed_build(self, store_url: str, name: str) -> Digest | None:
        """The answer only explains why a container booted, so it is asked for once, and not waited for long."""
        with trio.move_on_after(_BRIEF), contextlib.suppress(Error):
            return await blocking(
                checkpointed_build, await self._open_images.store(store_url), name, os.uname().machine
            )
        return None

    async def _by_name(self, store_url: str, text: str, erofs: bool, checkpoints: bool) -> Found:
        began = time.monotonic()
        ref = parse_image(text)
        store = await self._open_images.store(store_url)
        warnings: list[str] = []
        digest, tag, changing = ref.digest, None, None
        if digest is None:
            known = self.known(store, str(ref))
            # The tag has most likely not moved, so ask for what follows from it at the same time.
            tag, changing = await together(
                functools.partial(self._resolve, store, ref, known, warnings),
                functools.partial(self._changing, store, known, checkpoints),
            )
            digest = tag.digest
            changing = changing if digest == known else None
        resolved = time.monotonic()
        found = await self._open(store, digest, str(ref), erofs, checkpoints, changing)
        image = found.handle.image
        if not image.timeline.moments:
            image.timeline.backdate(began)
            image.timeline.mark("name resolved", resolved)
            image.timeline.mark("index loaded")
        found.warnings[:0] = warnings
        if tag:
            image.metadata.documents.add(await self._aliases.remember(store.url, str(ref), *tag))
        return found

    async def checkpoint_profile(self, image: OpenImage, checkpoint_id: str) -> Profile | None:
        """Return what a restore of the checkpoint reads from the image."""
        digest = image.index.digest
        if data := await _latest(image.metadata, f"{checkpoint_id}.profile", profile_key(digest, checkpoint_id)):
            with contextlib.suppress(Error):
                return decode_profile(data, digest)
        return None

    def known(self, store: Store, name: str) -> Digest | None:
        """Return what a name or chain ID last meant, if that is trusted and can be opened without the store."""
        alias = self._openable(store, name)
        return alias.digest if alias and alias.is_trusted() else None

    def _openable(self, store: Store, name: str) -> Alias | None:
        alias = self._aliases.last_seen(store.url, name)
        if not alias or alias.removed:
            return None
        is_open = (store.url, alias.digest) in self._open_images.images
        return alias if is_open or self._open_images.metadata(store, alias.digest).is_here() else None

    async def find_chain(self, store: Store, chain_id: str) -> chains.Chain | None:
        with trio.move_on_after(_BRIEF):
            chain = await blocking(persist, HASTY, lambda: chains.lookup(store, chain_id))
            if chain:
                self._just_read[store.url, chain_id] = chain
            return chain
        raise Unavailable(f"the store {store.url} did not answer within {_BRIEF} s")

    async def by_chain(self, store: Store, chain_id: str, chain: chains.Chain | None = None) -> ImageHandle:
        """A chain ID fixes the files, so its cached image is used until a repair, or until its signer is untrusted."""
        alias, changing = self._openable(store, chain_id), None
        digest = chain.image if chain else None
        chain = chain or self._just_read.get((store.url, chain_id))
        if alias and not chain:
            chain, changing = await together(
                functools.partial(self._recheck, store, alias),
                functools.partial(self._changing, store, alias.digest, False),
            )
        elif not chain:
            chain = await blocking(persist, PATIENT, lambda: find_chain(store, chain_id))
        if alias and (not chain or (alias.is_trusted() and alias.serial == chain.repaired)):
            digest = digest or alias.digest
        elif chain:
            digest = chain.image
        handle = await self._open_chain(store, chain_id, digest, changing if alias and alias.digest == digest else None)
        index, metadata = handle.image.index, handle.image.metadata
        if chains.chain_ids(index.tables.diff_ids)[-1:] != [chain_id]:
            handle.release()
            raise NotFound(f"the store's entry for {chain_id} names other layers: run `casfs index --repair`")
        metadata.chain = chain_id
        if chain:
            remembered = index.digest, checked_signer(chain), chain.repaired
            metadata.documents.add(await self._aliases.remember(store.url, chain_id, *remembered))
        elif alias:
            metadata.documents.add(alias.document)
        return handle

    async def _recheck(self, store: Store, alias: Alias) -> chains.Chain | None:
        """Return the store's chain, or None if the node is to go on with the image that it has."""
        try:
            if chain := await self.find_chain(store, alias.name):
                return chain
            reason = "the store no longer has its record"
        except Error as error:
            reason = str(error)
        if not alias.is_trusted():
            # containerd never pulls again what it has, so refusing would stop every pod when trust is first set.
            if alias.signer:
                raise Untrusted(f"the layers {alias.name} were signed by a key that is no longer trusted, and {reason}")
            log.warning("using layers pulled before signatures were checked", chain=alias.name, reason=reason)
        return None

    async def _open_chain(
        self, store: Store, chain_id: str, digest: Digest | None, changing: list[bytes | None] | None
    ) -> ImageHandle:
        if digest:
            if (image := self._open_images.images.get((store.url, digest))) and image.metadata.chain == chain_id:
                return self._open_images.acquire(image)
            with contextlib.suppress(NotFound):
                return (await self._open(store, digest, chain_id, True, False, changing)).handle
        built = await blocking(build_prefix, store, chain_id)
        await blocking(self._open_images.metadata(store, built.digest).adopt, built)
        return await self._open_images.open(store, built.digest, chain_id)

    async def _open(
        self,
        store: Store,
        digest: Digest,
        name: str,
        erofs: bool,
        checkpoints: bool,
        changing: list[bytes | None] | None,
    ) -> Found:
        async def open_image() -> ImageHandle:
            handle = await self._open_images.open(store, digest, name, erofs)
            on_failure.enter_context(handle)
            return handle

        async def refresh() -> list[bytes | None]:
            return changing or await self._changing(store, digest, checkpoints)

        with contextlib.ExitStack() as on_failure:
            handle, (learned, profile, catalog) = await together(open_image, refresh)
            on_failure.pop_all()
        if not name.startswith("sha256:") and "@" not in name:
            handle.image.metadata.name = name
        handle.image.metadata.learned = learned
        return Found(handle, catalog, handle.image.metadata.set_profile(profile, handle.image.index))

    async def _resolve(self, store: Store, ref: ImageRef, known: Digest | None, warnings: list[str]) -> Resolved:
        """Only in an outage does a tag mean what it last meant. A slow answer is waited for, and a denial fails."""
        try:
            with trio.move_on_after(_LONG):
                if known:
                    return self._not_older(store, ref, await blocking(check_tag, store, ref, known))
                return self._not_older(store, ref, await blocking(persist, PATIENT, lambda: resolve_tag(store, ref)))
            raise Unavailable(f"the store {store.url} did not answer within {_LONG:g} s")
        except (Unavailable, NoStore) as error:
            if not known or not (alias := self._aliases.last_seen(store.url, str(ref))):
                raise
            log.warning("could not check a tag", image=str(ref), error=str(error))
            warnings.append(f"the tag of {ref} could not be checked, so this is the image that it last meant: {error}")
            return Resolved(alias.digest, alias.signer, alias.serial)
        except NotFound:
            if known:
                await self._aliases.forget(store.url, str(ref))
            raise

    def _not_older(self, store: Store, ref: ImageRef, tag: Resolved) -> Resolved:
        """A head that was signed stays valid for ever, so a writer of the store could put an earlier one back."""
        seen = self._aliases.last_seen(store.url, str(ref))
        if not seen or not seen.signer or not seen.is_trusted():
            return tag
        if seen.digest == tag.digest:
            return Resolved(tag.digest, tag.signer or seen.signer, max(tag.serial, seen.serial))
        if tag.signer and tag.serial < seen.serial:
            raise Untrusted(
                f"the name {ref} in the store {store.url} is older than one that this node has seen: "
                f"index it again, or if it was put back on purpose, run `casfs tag {ref} {ref}`"
            )
        return tag

    async def _changing(self, store: Store, digest: Digest | None, checkpoints: bool) -> list[bytes | None]:
        """Return the image's learned records, profile and catalog of checkpoints, which change under one digest."""
        if digest is None:
            return [None, None, None]
        metadata = self._open_images.metadata(store, digest)
        wanted = [("profile", image_key(digest, "profile")), *([("checkpoints", catalog_key(digest))] * checkpoints)]
        latest = (functools.partial(_latest, metadata, *each) for each in wanted)
        return [*await together(functools.partial(_learned, store, digest), *latest), None][:3]


async def _learned(store: Store, digest: Digest) -> bytes | None:
    with trio.move_on_after(_BRIEF), contextlib.suppress(Error):
        return await blocking(fetch_records, store, digest)
    return None


async def _latest(metadata: Metadata, part: str, key: str) -> bytes | None:
    with trio.move_on_after(_BRIEF if metadata.is_here() else _LONG), contextlib.suppress(Error):
        return await blocking(metadata.refresh, part, key, HASTY)
    return await blocking(metadata.copy_of, part)
