"""What the user can say about a source, besides its name."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

Warn = Callable[[str], None]


@dataclass(frozen=True)
class SourceOptions:
    platform: str | None = None
    all_platforms: bool = False
    plain_http: bool = False
    ca_file: Path | None = None
    auth_file: Path | None = None
    warn: Warn = lambda message: None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    dereference: bool = False
    store: str | None = None
    """Where the image goes. A folder must not hold it, or lead to it."""
