import os
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cache_tiers.errors import Damaged, Unsupported
from indexer.format import limits
from indexer.format.entries import Entry, Kind
from tests.indexer.sources.reading import read_tar, run
from tests.support.layers import MTIME, device, directory, fifo, file, hardlink, layer, opaque, symlink, whiteout

FORMATS = [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]


def only(tar, **options):
    ((entry, _),) = read_tar(tar, **options)
    return entry


def header(name="f", **attributes):
    return file(name, **attributes)[0].tobuf(tarfile.GNU_FORMAT)


def pax(**records):
    return layer(file("f", pax_headers=records))


def patched(block, offset, data, signed=False):
    block = bytearray(block)
    block[offset : offset + len(data)] = data
    block[148:156] = b" " * 8
    block[148:156] = b"%06o\0 " % sum(memoryview(block).cast("b" if signed else "B"))
    return bytes(block)


@pytest.mark.parametrize("format", FORMATS)
def test_every_kind_keeps_its_metadata(format):
    long = "d" * 200 + "/" + "\udcff" * 200
    tar = layer(
        directory("./", mode=0o1777),
        file(long, "data", mode=0o6755, uid=2**32 - 2, gid=3_000_000, mtime=-5),
        symlink("s", "../" + long),
        hardlink("h", "./" + long),
        device("c", 4095, 2**20 - 1),
        device("b", 0, 0, block=True),
        fifo("p", mtime=2**40),
        format=format,
    )
    path = os.fsencode(long)
    assert read_tar(tar) == [
        (Entry(b"", Kind.DIRECTORY, 0o1777, mtime=MTIME), b""),
        (Entry(path, Kind.FILE, 0o6755, 2**32 - 2, 3_000_000, -5, size=4), b"data"),
        (Entry(b"s", Kind.SYMLINK, 0o777, mtime=MTIME, target=b"../" + path), b""),
        (Entry(b"h", Kind.HARDLINK, 0o644, mtime=MTIME, target=path), b""),
        (Entry(b"c", Kind.CHAR, 0o644, mtime=MTIME, major=4095, minor=2**20 - 1), b""),
        (Entry(b"b", Kind.BLOCK, 0o644, mtime=MTIME), b""),
        (Entry(b"p", Kind.FIFO, 0o644, mtime=2**40), b""),
    ]


names = st.binary(min_size=1, max_size=250).map(lambda name: b"n" + name.replace(b"\0", b"0").replace(b"/", b"-"))


@given(st.lists(st.tuples(names, st.binary(max_size=1500))), st.sampled_from(FORMATS), st.integers(1, 2000))
def test_any_files_come_back_whatever_the_block_size(files, format, block):
    tar = layer(*(file(os.fsdecode(name), data) for name, data in files), format=format)
    assert [(entry.path, data) for entry, data in read_tar(tar, block)] == files


def test_ustar_prefix():
    name = "a" * 150 + "/" + "b" * 99
    assert only(layer(file(name), format=tarfile.USTAR_FORMAT)).path == name.encode()


@pytest.mark.parametrize("name", ["a/b", "./a/b", "/a/b", "//a//b", "../../a/b", "a/x/../b", "a/./b/"])
def test_spellings_of_one_path(name):
    assert only(layer(file(name))).path == b"a/b"
    assert only(layer(hardlink("h", name))).target == b"a/b"


def test_whiteouts():
    found = read_tar(
        layer(whiteout("a/b"), whiteout("c"), opaque("d"), opaque(""), file(".wh.e", "junk"), file("x.wh."))
    )
    assert [(entry.kind, entry.path, data) for entry, data in found] == [
        (Kind.WHITEOUT, b"a/b", b""),
        (Kind.WHITEOUT, b"c", b""),
        (Kind.OPAQUE, b"d", b""),
        (Kind.OPAQUE, b"", b""),
        (Kind.WHITEOUT, b"e", b""),
        (Kind.FILE, b"x.wh.", b""),
    ]


