"""Turns the attributes that a layer states into those that a file has once Linux has unpacked it.

Both mount modes serve what comes out of here, so neither has to imitate the kernel and they cannot disagree.
"""

from collections.abc import Callable

from msgspec.structs import replace

from indexer.format import limits
from indexer.format.entries import ACL_ACCESS, ACL_DEFAULT, ACL_HEADER, ACL_RULE, NO_ID, Entry, Kind

CAPABILITY = b"security.capability"

_LAST_SECOND = (2**63 - 1) // 10**9
_OWNER, _USER, _OWNING_GROUP, _GROUP, _MASK, _OTHER = 1, 2, 4, 8, 16, 32
_CAPABILITY_SIZES = {2: 20, 3: 24}


class _Refused(Exception):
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
        except _Refused as refused:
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
    if len(value) < 4 or _CAPABILITY_SIZES.get(value[3]) != len(value) or value[0] > 1 or any(value[1:3]):
        raise _Refused("a malformed file capability")
    if value[20:] == bytes(4):
        # The kernel reads a capability whose root is user 0 back in the older form, which names no root.
        return value[:3] + b"\2" + value[4:20]
    return value


def _acl(entry: Entry, name: bytes, value: bytes) -> bytes | None:
    if value in (b"", ACL_HEADER):
        return None
    if entry.kind is Kind.SYMLINK or (name == ACL_DEFAULT and entry.kind is not Kind.DIRECTORY):
        raise _Refused("an ACL that this kind of file cannot have")
    rules = _acl_rules(value)
    from_mode = {}
    if name == ACL_ACCESS:
        if len(rules) == 3:
            return None
        # The mode is set last, and chmod rewrites these three rules.
        from_mode = {_OWNER: entry.mode >> 6 & 7, _MASK: entry.mode >> 3 & 7, _OTHER: entry.mode & 7}
    return ACL_HEADER + b"".join(
        ACL_RULE.pack(tag, from_mode.get(tag, rights), who if tag in (_USER, _GROUP) else NO_ID)
        for tag, rights, who in rules
    )


def _acl_rules(value: bytes) -> list[tuple[int, int, int]]:
    if not value.startswith(ACL_HEADER) or len(value) % ACL_RULE.size != len(ACL_HEADER):
        raise _Refused("a malformed ACL")
    rules: list[tuple[int, int, int]] = list(ACL_RULE.iter_unpack(value[len(ACL_HEADER) :]))
    tags = [tag for tag, _, _ in rules]
    named = [who for tag, _, who in rules if tag in (_USER, _GROUP)]
    needed = [_OWNER, _OWNING_GROUP, _MASK, _OTHER] if named or _MASK in tags else [_OWNER, _OWNING_GROUP, _OTHER]
    if (
        tags != sorted(tags)
        or [tag for tag in tags if tag not in (_USER, _GROUP)] != needed
        or NO_ID in named
        or any(rights > 7 for _, rights, _ in rules)
    ):
        raise _Refused("a malformed ACL")
    return rules
