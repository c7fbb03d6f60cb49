"""Which of a node's CDI devices `--gpus` means. It takes Docker's forms, and CDI's own names."""

import csv
import re

from cache_tiers.errors import Error, NotFound

_FORMS = """write all, a number of GPUs, or a list such as '"device=0,1"'"""
_PREFERRED_KIND = "nvidia.com/gpu"


def choose_devices(wanted: str, devices: list[str]) -> list[str]:
    """`devices` and the result are full names, such as `nvidia.com/gpu=0`."""
    count, names = _parse(wanted)
    # A management device reaches every card, and is meant for monitoring tools.
    gpus = [full for full in devices if "/gpu=" in full and not full.startswith("management.")]
    gpus = [full for full in gpus if full.startswith(f"{_PREFERRED_KIND}=")] or gpus
    if names:
        return [full for name in names for full in _named(name, gpus, devices)]
    if count is None:
        return _named("all", gpus, devices)
    # One card has several names: its index, its UUID, and those of its MIG parts.
    cards = sorted((full for full in gpus if _short(full).isdecimal()), key=lambda full: int(_short(full)))
    cards = cards or [full for full in gpus if not re.match(r"all$|MIG-|.*:", _short(full))]
    if count > len(cards):
        raise NotFound(f"--gpus {wanted} asks for {count} GPUs, and this node has {len(cards)}: {_FORMS}")
    return cards[:count]


def _parse(wanted: str) -> tuple[int | None, list[str]]:
    """Return the number of GPUs, which is None for all of them, or else their names."""
    try:
        fields = next(csv.reader([wanted.strip()], strict=True))
    except csv.Error:
        raise Error(f"--gpus {wanted} is badly quoted: {_FORMS}") from None
    # Docker's other keys choose among vendors and libraries, which the CDI specification has already settled.
    fields = [field.strip() for field in fields if field.partition("=")[0] not in ("driver", "capabilities")]
    if not fields or fields in (["all"], ["count=all"], ["-1"], ["count=-1"]):
        return None, []
    if len(fields) == 1 and (count := re.fullmatch(r"(?:count=)?([0-9]{1,6})", fields[0])):
        if not int(count[1]):
            raise Error(f"--gpus {wanted} asks for no GPU: for the first one, write --gpus device=0")
        return int(count[1]), []
    names = [name.strip() for field in fields for name in field.removeprefix("device=").split(",")]
    if wrong := [name for name in names if not name or ("=" in name and "/" not in name)]:
        raise Error(f"--gpus {wanted}: {wrong[0]!r} does not name a GPU: {_FORMS}")
    return None, names


def _named(name: str, gpus: list[str], devices: list[str]) -> list[str]:
    found = [full for full in devices if full == name] or [full for full in gpus if _short(full) == name]
    if found := found or (gpus if name == "all" else []):
        return found
    raise NotFound(f"--gpus: this node has no device {name!r}: choose from {', '.join(devices)}")


def _short(full: str) -> str:
    return full.partition("=")[2]
