"""Shows a long task's progress on standard error: a bar on a terminal, and in a log a line every few seconds."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from casfs.text import printable

_LOG_SECONDS = 3


def say(message: str) -> None:
    print(f"casfs: {printable(message)}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def showing_progress(what: str, shown: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Give the function to call with how much is done, and the total."""
    if shown and sys.stderr.isatty():
        from rich import console, markup, progress

        with progress.Progress(console=console.Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(markup.escape(printable(what)), total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    told = time.monotonic() - _LOG_SECONDS

    def tell(done: int, total: int) -> None:
        nonlocal told
        if shown and total and time.monotonic() >= told + _LOG_SECONDS:
            told = time.monotonic()
            say(f"{what}: {done / total:.0%}")

    yield tell
