"""The one policy for trying again: jittered back-off, for a bounded time without progress."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import tenacity
from tenacity import RetryCallState

from cache_tiers.errors import Unavailable, Unreachable

P = TypeVar("P", bound=bytes | memoryview)


class Throttled(Unavailable):
    """The server is overloaded, and may have asked for a pause of so many seconds."""

    def __init__(self, message: str, pause: int = 0) -> None:
        super().__init__(message)
        self.pause = pause


@dataclass(frozen=True)
class RetryPolicy:
    """Times are in seconds. A peer that has never answered gets less time than one that throttles or breaks off."""

    failing: float = 60.0
    unreachable: float = 6.0
    first_wait: float = 0.1
    longest_wait: float = 3.0
    attempts: float = math.inf
    retry_on: type[Exception] = Unavailable

    def pauses(self) -> Iterator[float]:
        """Yield the pause before each further attempt, for a caller that keeps the time itself."""
        state = tenacity.RetryCallState(tenacity.Retrying(), None, (), {})
        while True:
            yield tenacity.wait_random_exponential(multiplier=self.first_wait, max=self.longest_wait)(state)
            state.prepare_for_next_attempt()

    def retrying(self, *, answered_before: bool = False) -> tenacity.Retrying:
        backoff = tenacity.wait_random_exponential(multiplier=self.first_wait, max=self.longest_wait)

        def wait(state: RetryCallState) -> float:
            error = state.outcome and state.outcome.exception()
            return max(backoff(state), error.pause if isinstance(error, Throttled) else 0)

        def stop(state: RetryCallState) -> bool:
            absent = isinstance(state.outcome and state.outcome.exception(), Unreachable) and not answered_before
            limit = self.unreachable if absent else self.failing
            seconds = (state.seconds_since_start or 0) + state.upcoming_sleep
            return state.attempt_number >= self.attempts or seconds >= limit

        retry = tenacity.retry_if_exception_type(self.retry_on)
        return tenacity.Retrying(retry=retry, wait=wait, stop=stop, retry_error_callback=_give_up)


def resuming(
    read_from: Callable[[int], Generator[P, None, None]], retry: Callable[[Callable[[], Any]], Any]
) -> Generator[P, None, None]:
    """Yield a stream that goes on where it broke off. `read_from` is given the count of bytes that have arrived.

    `retry` starts afresh after each attempt that brings a byte, so a long stream outlasts any number of breaks.
    """
    done = 0

    def begin() -> tuple[P | None, Generator[P, None, None]]:
        pieces = read_from(done)
        return next(pieces, None), pieces

    while True:
        piece, pieces = retry(begin)
        with contextlib.closing(pieces), contextlib.suppress(Unavailable):
            while piece:
                done += len(piece)
                yield piece
                piece = next(pieces, None)
            return


def _give_up(state: RetryCallState) -> NoReturn:
    error = state.outcome and state.outcome.exception()
    assert error
    if not isinstance(error, Unavailable):
        raise error
    effort = f"{state.attempt_number} attempts in {state.seconds_since_start:.0f} s"
    raise type(error)(f"{error} (gave up after {effort})") from error
