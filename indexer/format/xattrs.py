"""The binary values of ACLs and file capabilities. One that the kernel would refuse raises `ValueError`."""

from indexer.format.entries import ACL_HEADER, ACL_RULE, NO_ID

CAPABILITY = b"security.capability"
OWNER, USER, OWNING_GROUP, GROUP, MASK, OTHER = 1, 2, 4, 8, 16, 32

_CAPABILITY_SIZES = {2: 20, 3: 24}


def check_capability(value: bytes) -> None:
    if len(value) < 4 or _CAPABILITY_SIZES.get(value[3]) != len(value) or value[0] > 1 or any(value[1:3]):
        raise ValueError("a malformed file capability")


def acl_rules(value: bytes) -> list[tuple[int, int, int]]:
    """Return each rule's tag, rights and account. An ACL with no rules means that the file has none."""
    if value in (b"", ACL_HEADER):
        return []
    if not value.startswith(ACL_HEADER) or len(value) % ACL_RULE.size != len(ACL_HEADER):
        raise ValueError("a malformed ACL")
    rules: list[tuple[int, int, int]] = list(ACL_RULE.iter_unpack(value[len(ACL_HEADER) :]))
    tags = [tag for tag, _, _ in rules]
    named = [who for tag, _, who in rules if tag in (USER, GROUP)]
    needed = [OWNER, OWNING_GROUP, MASK, OTHER] if named or MASK in tags else [OWNER, OWNING_GROUP, OTHER]
    if (
        tags != sorted(tags)
        or [tag for tag in tags if tag not in (USER, GROUP)] != needed
        or NO_ID in named
        or any(rights > 7 for _, rights, _ in rules)
    ):
        raise ValueError("a malformed ACL")
    return rules
