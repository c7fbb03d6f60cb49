"""The rules for learned records: their bounds, their jobs, and what is merged."""

import os
import time

import pytest

from cache_tiers.errors import Damaged
from cache_tiers.stores.opener import open_store
from indexer.format import learned
from indexer.format.learned import Record, jobs_of, load_records, save_records, with_record
from indexer.format.profile_reads import Read
from indexer.gc.collect import collect
from indexer.profiles.learned import usual_jobs

IMAGE = bytes(32)


def start(names, command=None, age=0):
    return Record(time.time() - age, command, [Read(name.encode(), 0, 10) for name in names])


def learn(*starts):
    records = []
    for each in starts:
        records = with_record(records, each)
    return records


def letters(job, command=None):
    return "".join(read.path.decode() for read in job.reads(command))


def test_like_starts_are_one_job_which_reads_what_most_of_them_did():
    usual, other = jobs_of(learn(start("abcdefghijX"), start("pq"), start("abcdefghij"), start("abcdefghijk", 7)))
    assert (letters(usual), letters(usual, 7), letters(other)) == ("abcdefghij", "abcdefghijk", "pq")


def test_a_run_of_odd_jobs_neither_grows_the_records_nor_pushes_out_the_usual_one():
    records = learn(*(start("abc") for _ in range(9)), *(start([f"odd{number}"]) for number in range(50)))
    assert len(records) == 3 + 5 and letters(jobs_of(records)[0]) == "abc"


@pytest.mark.parametrize(
    ("starts", "profiled", "merged"),
    [
        (["ab", "cd", "abcdefgh"], "", ["cd", "ab"]),
        (["abcdefgh"], "", ["abcdefgh"]),
        (["ab", "ab", "cd"], "", ["ab"]),
        (["abc", "efgh"], "ab", ["abc"]),
        (["efgh", "efgh"], "ab", ["efgh"]),
    ],
)
def test_a_job_that_ran_once_is_merged_only_if_it_is_not_odd(starts, profiled, merged):
    jobs = usual_jobs(jobs_of(learn(*map(start, starts))), {name.encode() for name in profiled}, file_count=8)
    assert list(map(letters, jobs)) == merged


def test_records_age_out_and_gc_deletes_only_old_ones(tmp_path):
    store, other = open_store(str(tmp_path)), b"\1" * 32
    for image in (IMAGE, other):
        save_records(store, image, [start("a", age=-(10**6)), start("b"), start("c", age=learned.MAX_AGE + 1)])
    assert [letters(job) for job in jobs_of(load_records(store, IMAGE))] == ["b"]
    os.utime(tmp_path / learned.learned_key(other), (1, 1))
    collect(store, grace=0)
    assert [info.key for info in store.list("learned/")] == [learned.learned_key(IMAGE)]


def test_an_object_past_the_limit_is_refused_whether_stored_or_unpacked(tmp_path):
    store = open_store(str(tmp_path))
    with pytest.raises(Damaged, match="over 8 MiB"):
        learned.decode_records(learned.LEARNED.seal(bytes(learned.MAX_SIZE + 1)), IMAGE)
    store.put(learned.learned_key(IMAGE), bytes(learned.MAX_SIZE + 1))
    with pytest.raises(Damaged, match="over 8 MiB"):
        learned.fetch_records(store, IMAGE)
