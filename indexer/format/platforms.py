"""Platforms, spelled `os/architecture[/variant]` as in OCI images."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

ANY = "any"

_ARCHITECTURES = {
    "x86_64": "amd64",
    "x86-64": "amd64",
    "aarch64": "arm64",
    "i386": "386",
    "i686": "386",
    "armhf": "arm",
    "armel": "arm/v6",
    "armv8l": "arm/v8",
    "armv7l": "arm",
    "armv6l": "arm/v6",
    "armv5tel": "arm/v5",
    "armv5tejl": "arm/v5",
    "loongarch64": "loong64",
}
_DEFAULT_VARIANTS = {"amd64": "v1", "arm64": "v8", "arm": "v7"}
_32_BIT = {"linux/amd64": "linux/386", "linux/arm64": "linux/arm/v8"}
# What each variant adds to the one before, as /proc/cpuinfo names it.
_ADDED_FLAGS = {
    "linux/amd64": {
        "v2": "cx16 lahf_lm pni popcnt sse4_1 sse4_2 ssse3",
        "v3": "abm avx avx2 bmi1 bmi2 f16c fma movbe xsave",
        "v4": "avx512bw avx512cd avx512dq avx512f avx512vl",
    },
    "linux/arm64": {
        "v8.1": "asimdrdm atomics crc32",
        "v8.2": "dcpop",
        "v8.3": "fcma jscvt lrcpc",
        "v8.4": "flagm ilrcpc uscat",
        "v8.5": "flagm2 frint sb",
        "v8.6": "bf16 i8mm",
        "v8.7": "wfxt",
        "v8.8": "hbc mops",
        "v8.9": "cssc",
    },
}
_CPU_INFO = "/proc/cpuinfo"


class _Level(NamedTuple):
    """`linux/arm64/v8.2` is `("linux/arm64", 8, 2)`. A platform whose variants have no order is a family of its own."""

    family: str
    major: int = 0
    minor: int = 0

    def runs(self, other: "_Level") -> bool:
        if self.family == other.family == "linux/arm64" and (self.major, other.major) == (9, 8):
            return other.minor <= self.minor + 5  # Armv9.0 branches off from Armv8.5.
        return self.family == other.family and other <= self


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
    """Without the processor's own variant: what machines of this kind have in common."""
    return normalise(os.uname().machine)


def choose(wanted: str, offered: Iterable[str]) -> str | None:
    """Return the offered platform that serves `wanted`, as it was spelled.

    Where that is this machine's, the baseline comes first even on a later processor, so that the nodes of a mixed
    fleet agree on one image, with its profile and checkpoints. Without it, the best that this processor runs serves.
    """
    offered = list(offered)
    chosen = at_most(wanted, offered)
    return next(iter(runnable_here(offered)), None) if chosen is None and wanted == this_platform() else chosen


def at_most(wanted: str, offered: Iterable[str]) -> str | None:
    """Return the offered platform that is `wanted`, or else the latest earlier variant, or else `ANY`."""
    offered = list(offered)
    return next(iter(_runnable(_level(wanted), offered)), ANY if ANY in offered else None)


def runnable_here(offered: Iterable[str]) -> list[str]:
    """Return the offered variants that this processor runs, best first. As in containerd, 32 bits are a last resort."""
    offered, here = list(offered), this_platform()
    return _runnable(_processor(here), offered) or _runnable(_level(_32_BIT.get(here, here)), offered)


def _runnable(level: _Level, offered: list[str]) -> list[str]:
    return sorted((platform for platform in offered if level.runs(_level(platform))), key=_level, reverse=True)


def _level(platform: str) -> _Level:
    platform = normalise(platform)
    if not (match := re.fullmatch(r"(\w+/(amd64|arm64|arm))(?:/v?([0-9])(?:\.([0-9]))?)?", platform)):
        return _Level(platform)
    return _Level(match[1], int(match[3] or _DEFAULT_VARIANTS[match[2]][1:]), int(match[4] or 0))


def _processor(platform: str) -> _Level:
    flags, level = set(cpu_flags()), _level(platform)
    for variant, added in _ADDED_FLAGS.get(platform, {}).items():
        if not flags.issuperset(added.split()):
            break
        level = _level(f"{platform}/{variant}")
    if "sve2" in flags and level.minor >= 5:
        return _Level(level.family, 9, level.minor - 5)
    return level


def cpu_flags() -> list[str]:
    try:
        with open(_CPU_INFO, errors="replace") as lines:
            line = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    except OSError:
        return []
    return line.partition(":")[2].split()
