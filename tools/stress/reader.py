"""One reader, as a process of its own, since a failed read under mmap is a SIGBUS. It compares every byte that it gets.

A file's bytes follow from its name, so nothing is compared with a second copy that could share a fault.
"""

import contextlib
import ctypes
import mmap
import os
import random
import sys
import time
from pathlib import Path

from blake3 import blake3

_LONGEST_READ = 512 << 10
_LONGEST_RUN = 12 << 20
_AROUND = 64 << 10
_KEPT_OPEN = 4
_PAUSE = 0.02


class Score(ctypes.Structure):
    """Lies in a file that the reader and the run both map."""

    _fields_ = (
        ("reads", ctypes.c_uint64),
        ("bytes", ctypes.c_uint64),
        ("wrong", ctypes.c_uint64),
        ("errors", ctypes.c_uint64),
        ("longest", ctypes.c_double),
        ("stop", ctypes.c_bool),
    )


def map_score(path: Path) -> Score:
    with path.open("a+b") as file:
        file.truncate(ctypes.sizeof(Score))
        return Score.from_buffer(mmap.mmap(file.fileno(), 0))


def expected(name: str, offset: int, length: int) -> bytes:
    return blake3(name.encode()).digest(length, seek=offset)


class OpenFile:
    def __init__(self, path: Path) -> None:
        self.name = path.name
        self.file = path.open("rb", buffering=0)
        self.map = mmap.mmap(self.file.fileno(), 0, prot=mmap.PROT_READ)

    def is_right(self, offset: int, length: int, mapped: bool) -> bool:
        length = min(length, len(self.map) - offset)
        data = self.map[offset : offset + length] if mapped else os.pread(self.file.fileno(), length, offset)
        return data == expected(self.name, offset, length)

    def forget(self) -> None:
        """Drop its pages, or the page cache would soon answer every read."""
        self.map.madvise(mmap.MADV_DONTNEED)
        os.posix_fadvise(self.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        self.map.close()
        self.file.close()


def _check(score: Score, file: OpenFile, offset: int, length: int, mapped: bool) -> None:
    try:
        trouble = "" if file.is_right(offset, length, mapped) else "a wrong byte"
        score.wrong += bool(trouble)
        score.bytes += min(length, len(file.map) - offset)
    except OSError as error:
        trouble = str(error)
        score.errors += 1
    score.reads += 1
    if trouble:
        print(f"{file.file.name}: {trouble} in {length} bytes at {offset}", file=sys.stderr)


def _turn(score: Score, paths: list[Path], kept: list[OpenFile], dice: random.Random) -> None:
    """Read somewhere, half the time in a file that stays open and mapped."""
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        if dice.random() < 0.5:
            file = dice.choice(kept)
        else:
            file = stack.enter_context(contextlib.closing(OpenFile(dice.choice(paths))))
        offset, length, mapped = dice.randrange(len(file.map)), dice.randint(1, _LONGEST_READ), dice.random() < 0.5
        # In a large file, a run of reads starts a download.
        run = dice.randint(1, _LONGEST_RUN) if len(file.map) > _LONGEST_RUN else 1
        for start in range(offset, min(offset + run, len(file.map)), _LONGEST_READ):
            _check(score, file, start, _LONGEST_READ if run > 1 else length, mapped)
            score.longest, began = max(score.longest, time.monotonic() - began), time.monotonic()
        file.forget()


def _roam(score: Score, paths: list[Path], dice: random.Random) -> None:
    kept = [OpenFile(path) for path in dice.sample(paths, _KEPT_OPEN)]
    while not score.stop:
        _turn(score, paths, kept, dice)
        time.sleep(dice.uniform(0, 2 * _PAUSE))


def _follow_cues(score: Score, paths: list[Path], dice: random.Random) -> None:
    """Answer each line of input with an empty one, once it has been carried out.

    An empty line asks for a turn, `NAME OFFSET` for a read of that place, and `close` for every file to be closed.
    """
    kept: list[OpenFile] = []
    for line in sys.stdin:
        match line.split():
            case ["close"]:
                while kept:
                    kept.pop().close()
            case [name, offset]:
                with contextlib.closing(OpenFile(paths[0].with_name(name))) as file:
                    file.forget()
                    _check(score, file, max(int(offset) - _AROUND, 0), 2 * _AROUND, dice.random() < 0.5)
            case _:
                kept = kept or [OpenFile(path) for path in dice.sample(paths, _KEPT_OPEN)]
                _turn(score, paths, kept, dice)
        print(flush=True)


def _sweep(score: Score, paths: list[Path], dice: random.Random) -> None:
    for path in paths:
        with contextlib.closing(OpenFile(path)) as file:
            mapped = dice.random() < 0.5
            for offset in range(0, len(file.map), _LONGEST_READ):
                _check(score, file, offset, _LONGEST_READ, mapped)


def main(how: str, score_path: str, seed: str, *paths: str) -> None:
    walk = {"roam": _roam, "sweep": _sweep, "cued": _follow_cues}[how]
    walk(map_score(Path(score_path)), list(map(Path, paths)), random.Random(seed))


if __name__ == "__main__":
    main(*sys.argv[1:])
