"""How `casfs index` shows its progress: a bar on a terminal, and plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click

from casfs.cli.output import printable, size
from indexer.ingest.summary import Progress
from indexer.sources.base import Advance, Layer

_LOG_INTERVAL = 10.0


class LogProgress(Progress):
    def skipped(self, layer: Layer) -> None:
        _say(layer, "already in the store")

    @contextmanager
    def reading(self, layer: Layer) -> Iterator[Advance]:
        total = f" of {size(layer.size)}" if layer.size else ""
        started = said = time.monotonic()
        done = 0

        def advance(count: int) -> None:
            nonlocal done, said
            done += count
            if time.monotonic() - said >= _LOG_INTERVAL:
                said = time.monotonic()
                _say(layer, f"{size(done)}{total}")

        yield advance
        _say(layer, f"read {size(done)} in {time.monotonic() - started:.1f} s")


class BarProgress(LogProgress):
    @contextmanager
    def reading(self, layer: Layer) -> Iterator[Advance]:
        from rich import progress
        from rich.console import Console

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
        )
        started = time.monotonic()
        with progress.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=5) as bar:
            task = bar.add_task(printable(layer.label), total=layer.size or None)
            yield lambda count: bar.advance(task, count)
        _say(layer, f"read {size(bar.tasks[0].completed)} in {time.monotonic() - started:.1f} s")


def choose_progress() -> Progress:
    return BarProgress() if sys.stderr.isatty() else LogProgress()


def _say(layer: Layer, text: str) -> None:
    click.echo(f"{printable(layer.label)}: {text}", err=True)
