"""How the user and group IDs of a container in a user namespace map to the host's."""

import re
import struct

import msgspec

from cache_tiers.errors import Error

Ranges = tuple[tuple[int, int, int], ...]
"""Each has its first ID in the container, its first on the host, and its length."""

_NOBODY = 65534
_MAX_ID = 2**32 - 1
_MAX_RANGES = 340  # the kernel's limit
_ACL_RULE = struct.Struct("<HHI")
_ACL_USER, _ACL_GROUP = 2, 8
_CAPABILITY_WITH_ROOT_ID = 24  # bytes


def parse_ranges(text: str) -> Ranges:
    """Read containerd's notation, such as `0:100000:65536`, with commas between ranges."""
    found = [re.fullmatch(r"([0-9]{1,10}):([0-9]{1,10}):([0-9]{1,10})", part) for part in text.split(",")]
    ranges = tuple((int(match[1]), int(match[2]), int(match[3])) for match in found if match)
    fit = all(length and max(inside, outside) + length <= _MAX_ID for inside, outside, length in ranges)
    if not (all(found) and fit and len(ranges) <= _MAX_RANGES and any(inside == 0 for inside, _, _ in ranges)):
        raise Error(f"{text[:100]!r} is not an ID map: give CONTAINER:HOST:LENGTH ranges, one of them for ID 0")
    return ranges


def format_ranges(ranges: Ranges) -> str:
    return ",".join(":".join(map(str, each)) for each in ranges)


def _on_host(ranges: Ranges, id_: int) -> int:
    return next((outside + id_ - inside for inside, outside, length in ranges if 0 <= id_ - inside < length), _NOBODY)


class IdMap(msgspec.Struct, frozen=True):
    users: Ranges
    groups: Ranges

    def owner(self, uid: int, gid: int) -> tuple[int, int]:
        return _on_host(self.users, uid), _on_host(self.groups, gid)

    def xattr(self, name: bytes, value: bytes) -> bytes:
        """Map the IDs in an attribute. A capability that names no root ID holds in every user namespace as it is."""
        if name in (b"system.posix_acl_access", b"system.posix_acl_default"):
            named = {_ACL_USER: self.users, _ACL_GROUP: self.groups}
            return value[:4] + b"".join(
                _ACL_RULE.pack(tag, rights, _on_host(named[tag], id_) if tag in named else id_)
                for tag, rights, id_ in _ACL_RULE.iter_unpack(value[4:])
            )
        if name == b"security.capability" and len(value) == _CAPABILITY_WITH_ROOT_ID:
            return value[:-4] + _on_host(self.users, int.from_bytes(value[-4:], "little")).to_bytes(4, "little")
        return value
