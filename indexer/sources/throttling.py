"""Waiting for a registry or a hub that is busy: as long as it says, or else with a back-off."""

import email.utils
import math
import re
from collections.abc import Callable, Mapping
from time import sleep, time
from typing import TypeVar

import humanfriendly

from cache_tiers.errors import Error, Unavailable
from cache_tiers.retry import RetryPolicy
from indexer.sources.base import Warn

T = TypeVar("T")

BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_BACK_OFF = RetryPolicy(failing=120, first_wait=1, longest_wait=16)
_MOST_STATED_SECONDS = 3600
"""The longest wait for one request. The hub's limits reset in five minutes, but Docker Hub's take six hours."""
_SILENT_SECONDS = 5
_SECONDS = r"(\d{1,12}(?:\.\d+)?)"
_EPOCH_FROM = 10**9


class Busy(Error):
    """An answer with one of the `BUSY_STATUSES`. It never leaves `wait_out`."""

    def __init__(self, host: str, status: int, headers: Mapping[str, str], warn: Warn) -> None:
        super().__init__(f"{host} answers {status}")
        self.advice = "log in for a higher rate limit, or wait" if status == 429 else "try again later"
        self.wait = stated_wait(status, headers)
        self.warn = warn


def wait_out(action: Callable[[], T]) -> T:
    pauses, stated, unstated = _BACK_OFF.pauses(), 0, 0.0
    while True:
        try:
            return action()
        except Busy as busy:
            if busy.wait:
                asked = f"{busy} and asks for a wait of {humanfriendly.format_timespan(busy.wait, max_units=2)}"
                if (stated := stated + busy.wait) > _MOST_STATED_SECONDS:
                    raise Unavailable(f"{asked}, and casfs waits for an hour at most: {busy.advice}") from None
                if busy.wait > _SILENT_SECONDS:
                    busy.warn(asked)
                sleep(busy.wait)
            elif unstated < _BACK_OFF.failing:
                sleep(pause := next(pauses))
                unstated += pause
            else:
                raise Unavailable(f"{busy}: {busy.advice} (gave up after {unstated:.0f} s)") from None


def stated_wait(status: int, headers: Mapping[str, str]) -> int:
    """Return the seconds that an answer asks for, or 0. Rate limit headers are on every answer, so they need a 429."""
    waits = [_seconds_until(headers.get("Retry-After", ""), headers)]
    if status == 429:
        waits += [_seconds_until(headers.get(name, ""), headers) for name in ("RateLimit-Reset", "X-RateLimit-Reset")]
        waits.append(_rate_limit(headers.get("RateLimit", "")))
    return math.ceil(max(0, *waits))


def _seconds_until(value: str, headers: Mapping[str, str]) -> float:
    """Read seconds, a Unix time or an HTTP date. A time is compared with the server's clock, since ours may differ."""
    moment = float(value) if re.fullmatch(_SECONDS, value.strip()) else _http_date(value) or 0
    return moment if moment < _EPOCH_FROM else moment - (_http_date(headers.get("Date", "")) or time())


def _http_date(value: str) -> float | None:
    try:
        return email.utils.parsedate_to_datetime(value).timestamp()
    except (ValueError, OverflowError):
        return None


def _rate_limit(value: str) -> float:
    """Read `"api";r=0;t=22`, which may list several quotas, or the earlier draft's `remaining=0, reset=22`."""
    quotas = [(quota, match) for quota in value.split(",") if (match := re.search(rf"\b(?:t|reset)={_SECONDS}", quota))]
    used_up = [float(match[1]) for quota, match in quotas if re.search(r"\br=0\b", quota)]
    return max(used_up) if used_up else min((float(match[1]) for _, match in quotas), default=0)
