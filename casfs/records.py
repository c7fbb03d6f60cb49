"""The daemon's own small files, each replaced whole so that a killed process leaves the old one or the new."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import structlog

from cache_tiers.errors import Damaged
from cache_tiers.formats import Format

T = TypeVar("T")

log = structlog.get_logger()


def save(path: Path, form: Format[T], value: T, *, durable: bool = False) -> None:
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        file.write(form.encode(value))
        if durable:
            file.flush()
            os.fsync(file.fileno())
    partial.rename(path)


def load_all(paths: Iterable[Path], form: Format[T]) -> Iterator[T]:
    for path in sorted(paths):
        try:
            yield form.decode(path.read_bytes(), str(path))
        except (Damaged, FileNotFoundError) as error:
            log.warning("passed over a record", error=str(error))
