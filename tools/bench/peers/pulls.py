"""What the peers' measurements have in common."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tools import cri, servers
from tools.bench.programs import TORCH
from tools.bench.rig import Rig, note

LAYERS = 3


class PullAndRun(NamedTuple):
    seconds: float
    traffic: servers.Traffic
    """What the registry has sent by the time the container exits."""


def pull_and_run(rig: Rig, containerd: cri.Cri, reference: str, pull: Callable[[], object]) -> PullAndRun:
    rig.registry_link.take_counts()
    started = time.perf_counter()
    pull()
    pulled = time.perf_counter()
    containerd.run(reference, *TORCH)
    seconds = time.perf_counter() - started
    note(f"  {containerd.snapshotter}: {seconds:.2f} s, of which the pull took {pulled - started:.2f} s")
    return PullAndRun(seconds, rig.registry_link.take_counts())


def check_lazy(peer: str, state: Path) -> None:
    """These snapshotters fall back to an ordinary pull without a word. A lazily loaded layer is a FUSE mount."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    lazy = sum(Path(point).is_relative_to(state) and kind.startswith("fuse") for _, point, kind, *_ in mounts)
    if lazy != LAYERS:
        raise RuntimeError(f"{peer} loaded {lazy} of the image's {LAYERS} layers lazily")
