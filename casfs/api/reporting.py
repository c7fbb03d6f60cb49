"""How the Python API reports what the commands would print."""

import contextlib
import logging
from collections.abc import Iterator

from cache_tiers.errors import Denied, Error

warn = logging.getLogger("casfs").warning


@contextlib.contextmanager
def as_errors() -> Iterator[None]:
    """Raise the operating system's failures as `Error`, so that callers need catch only that."""
    try:
        yield
    except OSError as error:
        raise (Denied if isinstance(error, PermissionError) else Error)(str(error)) from error
