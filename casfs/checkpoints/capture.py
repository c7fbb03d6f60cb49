"""Saves a running container into a folder, for `casfs checkpoint create` and for pods alike."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from cache_tiers.errors import Error
from casfs.checkpoints import criu
from casfs.checkpoints.agents import Agents, is_unparked
from casfs.checkpoints.cards import cards_in
from casfs.checkpoints.criu_images import close_outside_connections
from casfs.checkpoints.cuda import GpuState
from casfs.checkpoints.files import MEMORY, save_layers
from casfs.checkpoints.gvisor import hold_monotonic_clock
from casfs.checkpoints.obstacles import explain
from casfs.checkpoints.processes import ProcessInfo, Running, container_pids, describe_processes, is_told_to_end
from casfs.checkpoints.random_state import find_shared_state, mark_openssl_as_forked, wipe_as_on_fork
from casfs.checkpoints.volume_reads import VolumeReads
from casfs.checkpoints.zero_pages import drop_zero_pages
from casfs.containers.request import Volume
from indexer.format.checkpoints import Checkpoint


class Ended(Error):
    """As an init container does, or any whose pod is deleted. That says nothing against saving the next."""


class Source(NamedTuple):
    """A container that is ready, and how to treat it."""

    container: Running
    notices: Path
    upper: Path
    """Its writable layer."""
    obstacles: Callable[[], Iterable[str]]
    settle_seconds: float
    """How long to wait for an obstacle to go, as a process that is about to end does."""
    allow_sharing: str | None
    """Tells the user how to accept random state that replicas share, and is None if they have."""
    end: Callable[[], None] | None = None
    """Makes sure that the container has ended. Without this, it runs on after the save."""
    scratch: Sequence[Volume] = ()
    """Volumes that are saved with it."""


def capture(
    source: Source, draft: Checkpoint, reads: VolumeReads, folder: Path, before_dump: Callable[[], None]
) -> Checkpoint:
    """Return the draft with all that the save has found. `before_dump` is called at the moment that is saved."""
    container, memory = source.container, folder / MEMORY
    gpus = GpuState(container, cards_in(container.spec))
    with _at_rest(source, gpus) as processes:
        for pid in [] if container.runtime.sandboxed else container_pids(container):
            wipe_as_on_fork(pid)
        before_dump()
        began = time.time_ns()
        _dump(container, memory, run_on=source.end is None)
        if source.end:
            source.end()
        elif any(map(is_told_to_end, container_pids(container))):
            # criu saves a signal that has yet to be handled, and it would end every replica.
            raise Ended("the container was told to stop during the save")
        with contextlib.nullcontext() if source.end else criu.remapped_links_kept(memory, container_pids(container)):
            save_layers(folder, source.upper, source.scratch)
        inputs = reads.inputs(path for process in processes for path in process.mapped_paths)
    if container.runtime.sandboxed:
        hold_monotonic_clock(memory / "checkpoint.img", began, time.time_ns())
    else:
        close_outside_connections(memory)
        drop_zero_pages(memory)
    for pages in memory.glob("pages*.img"):
        mark_openssl_as_forked(pages)
    return replace(
        draft,
        created=time.time(),
        inputs=inputs,
        gpu_processes=gpus.processes,
        gpu_uuids=gpus.uuids,
        random_state="reseeded" if source.allow_sharing else "shared",
    )


@contextlib.contextmanager
def _at_rest(source: Source, gpus: GpuState) -> Iterator[list[ProcessInfo]]:
    """During the block nothing stands in the way of a save. The container is paused, unless it is a sandbox."""
    agents = Agents(source.container, source.notices)
    with agents.prepared():
        deadline = time.monotonic() + source.settle_seconds
        while True:
            with agents.parked(), gpus.in_memory(), _paused(source.container):
                processes = describe_processes(source.container)
                obstacles = itertools.chain(source.obstacles(), _sharing(processes, source.allow_sharing))
                if not (obstacle := next(obstacles, None)):
                    yield processes
                    return
            if time.monotonic() > deadline:
                raise Error(obstacle)
            time.sleep(0.3)


def _dump(container: Running, memory: Path, run_on: bool) -> None:
    memory.mkdir(mode=0o700)
    # Compressed by the runtime, memory would neither deduplicate nor stream.
    options = ["--compression=none"] if container.runtime.sandboxed else criu.runc_flags(container.bundle)
    if run_on:
        options += ["--leave-running", criu.IGNORE_CGROUPS]
    criu.set_options(container.bundle, *criu.DUMP_OPTIONS)
    env = criu.without_plugins(container.bundle)
    done = container.control("checkpoint", f"--image-path={memory}", *options, container.name, env=env)
    if done.returncode:
        why = explain(done.stderr, criu.work_folder(container.bundle) / "dump.log")
        raise Error(f"{container.runtime.name} could not save the container: {why}")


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
