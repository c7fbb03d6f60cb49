"""Sizes as users type them."""

import re


def parse_size(text: str) -> int:
    """Return a size such as 50G or 50Gi in bytes, or raise `ValueError`."""
    import humanfriendly

    try:
        # Kubernetes writes 50Gi for 50GiB.
        return humanfriendly.parse_size(re.sub(r"(?i)(?<=[kmgtpe]i)\s*$", "B", text))
    except humanfriendly.InvalidSize:
        raise ValueError(f"{text!r} is not a size, such as 500M, 50G or 1.5GiB") from None
