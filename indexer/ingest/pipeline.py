"""From a source to a published image. The order is packs, index, name, so a run that stops early changes no name."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.locations import Locations
from cache_tiers.stores.base import Store
from indexer.format import names
from indexer.format.index import Index
from indexer.format.layers import LayerRecord
from indexer.format.origins import Origin
from indexer.format.platforms import normalise
from indexer.format.signatures import begin_signing
from indexer.gc import marks
from indexer.ingest import publish, reuse
from indexer.ingest.layers import ImageIngest
from indexer.ingest.summary import Progress, Summary
from indexer.profiles.learned import merge_last_build, merge_named
from indexer.profiles.publish import inherit_profile, repair_profile
from indexer.repair.pack_check import PackChecker
from indexer.repair.relocate import relocate_chunks
from indexer.sources.base import Source, SourceImage, Warn
from indexer.sources.reference import parse_repository

_THREADS = 24


class Stored(NamedTuple):
    digest: Digest
    index: Index  # type: ignore[assignment]  # The field hides tuple.index, which is not used.
    locations: Locations
    summary: Summary


def index_source(
    store: Store,
    source: Source,
    ref: names.ImageRef,
    *,
    warn: Warn,
    progress: Progress | None = None,
    repair: bool = False,
    repositories: Sequence[str] = (),
) -> tuple[dict[str, Digest], Summary]:
    """Store every image of the source, and only then name them. Return each platform's index digest.

    Pods that pull from one of the `repositories` may use the images, like those that pull from the source's own.
    """
    allowed = list(map(parse_repository, repositories))
    origins = [_origins(image, allowed, warn) for image in source.images]
    digests: dict[str, Digest] = {}
    summary = Summary()
    begin_signing(store)
    with marks.writing(store, warn) as writer:
        for image, held_by in zip(source.images, origins, strict=True):
            similar = _previous(store, ref, image.platform)
            stored = store_image(
                store,
                image,
                warn=warn,
                progress=progress,
                repair=repair,
                similar=similar,
                name=ref.name,
                writer=writer,
                origins=held_by,
            )
            summary += stored.summary
            if repair:
                summary.bytes_added += repair_profile(store, stored.index, stored.locations)
            summary.bytes_added += merge_last_build(store, ref.name, image.platform, warn)
            summary.bytes_added += inherit_profile(store, ref.name, stored.index, stored.locations, warn)
            summary.bytes_added += merge_named(store, ref.name, stored.index, stored.locations, warn)
            digests[image.platform] = stored.digest
        writer.confirm()
        names.publish_name(store, ref, digests, sources={image.platform: image.source for image in source.images})
        if repair and (others := names.current_images(store, ref).keys() - set(map(normalise, digests))):
            warn(f"{ref} also has images for {', '.join(sorted(others))}, which were not repaired: add --all-platforms")
        # Another indexer may have written a base's chain at the same time, without these origins.
        with ThreadPoolExecutor(_THREADS) as pool:
            for image, held_by in zip(source.images, origins, strict=True):
                publish.add_origins(store, pool, reuse.image_diff_ids(image), image.platform, held_by)
    return digests, summary


def store_image(
    store: Store,
    image: SourceImage,
    *,
    warn: Warn,
    progress: Progress | None = None,
    repair: bool = False,
    similar: Iterable[Digest] = (),
    name: str | None = None,
    writer: marks.Writer | None = None,
    origins: publish.Origins = (),
) -> Stored:
    """Store an image without naming it. The `similar` images are searched for chunks, besides those that hooks name.

    If it is a build of `name`, its documents may be stored as deltas against an earlier one's.
    A caller that goes on to publish something that points to the image passes its `writer`, to keep gc away until then.
    """
    progress = progress or Progress()
    with contextlib.ExitStack() as stack:
        writer = writer or stack.enter_context(marks.writing(store, warn))
        pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="index")
        # After a failure, requests still under way are of no use to anyone, and must not delay the error.
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        checker = PackChecker(store, pool, writer.marked_packs, thorough=repair)
        same = pool.submit(lambda: None if repair else reuse.reusable_image(store, pool, image))
        records: list[LayerRecord | None] = (
            [None for _ in image.layers] if repair else reuse.reusable_layers(store, pool, checker, image)
        )
        if None not in records and (found := same.result()):
            index, locations = found
            kept = list(filter(None, records))
            if checker.holds_all(locations) and publish.claim_reused(store, writer, index, locations.tables, kept):
                for layer in image.layers:
                    progress.skipped(layer)
                added = publish.publish_chains(store, pool, index, origins)
                summary = Summary(bytes_shared=index.tables.size, bytes_added=added, layers_skipped=len(records))
                return Stored(index.digest, index, locations, summary)

        ingest = ImageIngest(store, pool, checker, progress)
        built = ingest.build(image, records, similar, warn)
        built.summary.bytes_shared = max(0, built.index.tables.size - built.summary.bytes_new)
        built.summary.bytes_added += publish.publish_built(
            store, pool, writer, built, None if repair else name, origins
        )
        if repair:
            built.summary.images_mended = relocate_chunks(store, checker, ingest.places, warn)
        return Stored(built.index.digest, built.index, built.locations, built.summary)


def _origins(image: SourceImage, allowed: list[str], warn: Warn) -> publish.Origins:
    if allowed and not reuse.image_diff_ids(image):
        warn("--repository has no effect, as this source is not a container image that a pod could pull")
    origins = publish.allowed_origins(allowed, len(image.layers))
    if image.repository and image.manifest:
        for layer, held_by in zip(image.layers, origins, strict=True):
            manifests = (image.manifest,) if held_by is origins[-1] else ()
            held_by.append(Origin(image.repository, (layer.blob_digest,) if layer.blob_digest else (), manifests))
    return origins


def _previous(store: Store, ref: names.ImageRef, platform: str) -> Iterator[Digest]:
    """Asks the store only when iterated, which an image whose layers are all stored never needs."""
    with contextlib.suppress(NotFound, Damaged):
        yield names.resolve(store, ref, platform)
