"""Running a command for its time, its output or its peak of memory."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import psutil

from tools.bench.results import MB

CASFS = [sys.executable, "-m", "casfs"]
_TIME_LIMIT = 1800


class Done(NamedTuple):
    seconds: float
    output: str
    cpu: float
    """Core-seconds that the whole machine was busy meanwhile, so with the share of servers and the kernel."""


def busy_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


def run(*command: object, env: Mapping[str, str] | None = None) -> Done:
    """Time a command whole. One that fails has no time worth reporting, so that raises."""
    words = [str(word) for word in command]
    environment = {**os.environ, **(env or {})}
    busy, started = busy_seconds(), time.perf_counter()
    done = subprocess.run(words, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIME_LIMIT)
    seconds = time.perf_counter() - started
    if done.returncode:
        complaint = done.stderr.decode(errors="replace")[-3000:]
        raise RuntimeError(f"`{shlex.join(words)}` exited with {done.returncode}:\n{complaint}")
    return Done(seconds, done.stdout.decode(), busy_seconds() - busy)


def peaks_by_pid(processes: Iterable[psutil.Process]) -> dict[int, float]:
    """Return the most resident memory, in MB, that each process has had."""
    peaks = {}
    for process in processes:
        with contextlib.suppress(OSError):
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peaks[process.pid] = int(found[1]) * 1024 / MB
    return peaks


def run_for_peak(*command: object, env: Mapping[str, str] | None = None) -> tuple[Done, float]:
    """Also return the sum of the peaks of the command's processes, in MB, which are read ten times a second."""
    benchmark = psutil.Process()
    others = set(benchmark.children(recursive=True))
    peaks: dict[int, float] = {}
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run, *command, env=env)
        while not wait([future], timeout=0.1).done:
            peaks |= peaks_by_pid(set(benchmark.children(recursive=True)) - others)
    return future.result(), sum(peaks.values())
