"""Attributes come out as this machine's kernel keeps them."""

import contextlib
import os
import struct
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from indexer.build.attributes import CAPABILITY, as_unpacked
from indexer.format.entries import ACL_ACCESS, ACL_DEFAULT, Kind
from tests.support.trees import NET_RAW, NOBODY, READABLE_BY_1000, acl, entry

MAKERS = {
    Kind.FILE: os.mknod,
    Kind.DIRECTORY: os.mkdir,
    Kind.FIFO: os.mkfifo,
    Kind.SYMLINK: lambda path: os.symlink("target", path),
}
TAGS = st.sampled_from(
    [[1, 4, 32], [1, 4, 16, 32], [1, 2, 2, 4, 8, 16, 32], [1, 2, 4, 32], [4, 1, 32], [1, 4], [], [64]]
)
ACLS = st.builds(
    lambda tags, rights, who, tail: acl(*((tag, rights, who) for tag in tags)) + tail,
    TAGS,
    st.sampled_from([0, 5, 7, 8]),
    st.sampled_from([0, 1000, 1001, NOBODY]),
    st.sampled_from([b"", b"", b"", b"x"]),
)
CAPABILITIES = st.builds(
    lambda magic, rest: struct.pack("<I", magic) + rest,
    st.sampled_from([0x01000000, 0x02000000, 0x02000001, 0x02000002, 0x03000001]),
    st.sampled_from([NET_RAW[4:12], NET_RAW[4:], NET_RAW[4:] + bytes(4), NET_RAW[4:] + struct.pack("<I", 1000)]),
)
NAMES = [b"user.a", b"user.\xff", b"user.", b"user", b"security.a", b"system.a", b"com.apple.quarantine"]
XATTRS = st.one_of(
    st.tuples(st.sampled_from([ACL_ACCESS, ACL_DEFAULT]), ACLS),
    st.tuples(st.just(CAPABILITY), CAPABILITIES),
    st.tuples(st.sampled_from([*NAMES, b"user." + b"n" * 250, b"user." + b"n" * 251]), st.binary(max_size=2)),
)


@pytest.mark.root
@settings(max_examples=400)
@given(st.sampled_from(list(MAKERS)), st.sampled_from([0o640, 0o2751]), XATTRS)
def test_an_xattr_is_kept_as_the_kernel_keeps_it(kind, mode, xattr):
    with tempfile.TemporaryDirectory() as folder:
        MAKERS[kind](path := f"{folder}/entry")
        with contextlib.suppress(OSError):
            os.setxattr(path, *xattr, follow_symlinks=False)
        if kind is not Kind.SYMLINK:
            os.chmod(path, mode)
        kept = ()
        with contextlib.suppress(OSError):
            kept = ((xattr[0], os.getxattr(path, xattr[0], follow_symlinks=False)),)
    assert as_unpacked(entry("entry", kind, mode=mode, xattrs=dict([xattr])), print).xattrs == kept


@pytest.mark.parametrize(
    ("kind", "name", "value", "warning"),
    [
        (Kind.FILE, "trusted.overlay.redirect", b"/x", "dropped a trusted.* xattr"),
        (Kind.SYMLINK, "user.a", b"", "only files and directories"),
        (Kind.FILE, ACL_DEFAULT, READABLE_BY_1000, "this kind of file cannot have"),
        (Kind.FILE, ACL_ACCESS, b"user::rw-", "malformed ACL"),
        (Kind.FILE, CAPABILITY, b"", "malformed file capability"),
    ],
)
def test_a_dropped_xattr_is_reported_and_the_others_stay(kind, name, value, warning):
    warnings = []
    unpacked = as_unpacked(entry("entry", kind, xattrs={name: value, "security.kept": b"1"}), warnings.append)
    assert unpacked.xattrs == ((b"security.kept", b"1"),)
    assert len(warnings) == 1 and warning in warnings[0]
