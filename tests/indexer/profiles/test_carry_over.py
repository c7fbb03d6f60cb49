import struct

import msgspec
import pytest

from indexer.format.profile_reads import Read, compact
from indexer.profiles.carry_over import carry_over
from tests.support.trees import Built, entry

BYTECODE = b"/app/__pycache__/main.cpython-311.pyc"


def build(flags, compiled_at):
    source = entry("app/main.py", data=b"print()", mtime=100)
    compiled = entry(BYTECODE[1:], data=b"code")
    head = struct.pack("<4sIII", b"\xa7\r\r\n", flags, compiled_at, 7)
    compiled.content = msgspec.structs.replace(compiled.content, head=head, size=20)
    compiled.size = 20
    return Built([source, compiled]).index


@pytest.mark.parametrize(("flags", "compiled_at", "reads_source"), [(0, 100, 0), (0, 99, 1), (1, 99, 0), (3, 100, 1)])
def test_a_source_is_inherited_with_bytecode_that_python_will_not_trust(flags, compiled_at, reads_source):
    carried = carry_over(build(0, 100), [Read(BYTECODE, 0, 20)], build(flags, compiled_at))
    assert [read.path for read in carried] == [BYTECODE, b"/app/main.py"][: 1 + reads_source]


def test_paths_that_are_gone_are_dropped_and_renamed_versions_followed():
    old = Built([entry("lib/libx-0123abcd.so.1.2", data=b"1"), entry("gone", data=b"2")]).index
    new = Built([entry("lib/libx-fedc9876.so.1.3", data=b"33"), entry("gone/now-a-directory", data=b"2")]).index
    reads = [Read(b"/gone", 0, 1), Read(b"/lib/libx-0123abcd.so.1.2", 0, 1)]
    assert carry_over(old, reads, new) == [Read(b"/lib/libx-fedc9876.so.1.3", 0, 2)]


def test_only_the_first_use_of_a_chunk_is_kept():
    index = Built([entry("a", data=b"aaaa"), entry("b", data=b"bb")]).index
    reads = [Read(b"/b", 1, 1), Read(b"/a", 0, 4096), Read(b"/b", 0, 1), Read(b"/a", 9, 1), Read(b"/missing", 0, 1)]
    assert compact(index, reads) == [Read(b"/b", 0, 2), Read(b"/a", 0, 4)]
