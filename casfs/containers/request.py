"""What the user asks of a container, checked before anything is mounted."""

import csv
import os
import posixpath
import re
import zlib
from typing import NamedTuple

from cache_tiers.errors import Error, NotFound
from casfs.containers.confinement import Confinement

_MOUNT_FORM = "type=image,src=IMAGE,dst=PATH"
_MOUNT_ALIASES = {"source": "src", "destination": "dst", "target": "dst", "ro": "readonly"}

_SCRIPT = re.compile(r"[\w./-]+\.(py|sh|js)")


class Volume(NamedTuple):
    source: str
    target: str
    read_only: bool


class ImageVolume(NamedTuple):
    """An image that is mounted, read-only, on `target` in the container."""

    image: str
    target: str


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
    mounts: tuple[ImageVolume, ...] = ()
    ignore_env: tuple[str, ...] = ()
    """Patterns for the variables that may differ between a checkpoint and its restore."""
    confinement: Confinement = Confinement()

    @property
    def command_hash(self) -> int:
        """Tells an image's few commands apart. Every reader of the store may see it, and could test guesses against
        it. So only the length of a word counts, unless the word names a script."""
        shape = [word if _SCRIPT.fullmatch(word) else len(word) for word in self.command]
        return zlib.crc32(ascii([self.entrypoint, *shape]).encode()) & 0xFFFF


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
        raise NotFound(f"-v {text!r}: {source} does not exist on this host: create it first")
    return Volume(source, _volume_target(parts[1], f"-v {text!r}"), parts[2:] == ["ro"])


def _volume_target(path: str, option: str) -> str:
    if (target := container_path(path, "the volume's path")) == "/":
        raise Error(f"{option} would hide the whole image: choose a path below /")
    return target


def parse_mounts(texts: tuple[str, ...], volumes: tuple[Volume, ...]) -> tuple[ImageVolume, ...]:
    mounts: dict[str, ImageVolume] = {}
    for mount in map(_parse_mount, texts):
        if mounts.setdefault(mount.target, mount) != mount:
            raise Error(f"two images are mounted on {mount.target}: leave one --mount out")
        if any(volume.target == mount.target for volume in volumes):
            raise Error(f"both -v and --mount are on {mount.target}: leave one out, or choose another path")
    return tuple(mounts[target] for target in sorted(mounts))


def _parse_mount(text: str) -> ImageVolume:
    option = f"--mount {text!r}"
    fields = _mount_fields(text, option)
    if fields.pop("type", "").lower() != "image":
        raise Error(f"{option} is not of type=image, the only type: write {_MOUNT_FORM}, or use -v for a host's path")
    if fields.pop("readonly", "true").lower() not in ("true", "1"):
        raise Error(f"{option}: an image is always mounted read-only: leave readonly out")
    image, target = fields.pop("src", ""), fields.pop("dst", "")
    if fields:
        raise Error(f"{option}: casfs has no field {next(iter(fields))!r}: write {_MOUNT_FORM}")
    if not image or not target:
        raise Error(f"{option} has no {'dst' if image else 'src'}: write {_MOUNT_FORM}")
    return ImageVolume(image, _volume_target(target, option))


def _mount_fields(text: str, option: str) -> dict[str, str]:
    """As in Docker, the text is one CSV record of KEY=VALUE fields."""
    try:
        record = next(csv.reader([text], strict=True))
    except csv.Error:
        raise Error(f'{option} is badly quoted: put quotes round a whole field, as in "dst=/a,b"') from None
    fields: dict[str, str] = {}
    for field in record:
        key, equals, value = field.partition("=")
        key = _MOUNT_ALIASES.get(key.lower(), key.lower())
        if key in fields:
            raise Error(f"{option} gives {key} twice: write one --mount for each image")
        fields[key] = "true" if key == "readonly" and not equals else value
    return fields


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
