"""The xattrs and ACLs that a tar entry's PAX records state."""

from cache_tiers.errors import Unsupported
from indexer.format import limits
from indexer.format.entries import ACL_ACCESS, ACL_DEFAULT
from indexer.format.xattrs import CAPABILITY, acl_rules, check_capability
from indexer.sources import acl

_XATTR = b"SCHILY.xattr."
_TEXT_ACLS = {b"SCHILY.acl.access": ACL_ACCESS, b"SCHILY.acl.default": ACL_DEFAULT}


def pax_xattrs(pax: dict[bytes, bytes], path: bytes, label: str) -> tuple[tuple[bytes, bytes], ...]:
    """An ACL or a capability that cannot be read is refused, because the file would have other rights without it."""
    xattrs = {key[len(_XATTR) :]: value for key, value in pax.items() if key.startswith(_XATTR)}
    try:
        if pax.get(b"SCHILY.acl.ace"):
            raise ValueError("an NFSv4 ACL")
        for key, name in _TEXT_ACLS.items():
            if name in xattrs:
                acl_rules(xattrs[name])
            elif pax.get(key) and (value := _from_text(name, pax[key])):
                xattrs[name] = value
        if xattrs.get(CAPABILITY):
            check_capability(xattrs[CAPABILITY])
    except ValueError as error:
        raise Unsupported(
            f"{limits.quoted(path)} in {label} has {error}: remove it, or write the layer with `tar --xattrs`"
        ) from error
    if xattrs:
        limits.check_xattrs(xattrs, path, label)
    return tuple(sorted(xattrs.items()))


def _from_text(name: bytes, text: bytes) -> bytes | None:
    """Return None for an access ACL that says no more than the mode does."""
    try:
        value = acl.encode_acl(text)
    except ValueError as error:
        raise ValueError(f"an ACL that cannot be read ({error})") from error
    return value if name == ACL_DEFAULT or len(value) > acl.PLAIN_SIZE else None
