"""Brings a running container to a moment at which it can be saved, and mends the saved memory for its replicas."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from cache_tiers.errors import Error
from casfs.checkpoints.agents import Agents, is_unparked
from casfs.checkpoints.criu_images import close_outside_connections
from casfs.checkpoints.gvisor import hold_monotonic_clock
from casfs.checkpoints.processes import ProcessInfo, Running, container_pids, describe_processes
from casfs.checkpoints.random_state import find_shared_state, mark_openssl_as_forked, wipe_as_on_fork


class Ended(Error):
    """As an init container does, or any whose pod is deleted. That says nothing against saving the next."""


@contextlib.contextmanager
def savable(
    container: Running,
    notices: Path,
    memory: Path,
    obstacles: Callable[[], Iterable[str]],
    *,
    settle_seconds: float,
    allow_sharing: str | None,
    gpus: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
) -> Iterator[set[str]]:
    """The block must dump the container into `memory`. It is paused meanwhile, unless it is a sandbox.

    The block gets the paths of the files that the container has mapped.
    `allow_sharing` tells the user how to accept random state that replicas share, and is None if they have.
    `gpus` keeps the GPUs' state in the processes' memory.
    """
    agents = Agents(container, notices)
    with agents.prepared():
        # Something that is in the way, such as a probe's process, may be about to end.
        deadline = time.monotonic() + settle_seconds
        while True:
            with agents.parked(), gpus(), _paused(container):
                processes = describe_processes(container)
                if not (obstacle := next(itertools.chain(obstacles(), _sharing(processes, allow_sharing)), None)):
                    for pid in [] if container.runtime.sandboxed else container_pids(container):
                        wipe_as_on_fork(pid)
                    began = time.time_ns()
                    yield {path for process in processes for path in process.mapped_paths}
                    break
            if time.monotonic() > deadline:
                raise Error(obstacle)
            time.sleep(0.3)
    if container.runtime.sandboxed:
        hold_monotonic_clock(memory / "checkpoint.img", began, time.time_ns())
    else:
        close_outside_connections(memory)
    for pages in memory.glob("pages*.img"):
        mark_openssl_as_forked(pages)


def _sharing(processes: list[ProcessInfo], allow_sharing: str | None) -> Iterator[str]:
    yield from (f"{process} had only just started" for process in processes if is_unparked(process))
    if allow_sharing:
        for shared in find_shared_state(processes):
            yield f"{shared}; replicas would draw the same values, which {allow_sharing} accepts"


@contextlib.contextmanager
def _paused(container: Running) -> Iterator[None]:
    if container.runtime.sandboxed:
        yield
        return
    if (done := container.control("pause", container.name)).returncode:
        raise Ended(f"the container could not be paused: {done.stderr.strip()}")
    try:
        yield
    finally:
        container.control("resume", container.name)
