import pytest

from cache_tiers.errors import Damaged, Error, NotFound, Unavailable
from cache_tiers.retry import RetryPolicy


def test_a_call_is_retried_on_the_chosen_errors_and_the_last_one_is_raised():
    failures, retries = [NotFound("last"), Damaged(), Unavailable()], []

    def attempt():
        raise failures.pop()

    retrying = RetryPolicy(first_wait=0, attempts=3, retry_on=Error).retrying().copy(before_sleep=retries.append)
    with pytest.raises(NotFound, match=r"^last$"):
        retrying(attempt)
    assert len(retries) == 2
