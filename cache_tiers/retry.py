"""The one policy for trying again: jittered back-off on `Unavailable`, for a bounded time without progress."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

import tenacity

from cache_tiers.errors import Unavailable
from cache_tiers.stores.base import Unreachable


@dataclass(frozen=True)
class Patience:
    """In seconds. A peer that has never answered gets less time than one that throttles or breaks off."""

    failing: float = 60.0
    unreachable: float = 6.0
    first_wait: float = 0.1
    longest_wait: float = 3.0

    def pauses(self) -> Iterator[float]:
        """Yield the pause before each further attempt, for a caller that keeps the time itself."""
        state = tenacity.RetryCallState(tenacity.Retrying(), None, (), {})
        while True:
            yield tenacity.wait_random_exponential(multiplier=self.first_wait, max=self.longest_wait)(state)
            state.prepare_for_next_attempt()

    def retrying(self, *, answered_before: bool = False) -> tenacity.Retrying:
        started = time.monotonic()

        def failure(state: tenacity.RetryCallState) -> BaseException | None:
            return state.outcome.exception() if state.outcome else None

        def spent(state: tenacity.RetryCallState) -> bool:
            absent = isinstance(failure(state), Unreachable) and not answered_before
            limit = self.unreachable if absent else self.failing
            return time.monotonic() - started + state.upcoming_sleep >= limit

        def give_up(state: tenacity.RetryCallState) -> NoReturn:
            error = failure(state)
            kind = type(error) if isinstance(error, Unavailable) else Unavailable
            seconds = time.monotonic() - started
            raise kind(f"{error} (gave up after {state.attempt_number} attempts in {seconds:.0f} s)") from error

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Unavailable),
            wait=tenacity.wait_random_exponential(multiplier=self.first_wait, max=self.longest_wait),
            stop=spent,
            retry_error_callback=give_up,
        )
