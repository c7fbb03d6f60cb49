"""Two ways in which the daemon waits: for a blocking call, and for several things at once."""

import contextlib
import functools
import math
import os
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import trio

P = ParamSpec("P")
T = TypeVar("T")

Progress = Callable[[int, int], Awaitable[None]]
"""Is called with how much of a long task is done, and its total."""

# Calls that wait on a dead store must not use up the threads that unmounting needs.
_THREADS = trio.CapacityLimiter(math.inf)


async def blocking(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run in a thread, which goes on by itself if the caller is cancelled."""
    call = functools.partial(function, *args, **kwargs)
    return await trio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=_THREADS)


def _set_policy(policy: int) -> None:
    with contextlib.suppress(OSError):  # A sandbox may forbid it.
        os.sched_setscheduler(0, policy, os.sched_param(0))


def work_in_batches() -> None:
    """Stop this thread from pre-empting others when it wakes, since it could interrupt the holder of the GIL."""
    _set_policy(os.SCHED_BATCH)


@contextlib.contextmanager
def working_in_batches() -> Iterator[None]:
    """Do what `work_in_batches` does, but only within the block, for a thread that has other work later."""
    before = os.sched_getscheduler(0)
    work_in_batches()
    try:
        yield
    finally:
        _set_policy(before)


async def together(*calls: Callable[[], Awaitable[Any]]) -> list[Any]:
    """Return each call's result. The first failure cancels the others and is raised as itself."""
    results: list[Any] = [None] * len(calls)

    async def run(place: int) -> None:
        results[place] = await calls[place]()

    try:
        async with trio.open_nursery() as nursery:
            for place in range(len(calls)):
                nursery.start_soon(run, place)
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    return results
