"""Measures the CPU time for which Python processes hold the GIL.

A sampling profiler would also count the time for which the holder waits for a core, which is long on a busy machine.
"""

import sys
from pathlib import Path

from tools.bench.commands import run


class GilMeter:
    """Counts for every Python process that has `env` in its environment."""

    def __init__(self, directory: Path) -> None:
        library, self._total = directory / "gil.so", directory / "gil-nanoseconds"
        run("gcc", "-O2", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c"), "-ldl")
        self._total.write_bytes(bytes(8))
        self.env = {"LD_PRELOAD": str(library), "GIL_METER": str(self._total)}

    def seconds(self) -> float:
        if not (nanoseconds := int.from_bytes(self._total.read_bytes(), sys.byteorder)):
            raise RuntimeError("no process has reported holding the GIL: gil.c does not fit this Python")
        return nanoseconds / 1e9