@pytest.mark.parametrize(
    ("text", "time"), [("1.5", (1, 500_000_000)), ("-1.25", (-2, 750_000_000)), ("7.1234567899", (7, 123456789))]
)
def test_pax_times(text, time):
    entry = only(pax(mtime=text))
    assert (entry.mtime, entry.mtime_nsec) == time


def test_binary_xattrs():
    xattrs = {"user.z": b"\0\xff\n12 a=b\n", "user.empty": b"", "trusted.overlay.opaque": b"y"}
    assert only(layer(file("f", xattrs=xattrs))).xattrs == tuple(sorted((k.encode(), v) for k, v in xattrs.items()))


def test_a_global_header_is_no_file():
    tar = tarfile.TarInfo.create_pax_global_header({"comment": "abc", "uid": "5"}) + layer(file("f"))
    assert only(tar) == Entry(b"f", Kind.FILE, 0o644, mtime=MTIME)


def test_old_and_odd_headers():
    assert only(patched(header("d/"), 156, b"\0")).kind == Kind.DIRECTORY
    assert only(patched(header(), 0, b"\xe9", signed=True)).path == b"\xe9"
    assert len(read_tar(header("d", type=tarfile.DIRTYPE, size=4096) + header())) == 2


@pytest.mark.parametrize("length", [515, 600, 1024, 1536, 1700])
def test_padding_and_end_blocks_may_be_missing(length):
    assert [data for _, data in read_tar(layer(file("f", "abc"))[:length])] == [b"abc"]


def test_an_empty_layer():
    assert read_tar(b"") == read_tar(bytes(1024)) == []


@pytest.mark.parametrize("dialect", ["gnu", "0.0", "0.1", "1.0"])
def test_sparse_files_from_gnu_tar(tmp_path, dialect):
    with open(tmp_path / "holes", "wb") as holes:
        for place in range(1, 70):
            holes.seek(place * 16384)
            holes.write(b"%d" % place)
        holes.truncate(5 << 20)
    (tmp_path / "after").write_text("after")
    options = ["--format=gnu"] if dialect == "gnu" else ["--format=pax", f"--sparse-version={dialect}"]
    tar = run("tar", "-cS", "--hole-detection=raw", *options, "-C", tmp_path, "holes", "after")
    assert len(tar) < 1 << 20
    assert [(entry.path, entry.size, data) for entry, data in read_tar(tar)] == [
        (b"holes", 5 << 20, (tmp_path / "holes").read_bytes()),
        (b"after", 5, b"after"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "user::rwx\nuser:1234:r-x\ngroup::r--\ngroup:root:rw-\t#effective:r--\nmask::r-x\nother::---\n",
        "user::rwx,group::r--,other::---,user:lisa:r-x:1234,group:wheel:rw-:0,mask::r-x",
    ],
)
def test_acl_text_becomes_what_the_kernel_keeps(tmp_path, text):
    xattrs = only(pax(**{"SCHILY.acl.access": text, "SCHILY.acl.default": text})).xattrs
    nobody = "ffffffff"
    expected = f"02000000 01000700{nobody} 02000500d2040000 04000400{nobody} 0800060000000000"
    expected += f"10000500{nobody} 20000000{nobody}"
    assert xattrs == tuple((b"system.posix_acl_" + kind, bytes.fromhex(expected)) for kind in (b"access", b"default"))
    for name, value in xattrs:
        os.setxattr(tmp_path, name, value)
        assert os.getxattr(tmp_path, name) == value


def test_an_acl_that_says_no_more_than_the_mode_is_left_out():
    assert only(pax(**{"SCHILY.acl.access": "u::rw-,g::r--,o::r--"})).xattrs == ()


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        ("SCHILY.acl.access", "u::rw-,u:lisa:---,g::r,m::r,o::r", "'lisa' without an ID"),
        ("SCHILY.acl.default", "u::rw-", "lacks a rule"),
        ("SCHILY.acl.access", "nonsense", "is not a rule"),
        ("SCHILY.acl.ace", "owner@:rwx::allow", "NFSv4 ACL"),
        ("SCHILY.xattr.system.posix_acl_access", "u::rw-", "malformed ACL"),
        ("SCHILY.xattr.security.capability", "cap_net_raw", "malformed file capability"),
    ],
)
def test_rights_that_cannot_be_read_are_refused(key, value, problem):
    with pytest.raises(Unsupported, match=f"^'f' in layer 7 has .*{problem}"):
        read_tar(pax(**{key: value}))


