"""A crowd of readers, and the sum of what they found."""

import contextlib
import select
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from tools.bench.results import MB, Result
from tools.servers import wait_until
from tools.stress import reader

READERS = 16
HANG_SECONDS = 60


class Readers:
    """They take the mounts in turn. With `sweep` they share out the files, read each once and end."""

    def __init__(self, directory: Path, mounts: Sequence[Path], seed: int, sweep: bool = False) -> None:
        self._start(directory, mounts, seed, "sweep" if sweep else "roam", READERS)

    def _start(self, directory: Path, mounts: Sequence[Path], seed: int, how: str, count: int) -> None:
        names = sorted(path.name for path in mounts[0].iterdir())
        directory.mkdir(exist_ok=True)
        self._scores = []
        self._processes = []
        for number in range(count):
            path = directory / f"score{number}"
            path.unlink(missing_ok=True)
            self._scores.append(reader.map_score(path))
            own = names[number::count] if how == "sweep" else names
            arguments = [how, path, f"{seed} {number}", *(mounts[number % len(mounts)] / name for name in own)]
            command = [sys.executable, "-P", reader.__file__, *map(str, arguments)]
            pipe = subprocess.PIPE if how == "cued" else None
            self._processes.append(subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=2)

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
            HANG_SECONDS,
        )

    def finish(self, result: Result) -> None:
        for score in self._scores:
            score.stop = True
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: not self.running, "the readers to end", HANG_SECONDS)
        died = sum(bool(process.poll()) for process in self._processes)
        result.figure("read and checked", [sum(score.bytes for score in self._scores) / MB], "MB")
        result.figure("reads with a wrong byte", [sum(score.wrong for score in self._scores)], at_most=0)
        result.figure("reader errors", [sum(score.errors for score in self._scores) + died], at_most=0)
        result.figure("readers that hung", [self.running], at_most=0)


class CuedReaders(Readers):
    """One for each mount. They read only when asked to, so a run's cost follows its upsets and not its length."""

    def __init__(self, directory: Path, mounts: Sequence[Path], seed: int) -> None:
        self._start(directory, mounts, seed, "cued", len(mounts))

    @property
    def failed(self) -> bool:
        return self.running < len(self._processes) or any(score.wrong or score.errors for score in self._scores)

    @contextlib.contextmanager
    def reading(self, turns: int, name: str = "", offset: int = 0) -> Iterator[None]:
        """They take this many turns, at that place if it is given, while the block runs. A hang raises afterwards."""
        self._cue((f"{name} {offset}\n" if name else "\n") * turns)
        yield
        self._await(turns)

    def close_files(self) -> None:
        self._cue("close\n")
        self._await(1)

    def finish(self, result: Result) -> None:
        for process in self._processes:
            assert process.stdin
            process.stdin.close()
            process.stdin = None
        super().finish(result)

    def _cue(self, lines: str) -> None:
        for process in self._processes:
            assert process.stdin
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(lines.encode())

    def _await(self, turns: int) -> None:
        for process in self._processes * turns:
            assert process.stdout
            if not select.select([process.stdout], [], [], HANG_SECONDS)[0]:
                raise TimeoutError("a reader hangs")
            process.stdout.read(1)
