"""The commands that the jobs run in the reference images."""

Command = tuple[str, ...]


def python(code: str) -> Command:
    return ("python3", "-c", code)


def _read_files(condition: str) -> Command:
    return ("sh", "-c", f"find / -xdev -type f {condition} -exec cat {{}} + >/dev/null")


TORCH = python("import torch; torch.ones(3).sum()")
PANDAS = python("import pandas; pandas.DataFrame({'a': [1, 1, 2]}).groupby('a').size()")
SCIPY = python("import scipy.optimize, scipy.stats; scipy.stats.norm.cdf(1)")
STANDARD_LIBRARY = python("import asyncio, http.server, sqlite3, ssl, unittest, xml.etree.ElementTree")
COMPILE = (
    "sh",
    "-c",
    "printf '#include <iostream>\\n#include <regex>\\nint main() { std::cout << 1; }'"
    " | TMPDIR=/dev/shm g++ -x c++ - -o /dev/shm/a",
)
READ_ALL = _read_files("")
READ_SMALL = _read_files("-size -65k")