def test_a_file_system_is_not_taken_for_an_empty_tar(tmp_path):
    (tmp_path / "tree").mkdir()
    run("mkfs.erofs", tmp_path / "erofs", tmp_path / "tree")
    images = {"EROFS": (tmp_path / "erofs").read_bytes(), "squashfs": b"hsqs" + bytes(999), "disk": bytes(5000) + b"x"}
    for name, data in images.items():
        with pytest.raises(Unsupported, match=f"layer 7 is an? {name}"):
            read_tar(data)


DAMAGED = {
    "bad checksum": lambda: header() + b"x" + header()[1:],
    "ends inside a header": lambda: header() + header()[:100],
    "inside a header": lambda: pax(comment="x")[:1024],
    "ends inside 'f'": lambda: layer(file("f", "abc"))[:514],
    "header is blank": lambda: header() + bytes(512) + header(),
    "unknown type": lambda: header(type=b"M"),
    "octal": lambda: patched(header(), 100, b"9"),
    "out of range": lambda: header(size=-1),
    "owner": lambda: header(uid=2**32 - 1),
    "device number": lambda: layer(device("d", 4096, 0)),
    "zero byte": lambda: pax(path="a\0b"),
    "not a time": lambda: pax(mtime="soon"),
    "PAX record": lambda: pax(comment="x").replace(b"13 comment", b"99 comment"),
    "no valid target": lambda: layer(symlink("s", "")),
    "names no file": lambda: layer(file("a/.wh...")),
    "does not fit": lambda: pax(**{"GNU.sparse.size": "9", "GNU.sparse.numblocks": "1", "GNU.sparse.map": "0,5"}),
    "out of order": lambda: pax(**{"GNU.sparse.size": "9", "GNU.sparse.numblocks": "2", "GNU.sparse.map": "5,0,1,0"}),
}


@pytest.mark.parametrize("problem", DAMAGED)
def test_damage_is_refused_and_names_the_layer(problem):
    with pytest.raises(Damaged, match=f"^layer 7 .*{problem}"):
        read_tar(DAMAGED[problem]())


TOO_MUCH = {
    "bytes in a path": lambda: pax(path="/".join(["a" * 200] * 21)),
    "components": lambda: pax(path="a/" * 257),
    "file name": lambda: pax(path="a" * 256),
    "target": lambda: layer(symlink("s", "a" * 4096)),
    "name of an xattr": lambda: layer(file("f", xattrs={"u" * 256: b""})),
    "value of an xattr": lambda: layer(file("f", xattrs={"user.a": bytes(65536)})),
    "xattrs on one entry": lambda: layer(file("f", xattrs={f"user.{n}": bytes(60_000) for n in range(3)})),
    "extended headers on one": lambda: header(type=b"x", size=1 << 32),
    "headers on one entry": lambda: header(type=b"g") * 33_000,
    "unpacked": lambda: header(size=1 << 50),
    "bytes unpacked": lambda: pax(
        **{"GNU.sparse.size": str(1 << 50), "GNU.sparse.numblocks": "1", "GNU.sparse.map": "0,0"}
    ),
    "after the end": lambda: bytes(66 << 20),
}


@pytest.mark.parametrize("limit", TOO_MUCH)
def test_limits(limit):
    with pytest.raises(Unsupported, match=f"layer 7 is past the limit of .*{limit}"):
        read_tar(TOO_MUCH[limit]())


def test_the_limit_on_entries(monkeypatch):
    monkeypatch.setattr(limits, "TAR_ENTRIES", limits.Limit(3, "entries"))
    assert len(read_tar(header() * 3)) == 3
    with pytest.raises(Unsupported, match="3 entries"):
        read_tar(header() * 4)


def test_names_in_messages_are_escaped():
    with pytest.raises(Damaged) as refusal:
        read_tar(header("\x1b[2J\n", type=b"M"))
    assert str(refusal.value).isprintable()
