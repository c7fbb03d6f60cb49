"""What the user asks of a container, checked before anything is mounted."""

import os
import posixpath
from typing import NamedTuple

from cache_tiers.errors import Error


class Volume(NamedTuple):
    source: str
    target: str
    read_only: bool


class Request(NamedTuple):
    command: tuple[str, ...] = ()
    entrypoint: str | None = None
    """None keeps the image's; an empty string drops it."""
    env: tuple[str, ...] = ()
    user: str | None = None
    workdir: str | None = None
    volumes: tuple[Volume, ...] = ()
    gpus: str | None = None
    runtime: str | None = None


def container_path(text: str, what: str) -> str:
    if not text.startswith("/"):
        raise Error(f"{what} {text!r} is not an absolute path: begin it with /")
    return posixpath.normpath("/" + text.lstrip("/"))


def parse_volumes(texts: tuple[str, ...]) -> tuple[Volume, ...]:
    """Return the volumes in the order to mount them: a directory before whatever lies inside it."""
    volumes: dict[str, Volume] = {}
    for volume in map(_parse_volume, texts):
        if volumes.setdefault(volume.target, volume) != volume:
            raise Error(f"two volumes are mounted on {volume.target}: leave one -v out")
    return tuple(volumes[target] for target in sorted(volumes))


def _parse_volume(text: str) -> Volume:
    parts = text.split(":")
    if len(parts) < 2 or parts[2:] not in ([], ["ro"], ["rw"]) or not parts[0]:
        raise Error(f"-v {text!r} is not a volume: write HOST:PATH or HOST:PATH:ro")
    source = os.path.realpath(os.path.expanduser(parts[0]))
    if not os.path.exists(source):
        raise Error(f"-v {text!r}: {source} does not exist on this host: create it first")
    target = container_path(parts[1], "the volume's path")
    if target == "/":
        raise Error(f"-v {text!r} would hide the whole image: choose a path below /")
    return Volume(source, target, parts[2:] == ["ro"])


def parse_env(texts: tuple[str, ...]) -> tuple[str, ...]:
    """A bare name takes its value from our own environment, and is left out when it has none there."""
    settings = []
    for text in texts:
        name, equals, _ = text.partition("=")
        if not name:
            raise Error(f"-e {text!r} names no variable: write NAME=VALUE or NAME")
        if equals:
            settings.append(text)
        elif name in os.environ:
            settings.append(f"{name}={os.environ[name]}")
    return tuple(settings)
