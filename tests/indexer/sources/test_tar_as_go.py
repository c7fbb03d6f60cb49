"""Odd tar headers mean what they mean to Go's archive/tar, with which umoci unpacks the same inputs."""

import os
import subprocess

import pytest

from cache_tiers.errors import Damaged
from indexer.format.entries import Kind
from tests.indexer.sources.reading import read_tar
from tests.indexer.sources.test_tar import header, patched
from tests.support.layers import oci_image

MODE, UID, MTIME, TYPE, MAGIC, MAJOR, PREFIX, TRAILER = 100, 108, 136, 156, 257, 329, 345, 508


def member(name="f", data=b"", fields=None, **attributes):
    """A header in GNU's format, with `fields` written over it by their offsets, and its data."""
    block = header(name, size=len(data), **attributes)
    for offset, value in (fields or {}).items():
        block = patched(block, offset, value)
    return block + data + bytes(-len(data) % 512)


def records(*lines, type=b"x"):
    """Each length has three digits."""
    return member("pax", b"".join(b"%03d %s\n" % (len(line) + 5, line) for line in lines), type=type)


def sparse(*lines):
    return records(*(b"GNU.sparse." + line for line in lines))


USTAR = {MAGIC: b"ustar\x0000"}
ACCEPTED = {
    "a prefix under GNU's magic": (member(fields={PREFIX: b"srv/app"}), "srv/app/f", b""),
    "a prefix that begins like a time": (member(fields={PREFIX: b"000000000001/a"}), "000000000001/a/f", b""),
    "a prefix that parses as a time": (member(fields={PREFIX: b"2017"}), "f", b""),
    "GNU's two times": (member(fields={PREFIX: b"14000000000\x0014000000001\0"}), "f", b""),
    "neither times nor ASCII": (member(fields={PREFIX: "café".encode()}), "f", b""),
    "a bad second time alone": (member(fields={PREFIX + 12: b"x"}), "f", b""),
    "GNU's magic with another version": (member(fields={MAGIC: b"ustar 00", PREFIX: b"a"}), "f", b""),
    "ustar with another version": (member(fields={MAGIC: b"ustar\0  ", PREFIX: b"a"}), "a/f", b""),
    "star": (member(fields=USTAR | {PREFIX: b"a" * 131 + b"1", TRAILER: b"tar\0"}), "a" * 131 + "/f", b""),
    "v7 with rubbish after it": (member(fields={MAGIC: bytes(8), MAJOR: b"x", PREFIX: b"a"}), "f", b""),
    "rubbish after a number's end": (member(fields={MODE: b"644\0junk"}), "f", b""),
    "a long name over a PAX path": (member("L", b"long", type=b"L") + records(b"path=pax") + member(), "long", b""),
    "an empty long name": (records(b"path=pax") + member("L", b"\0", type=b"L") + member(), "pax", b""),
    "two PAX headers": (records(b"path=pax") + records(b"comment=") + member(), "f", b""),
    "an empty PAX value": (records(b"path=pax", b"path=", b"size=") + member(data=b"abc"), "f", b"abc"),
    "signed PAX numbers": (records(b"size=+" + b"0" * 30 + b"2", b"mtime=+5.") + member(data=b"abc"), "f", b"ab"),
    "a PAX header before the end": (member() + records(b"path=pax"), "f", b""),
    "a sparse name and size alone": (sparse(b"name=other", b"size=9") + member(data=b"abc"), "f", b"abc"),
    "an unknown sparse version": (sparse(b"major=1", b"minor=1", b"realsize=9") + member(data=b"abc"), "f", b"abc"),
    "two sparse sizes": (
        sparse(b"size=4", b"realsize=9", b"numblocks=1", b"map=1,2", b"name=holes") + member(data=b"ab"),
        "holes",
        b"\0ab\0",
    ),
    "a sparse file with no size": (
        sparse(b"major=1", b"minor=0") + member(data=b"1\n1\n2\n".ljust(512, b"\0") + b"ab"),
        "f",
        b"\0ab".ljust(514, b"\0"),
    ),
    "two sparse maps": (
        sparse(b"size=3", b"numblocks=1", b"offset=1", b"numbytes=2", b"map=0,2") + member(data=b"ab"),
        "f",
        b"\0ab",
    ),
}
REFUSED = {
    "a bad number that PAX overrides": records(b"uid=0") + member(fields={UID: b"x"}),
    "a bad device number on a file": member(fields={MAJOR: b"x"}),
    "a bad time from star": member(fields=USTAR | {PREFIX + 131: b"x", TRAILER: b"tar\0"}),
    "a number of over 64 bits": records(b"mtime=1") + member(fields={MTIME: b"\x80\1"}),
    "a bad access time": records(b"atime=soon") + member(),
    "a zero byte in a user's name": records(b"uname=a\0b") + member(),
    "a bad global header": member("g", b"junk", type=b"g") + member(),
    "a wrong count of sparse blocks": sparse(b"size=2", b"numblocks=2", b"map=0,2") + member(data=b"ab"),
    "sparse records out of turn": sparse(b"size=2", b"numblocks=1", b"numbytes=0", b"offset=2") + member(data=b"ab"),
    "a sparse directory": sparse(b"size=0", b"numblocks=1", b"map=0,0") + member("d", type=b"5"),
    "star's sparse type": member(fields=USTAR, type=b"S"),
}


def unpack_with_go(tar, folder):
    image = oci_image(folder / "img", tar).removeprefix("oci:")
    command = ["umoci", "raw", "unpack", "--rootless", "--image", image, folder / "root"]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("case", ACCEPTED)
def test_what_go_accepts(case, tmp_path):
    tar, path, data = ACCEPTED[case]
    tar += bytes(1024)
    assert [(entry.kind, os.fsdecode(entry.path), body) for entry, body in read_tar(tar)] == [(Kind.FILE, path, data)]
    assert unpack_with_go(tar, tmp_path).returncode == 0
    assert (tmp_path / "root" / path).read_bytes() == data


@pytest.mark.parametrize("case", REFUSED)
def test_what_go_refuses(case, tmp_path):
    with pytest.raises(Damaged, match="layer 7 is not a valid tar archive"):
        read_tar(REFUSED[case])
    assert "invalid tar header" in unpack_with_go(REFUSED[case], tmp_path).stderr


@pytest.mark.parametrize("between", [records(b"comment=a", type=b"g"), member("label", type=b"V")], ids=["g", "V"])
def test_an_extended_header_is_for_the_very_next_entry(between):
    ((entry, _),) = read_tar(records(b"uid=5") + member("L", b"long", type=b"L") + between + member())
    assert (entry.path, entry.uid) == (b"f", 0)


def test_a_v7_header_has_no_device_numbers():
    ((entry, _),) = read_tar(member(fields={MAGIC: bytes(8)}, type=b"4", devmajor=8, devminor=1))
    assert (entry.kind, entry.major, entry.minor) == (Kind.BLOCK, 0, 0)
