"""Publishes what a start has read, for the next empty node to prefetch."""

from collections import Counter
from collections.abc import Sequence

from cache_tiers.digest import Digest
from cache_tiers.locations import FileContent, view_u32
from cache_tiers.stores.base import Store
from casfs.node.image import OpenImage
from casfs.node.start import Start
from casfs.prefetch.predictor import WHOLE_PROGRAM, stored_size
from indexer.format.large_files import LARGE
from indexer.format.learned import MAX_READS, Record, load_records, save_records, with_record
from indexer.format.profile_reads import Read, contents_by_path, paths_of

# A job that reads over half of an image's files, and over this many, is copying or searching it.
_SCAN = 1000


def has_news(image: OpenImage, start: Start) -> bool:
    """Whether the start needed chunks that the profile does not have, or is the first that anything is known of."""
    if profile := image.metadata.profile:
        return not start.fetched_chunks <= set(view_u32(profile.chunk_ids))
    return bool(start.fetched_chunks or not image.metadata.learned)


def publish(image: OpenImage, start: Start, when: float, command: int | None) -> bool:
    """Return False if the start is none to learn from. Blocks."""
    uses = list(start.uses)
    files = len({file_id for file_id, _ in uses})
    store, digest = image.origin.store, image.index.digest
    if files > max(_SCAN, image.index.content_count // 2):
        _withdraw(store, digest, when)
        return False
    if not (reads := _reads(image, start, uses)):
        return False
    save_records(store, digest, with_record(load_records(store, digest), Record(when, command, reads[:MAX_READS])))
    for path, content in contents_by_path(image.index, (read.path for read in reads)).items():
        if content.size > WHOLE_PROGRAM and _is_large_program(image, content):
            _publish_file(
                store, content, Record(when, None, [read._replace(path=b"") for read in reads if read.path == path])
            )
    return True


def _withdraw(store: Store, image: Digest, when: float) -> None:
    """A scan that paused was published before it could be told from a start."""
    records = load_records(store, image)
    if any(each.time == when for each in records):
        save_records(store, image, [each for each in records if each.time != when])


def _is_large_program(image: OpenImage, content: FileContent) -> bool:
    is_data = image.index.find_content(content.digest) in image.prefetch.data_files
    return not is_data and stored_size(image, content) > WHOLE_PROGRAM


def _publish_file(store: Store, content: FileContent, record: Record) -> None:
    """What was read of a large program holds for the same file in any image, so it goes under the file's digest too."""
    if 2 * len(record.reads) < len(content.chunk_ids):
        save_records(store, content.digest, with_record(load_records(store, content.digest), record))


def _reads(image: OpenImage, start: Start, uses: Sequence[tuple[int, int]]) -> list[Read]:
    counts = Counter(file_id for file_id, _ in uses)
    paths = paths_of(image.index, counts.keys())
    reads = []
    for file_id, position in uses:
        content = image.index.content(file_id)
        if file_id in image.prefetch.data_files and 2 * counts[file_id] >= len(content.chunk_ids):
            reads.append(Read(paths[file_id], 0, content.size))
        # A start uses a small part of a large library, and which part was not seen.
        elif (
            content.size <= LARGE
            or file_id not in start.opened_whole
            or content.chunk_ids[position] in start.fetched_chunks
        ):
            offset = content.start(position)
            reads.append(Read(paths[file_id], offset, content.ends[position] - offset))
    return list(dict.fromkeys(reads))
