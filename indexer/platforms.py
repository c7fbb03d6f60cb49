"""Platforms, spelled `os/architecture[/variant]` as in OCI images."""

import os
from collections.abc import Iterable

ANY = "any"

_ARCHITECTURES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64", "i686": "386", "armv7l": "arm"}
_DEFAULT_VARIANTS = {"amd64": "v1", "arm64": "v8", "arm": "v7"}


def normalise(platform: str) -> str:
    """Give each platform one spelling: `aarch64` and `linux/arm64/v8` are both `linux/arm64`."""
    if platform == ANY:
        return ANY
    parts = platform.lower().strip("/").split("/")
    system, architecture, *variant = parts if len(parts) > 1 else ["linux", *parts]
    architecture = _ARCHITECTURES.get(architecture, architecture)
    if variant == [_DEFAULT_VARIANTS.get(architecture)]:
        variant = []
    return "/".join([system, architecture, *variant])


def this_platform() -> str:
    return normalise(os.uname().machine)


def choose(wanted: str, offered: Iterable[str]) -> str | None:
    """Return the offered platform that serves `wanted`, as it was spelled."""
    spellings = {normalise(platform): platform for platform in reversed(list(offered))}
    return spellings.get(normalise(wanted)) or spellings.get(ANY)
