"""The NVIDIA GPUs that a container has, and their device nodes in a restored container."""

import contextlib
import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from cache_tiers.errors import NotFound
from casfs.containers.gpus import select_gpus
from casfs.containers.spec import Spec

_DRIVER_FILES = Path("/proc/driver/nvidia")
_CARD_NODE = re.compile(r"/dev/nvidia(\d+)")


class Card(NamedTuple):
    uuid: str
    model: str


def is_gpu_node(path: str) -> bool:
    return path.startswith(("/dev/nvidia", "/dev/dri/"))


def cards_in(spec: Spec) -> list[Card]:
    return cards_of(device["path"] for device in spec["linux"].get("devices") or [])


def requested_cards(gpus: str | None) -> list[Card]:
    """`gpus` is the value of `--gpus`."""
    return cards_of(select_gpus(gpus).device_paths) if gpus else []


def cards_of(device_paths: Iterable[str]) -> list[Card]:
    """Return the GPUs behind these device nodes in the order of their bus addresses, as CUDA numbers equal cards."""
    missing = {int(found[1]) for path in device_paths if (found := _CARD_NODE.fullmatch(path))}
    cards = []
    for path in sorted(_DRIVER_FILES.glob("gpus/*/information")) if missing else []:
        fields = dict(re.findall(r"^([^:\n]+):[ \t]*(.*?)\s*$", path.read_text(), re.MULTILINE))
        if (minor := int(fields.get("Device Minor", -1))) in missing:
            missing.remove(minor)
            cards.append(Card(fields["GPU UUID"], fields["Model"]))
    if missing:
        raise NotFound(f"NVIDIA's driver lists no GPU for /dev/nvidia{min(missing)} in {_DRIVER_FILES}")
    return cards


def driver_version() -> str:
    found = re.search(r"\s(\d+\.\d+[.\d]*)\s", (_DRIVER_FILES / "version").read_text())
    return found[1] if found else ""


def renew_device_nodes(pid: int, spec: Spec) -> None:
    """criu puts back the saved /dev, but this node may give other cards, and number nvidia-uvm differently."""
    devices = [device for device in spec["linux"].get("devices") or [] if is_gpu_node(device["path"])]
    with contextlib.ExitStack() as opened:

        def folder(name: str, parent: int | None) -> int:
            # The container already runs, and must not be able to lead us out of its /dev with a symlink.
            descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            opened.callback(os.close, descriptor)
            return descriptor

        dev = folder(f"/proc/{pid}/root/dev", None)
        for name in os.listdir(dev):
            if _CARD_NODE.fullmatch(f"/dev/{name}"):
                os.unlink(name, dir_fd=dev)
        opened.callback(os.umask, os.umask(0))
        for device in devices:
            parent, (*folders, name) = dev, PurePosixPath(device["path"]).parts[2:]
            for each in folders:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(each, 0o755, dir_fd=parent)
                parent = folder(each, parent)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=parent)
            mode, numbers = device.get("fileMode", 0o666) & 0o777, os.makedev(device["major"], device["minor"])
            os.mknod(name, stat.S_IFCHR | mode, numbers, dir_fd=parent)
            os.chown(name, device.get("uid", 0), device.get("gid", 0), dir_fd=parent, follow_symlinks=False)
