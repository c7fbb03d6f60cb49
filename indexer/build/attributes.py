"""Turns the attributes that a layer states into those that a file has once Linux has unpacked it.

Both mount modes serve what comes out of here, so neither has to imitate the kernel and they cannot disagree.
"""

from collections.abc import Callable

from msgspec.structs import replace

from indexer.format import limits
from indexer.format.entries import ACL_ACCESS, ACL_DEFAULT, ACL_HEADER, ACL_RULE, NO_ID, Entry, Kind
from indexer.format.xattrs import CAPABILITY, GROUP, MASK, OTHER, OWNER, USER, acl_rules, check_capability

_LAST_SECOND = (2**63 - 1) // 10**9


class _Refused(ValueError):
    """Describes an xattr that is not kept."""


def as_unpacked(entry: Entry, warn: Callable[[str], None]) -> Entry:
    if entry.kind is Kind.SYMLINK and entry.mode != 0o777:
        entry = replace(entry, mode=0o777)
    if not 0 <= entry.mtime < _LAST_SECOND:
        entry = replace(entry, mtime=0, mtime_nsec=0)
    if not entry.xattrs:
        return entry
    kept = {}
    for name, value in entry.xattrs:
        try:
            if (stored := _stored_value(entry, name, value)) is not None:
                kept[name] = stored
        except ValueError as refused:
            warn(f"dropped {refused}")
    return replace(entry, xattrs=tuple(sorted(kept.items())))


def _stored_value(entry: Entry, name: bytes, value: bytes) -> bytes | None:
    """Return what `getxattr` gives after `setxattr`, or None when the kernel accepts the value and keeps nothing."""
    space, _, rest = name.partition(b".")
    if space == b"trusted":
        raise _Refused("a trusted.* xattr, which only the host may set")
    if len(name) > limits.XATTR_NAME_BYTES.most or len(value) > limits.XATTR_VALUE_BYTES.most:
        raise _Refused("an xattr whose name or value is too long")
    if name in (ACL_ACCESS, ACL_DEFAULT):
        return _acl(entry, name, value)
    if name == CAPABILITY:
        return _capability(value)
    if space not in (b"user", b"security") or not rest or b"\0" in rest:
        raise _Refused("an xattr whose name Linux does not support")
    if space == b"user" and entry.kind not in (Kind.FILE, Kind.DIRECTORY):
        raise _Refused("a user.* xattr, which only files and directories can have")
    return value


def _capability(value: bytes) -> bytes:
    check_capability(value)
    if value[20:] == bytes(4):
        # The kernel reads a capability whose root is user 0 back in the older form, which names no root.
        return value[:3] + b"\2" + value[4:20]
    return value


def _acl(entry: Entry, name: bytes, value: bytes) -> bytes | None:
    if value in (b"", ACL_HEADER):
        return None
    if entry.kind is Kind.SYMLINK or (name == ACL_DEFAULT and entry.kind is not Kind.DIRECTORY):
        raise _Refused("an ACL that this kind of file cannot have")
    rules = acl_rules(value)
    from_mode = {}
    if name == ACL_ACCESS:
        if len(rules) == 3:
            return None
        # The mode is set last, and chmod rewrites these three rules.
        from_mode = {OWNER: entry.mode >> 6 & 7, MASK: entry.mode >> 3 & 7, OTHER: entry.mode & 7}
    return ACL_HEADER + b"".join(
        ACL_RULE.pack(tag, from_mode.get(tag, rights), who if tag in (USER, GROUP) else NO_ID)
        for tag, rights, who in rules
    )
