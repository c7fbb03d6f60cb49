"""Platforms, spelled `os/architecture[/variant]` as in OCI images."""

import os
import re
from collections.abc import Iterable, Iterator

ANY = "any"

_ARCHITECTURES = {
    "x86_64": "amd64",
    "x86-64": "amd64",
    "aarch64": "arm64",
    "i386": "386",
    "i686": "386",
    "armhf": "arm",
    "armv7l": "arm",
    "armv6l": "arm/v6",
    "loongarch64": "loong64",
}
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
    return next((spellings[platform] for platform in _runnable(normalise(wanted)) if platform in spellings), None)


def _runnable(platform: str) -> Iterator[str]:
    """Yield what a platform can run, best first: each variant of a processor runs the earlier ones too."""
    yield platform
    if match := re.fullmatch(r"(\w+/(amd64|arm64|arm))(?:/(v[0-9]))?", platform):
        level = int((match[3] or _DEFAULT_VARIANTS[match[2]])[1:])
        yield from (normalise(f"{match[1]}/v{earlier}") for earlier in range(level - 1, 0, -1))
    yield ANY
