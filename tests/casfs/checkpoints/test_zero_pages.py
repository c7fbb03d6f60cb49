"""A process's saved memory means the same after its zeros are taken out."""

import mmap
import struct

from hypothesis import example, given
from hypothesis import strategies as st

from casfs.checkpoints.criu_images import PageMap, Pages
from casfs.checkpoints.zero_pages import drop_zero_pages

OF_A_FILE, ANONYMOUS = 4, 6
STRETCHES = st.lists(st.tuples(st.sampled_from([0, 0, 1, 2]), st.integers(1, 150)), min_size=1, max_size=4)


def pages_by_address(path):
    page_map = PageMap(path)
    with page_map.pages_file.open("rb") as file:
        starts = (start for run in page_map.runs for start in range(run.address, run.address + run.size, mmap.PAGESIZE))
        pages = {start: file.read(mmap.PAGESIZE) for start in starts}
        assert not file.read()
    return pages


@given(st.lists(st.tuples(st.sampled_from([OF_A_FILE, ANONYMOUS]), STRETCHES), max_size=4))
@example([(ANONYMOUS, [(0, 128)])])
def test_only_zeros_of_anonymous_memory_go(tmp_path_factory, areas):
    folder = tmp_path_factory.mktemp("images")
    (path := folder / "pagemap-1.img").write_bytes(bytes(8) + struct.pack("=IBB", 2, 1 << 3, 7))
    contents = [b"".join(bytes([byte]) * count * mmap.PAGESIZE for byte, count in area) for _, area in areas]
    (folder / "pages-7.img").write_bytes(b"".join(contents))
    PageMap(path).write(Pages(number << 32, len(contents[number]), flags) for number, (flags, _) in enumerate(areas))
    before = pages_by_address(path)
    drop_zero_pages(folder)
    after = pages_by_address(path)
    assert after.items() <= before.items()
    for address in before.keys() - after.keys():
        assert (areas[address >> 32][0], before[address]) == (ANONYMOUS, bytes(mmap.PAGESIZE))
    if any(flags == ANONYMOUS and byte == 0 and count >= 128 for flags, area in areas for byte, count in area):
        assert len(after) < len(before)
    (folder / "pages-7.img").unlink()
