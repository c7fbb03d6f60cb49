"""Runs `casfs index` from its arguments, and returns the record that --json prints."""

import dataclasses
import time
from collections.abc import Sequence
from typing import TypedDict, cast

from cache_tiers.digest import format_digest
from cache_tiers.errors import Error
from cache_tiers.stores.base import Store
from indexer.format.names import check_nameable, parse_image
from indexer.format.platforms import choose, this_platform
from indexer.ingest.pipeline import index_source
from indexer.ingest.summary import Progress
from indexer.sources.opener import SourceOptions, open_source


class Indexed(TypedDict):
    image: str
    digest: str
    """The digest for this machine's platform if there is one, or else for the first platform."""
    platforms: dict[str, str]
    bytes_read: int
    bytes_new: int
    bytes_shared: int
    bytes_added: int
    layers_read: int
    layers_skipped: int
    images_mended: int
    seconds: float


def index(
    store: Store,
    source: str,
    image: str | None,
    options: SourceOptions,
    repair: bool,
    progress: Progress | None = None,
    repositories: Sequence[str] = (),
) -> Indexed:
    started = time.monotonic()
    ref = None if image is None else parse_image(image)
    if ref:
        check_nameable(ref)
    with open_source(source, options) as opened:
        try:
            ref = ref or parse_image(opened.default_name or "")
        except Error:
            raise Error("this source suggests no usable name: give one, as in `casfs index SOURCE NAME`") from None
        digests, summary = index_source(
            store, opened, ref, warn=options.warn, progress=progress, repair=repair, repositories=repositories
        )
    platforms = {name: format_digest(digest) for name, digest in digests.items()}
    main = platforms[choose(this_platform(), platforms) or next(iter(platforms))]
    head = {"image": str(ref), "digest": main, "platforms": platforms}
    return cast(Indexed, head | dataclasses.asdict(summary) | {"seconds": round(time.monotonic() - started, 2)})
