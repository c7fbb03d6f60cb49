"""POSIX ACLs, from the text that tar programs write to the xattr value that the kernel keeps."""

import re

from indexer.format.entries import ACL_HEADER, ACL_RULE, NO_ID
from indexer.format.limits import quoted

_OWN_TAGS = {b"u": 0x01, b"g": 0x04, b"m": 0x10, b"o": 0x20}
_NAMED_TAGS = {b"u": 0x02, b"g": 0x08}
_REQUIRED = {_OWN_TAGS[tag] for tag in (b"u", b"g", b"o")}
_TEXT = re.compile(rb"(?:d(?:efault)?:)?(u|user|g|group|m|mask|o|other):(?:([^:]*):)?([rwx-]{1,3})(?::(\d{1,10}))?")

PLAIN_SIZE = len(ACL_HEADER) + len(_REQUIRED) * ACL_RULE.size
"""The size of an ACL that says no more than the mode does."""


def encode_acl(text: bytes) -> bytes:
    """Raise `ValueError` for an ACL that the kernel would refuse, or that names an account without its number."""
    lines = re.split(rb"[,\n]", re.sub(rb"#.*", b"", text))
    rules = sorted(_parse_rule(line.strip()) for line in lines if line.strip())
    tags = {tag for tag, _, _ in rules}
    required = _REQUIRED if tags <= _REQUIRED else _REQUIRED | {_OWN_TAGS[b"m"]}
    if not required <= tags or len({rule[:2] for rule in rules}) < len(rules):
        raise ValueError("it lacks a rule or has one twice")
    return ACL_HEADER + b"".join(ACL_RULE.pack(tag, rights, account) for tag, account, rights in rules)


def _parse_rule(line: bytes) -> tuple[int, int, int]:
    if not (match := _TEXT.fullmatch(line)):
        raise ValueError(f"{quoted(line)} is not a rule")
    tag, name, letters, account = match.groups(b"")
    rights = 4 * (b"r" in letters) + 2 * (b"w" in letters) + (b"x" in letters)
    if not name or tag[:1] not in _NAMED_TAGS:
        return _OWN_TAGS[tag[:1]], NO_ID, rights
    account = account or (b"0" if name == b"root" else name)
    if not account.isdigit() or int(account) >= NO_ID:
        raise ValueError(f"it names {quoted(name)} without an ID")
    return _NAMED_TAGS[tag[:1]], int(account), rights
