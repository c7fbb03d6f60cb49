"""A crowd of readers, and the sum of what they found."""

import contextlib
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tools.bench.results import MB, Result
from tools.servers import wait_until
from tools.stress import reader

READERS = 16
_HANG_SECONDS = 60


class Readers(contextlib.AbstractContextManager["Readers"]):
    """They take the mounts in turn. With `sweep` they share out the files, read each once and end."""

    def __init__(self, directory: Path, mounts: Sequence[Path], seed: int, sweep: bool = False) -> None:
        names = sorted(path.name for path in mounts[0].iterdir())
        self._scores = []
        self._processes = []
        for number in range(READERS):
            path = directory / f"score{number}"
            path.unlink(missing_ok=True)
            self._scores.append(reader.map_score(path))
            files = [mounts[number % len(mounts)] / name for name in (names[number::READERS] if sweep else names)]
            arguments = ["sweep" if sweep else "roam", path, f"{seed} {number}", *files]
            self._processes.append(subprocess.Popen([sys.executable, "-P", reader.__file__, *map(str, arguments)]))

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)

    @property
    def running(self) -> int:
        return sum(process.poll() is None for process in self._processes)

    @property
    def longest(self) -> float:
        """The longest that opening a file, reading up to 512 KiB and checking it has taken."""
        return float(max(score.longest for score in self._scores))

    def await_progress(self) -> None:
        """Return once each living reader has finished another read. A hang raises `TimeoutError`."""
        marks = [(each, score, score.reads) for each, score in zip(self._processes, self._scores, strict=True)]
        wait_until(
            lambda: all(score.reads > reads or each.poll() is not None for each, score, reads in marks),
            "a reader that hangs",
            _HANG_SECONDS,
        )

    def finish(self, result: Result) -> None:
        for score in self._scores:
            score.stop = True
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: not self.running, "the readers to end", _HANG_SECONDS)
        died = sum(bool(process.poll()) for process in self._processes)
        result.figure("read and checked", [sum(score.bytes for score in self._scores) / MB], "MB")
        result.figure("reads with a wrong byte", [sum(score.wrong for score in self._scores)], at_most=0)
        result.figure("reader errors", [sum(score.errors for score in self._scores) + died], at_most=0)
        result.figure("readers that hung", [self.running], at_most=0)
