"""Learned records: what real starts of an image read, as nodes wrote it down.

An image's records are one object, so a node gets them all in one round trip. Writers replace it whole, and the last one
wins: a start whose record was lost is learned again. Any node may have written it, so every reader bounds it, and takes
from it only paths and ranges to look up in the index.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from cache_tiers.digest import Digest, format_digest
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.formats import Format
from cache_tiers.stores.base import Store
from indexer.format.index import Index
from indexer.format.large_files import data_files
from indexer.format.profile_reads import Read, file_ids_by_path

PREFIX = "learned/"
MAX_AGE = 30 * 24 * 3600
MAX_READS = 20_000
MAX_BYTES = 2 << 30
"""The limit for programs and small files. A record may also name any of the image's large data files."""
MAX_SIZE = 8 << 20
_MAX_JOBS = 6
_STARTS_OF_A_JOB = 3
_CLOCK_SKEW = 24 * 3600
# Two starts are of one job if they have this share of their bytes in common, or the lesser share and one command.
_ALIKE, _ALIKE_WITH_COMMAND = 0.8, 0.5
# Any start may read all of an image that has so few files, like one program or a model.
_FEW_FILES = 32


class Record(msgspec.Struct, frozen=True):
    time: float
    command: int | None
    """A 16-bit hash of the command, or None where the node was not told it."""
    reads: list[Read]
    """One for each chunk, or for a whole large data file, in first-use order."""
    job: int = 0
    """Shared by the records of starts that read much the same."""


class _Records(msgspec.Struct):
    records: list[Record]
    """Newest first."""


class Job(NamedTuple):
    """The records of like starts, newest first."""

    records: list[Record]

    def reads(self, command: int | None = None) -> list[Read]:
        """Return what at least half of the starts read. With a command, only its starts count, if it has any."""
        records = [each for each in self.records if command is not None and each.command == command] or self.records
        votes = Counter(read for each in records for read in dict.fromkeys(each.reads))
        return [read for read, count in votes.items() if 2 * count >= len(records)]

    def is_scan(self, file_count: int) -> bool:
        """Whether the job ran once and read most of an image's files, as a `tar` of the root does."""
        if len(self.records) > 1 or file_count <= _FEW_FILES:
            return False
        return 4 * len({read.path for read in self.records[0].reads}) > 3 * file_count


LEARNED = Format("learned", 1, _Records, MAX_SIZE)


def learned_key(image: Digest) -> str:
    return PREFIX + image.hex()


def fetch_records(store: Store, image: Digest) -> bytes | None:
    data = bytearray()
    with contextlib.suppress(NotFound), contextlib.closing(store.stream(learned_key(image))) as pieces:
        for piece in pieces:
            data += piece
            if len(data) > MAX_SIZE:
                raise Damaged(f"{store.describe(learned_key(image))} is over {MAX_SIZE >> 20} MiB")
    return bytes(data) or None


def decode_records(data: bytes | None, image: Digest) -> list[Record]:
    """Leave out those that are too old, too long or too many."""
    records = LEARNED.decode(data, f"what was learned of {format_digest(image)}").records if data else []
    now = time.time()
    live = (each for each in records if -_CLOCK_SKEW < now - each.time < MAX_AGE and len(each.reads) <= MAX_READS)
    return _newest(live)


def load_records(store: Store, image: Digest) -> list[Record]:
    """Damaged records count as none, so the next start replaces them."""
    try:
        return decode_records(fetch_records(store, image), image)
    except Damaged:
        return []


def save_records(store: Store, image: Digest, records: Sequence[Record]) -> None:
    while len(body := msgspec.msgpack.encode(_Records(list(records)))) > MAX_SIZE:
        records = records[:-1]
    store.put(learned_key(image), LEARNED.seal(body))


def jobs_of(records: Iterable[Record]) -> list[Job]:
    """The job with the most starts comes first, and among equals the one that started last."""
    jobs: dict[int, Job] = {}
    for record in records:
        jobs.setdefault(record.job, Job([])).records.append(record)
    return sorted(jobs.values(), key=lambda job: -len(job.records))


def with_record(records: Sequence[Record], new: Record) -> list[Record]:
    """Add a start to the job that it resembles, or as a new one. It replaces an earlier record of the same start."""
    others = [each for each in records if each.time != new.time]
    reads = set(new.reads)

    def margin(other: Record) -> float:
        same = new.command is not None and other.command == new.command
        theirs = set(other.reads)
        return _size(reads & theirs) / max(_size(reads | theirs), 1) - (_ALIKE_WITH_COMMAND if same else _ALIKE)

    best, job = max(((margin(each), each.job) for each in others), default=(-1, 0))
    if best < 0:
        job = min(set(range(len(others) + 1)) - {each.job for each in others})
    kept = {each.records[0].job for each in jobs_of(each for each in others if each.job != job)[: _MAX_JOBS - 1]}
    return _newest([msgspec.structs.replace(new, job=job), *(each for each in others if each.job in kept | {job})])


def checked(index: Index, reads: Sequence[Read], file_ids: Mapping[bytes, int] | None = None) -> list[Read]:
    """Return the reads that lie in the image's files, up to the limit on bytes."""
    file_ids, data = file_ids or file_ids_by_path(index, (read.path for read in reads)), data_files(index)
    sizes = {path: index.content(file_id).size for path, file_id in file_ids.items()}
    room, data_room = MAX_BYTES, index.tables.size
    kept = []
    for read in reads:
        if read.offset >= 0 and read.length > 0 and read.offset + read.length <= sizes.get(read.path, 0):
            if file_ids[read.path] in data:
                data_room -= read.length
            else:
                room -= read.length
            if min(room, data_room) < 0:
                break
            kept.append(read)
    return kept


def _size(reads: Iterable[Read]) -> int:
    return sum(read.length for read in reads)


def _newest(records: Iterable[Record]) -> list[Record]:
    starts: Counter[int] = Counter()
    kept = []
    for record in records:
        if starts[record.job] < _STARTS_OF_A_JOB and (record.job in starts or len(starts) < _MAX_JOBS):
            starts[record.job] += 1
            kept.append(record)
    return kept
