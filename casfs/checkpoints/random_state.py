"""The random generators of native libraries: those that casfs makes reseed after a restore, and those it cannot.

Good libraries reseed by themselves in the child of a fork. casfs leaves the traces of a fork in the saved memory, so
the first draw after a restore reseeds, and no code has to run in the process beforehand.
"""

import contextlib
import mmap
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from casfs.checkpoints.agents import lacks_agent
from casfs.checkpoints.processes import ProcessInfo

_CANNOT_RESEED = {
    r"libgnutls\b": "GnuTLS",
    r"libgcrypt\b": "Libgcrypt",
    r"libfreebl(priv)?3\b": "NSS",
    r"libmbedcrypto\b": "Mbed TLS",
    r"libwolfssl\b": "wolfSSL",
    r"libcrypto(-\w+)?\.so\.(0|10$|1\.0|1\.1\.0)": "an OpenSSL before 1.1.1",
    r"libjvm\.so": "Java",
    r"bun$": "Bun",
    r"deno$": "Deno",
}

# OpenSSL's generator is known by the limits in its structure, which the standard for it (AES-256 CTR_DRBG) fixes.
# They begin with its strength, its largest request, and its least and greatest entropy.
_OPENSSL_LIMITS = struct.pack("=QQ", 1 << 16, 32)
_STRENGTH = struct.pack("=I", 256)
_GREATEST_LENGTHS = (struct.pack("=Q", 0x7FFFFFFF), struct.pack("=Q", 0x7FFFFFF0))
_AES_256_CTR = struct.pack("=I", 906)
_WIPED_ON_FORK = re.compile(r"^(\w+)-(\w+) .*\n(?:[A-Z].*\n)*?VmFlags:.* wf\b", re.MULTILINE)


def find_shared_state(processes: list[ProcessInfo]) -> Iterator[str]:
    """Name each generator that every replica would share."""
    for process in processes:
        if why := lacks_agent(process):
            yield f"the random generators of {process} cannot be reseeded, as {why}"
        for name in sorted(PurePosixPath(path).name for path in process.mapped_paths):
            for pattern, library in _CANNOT_RESEED.items():
                if re.match(pattern, name):
                    yield f"{process} has loaded {library} ({name}), whose random generator casfs cannot reseed"


def mark_openssl_as_forked(pages: Path) -> None:
    """Clear the process ID in each of OpenSSL's generators in a file of saved memory, however OpenSSL was linked."""
    if not pages.stat().st_size:
        return
    with pages.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        place = 0
        while (place := memory.find(_OPENSSL_LIMITS, place + 1)) >= 0:
            if (field := _fork_id_field(memory, place)) is not None:
                memory[field : field + 4] = bytes(4)


def _fork_id_field(memory: mmap.mmap, limits: int) -> int | None:
    if limits % 8 or limits < 40 or memory[limits + 16 : limits + 24] not in _GREATEST_LENGTHS:
        return None
    if memory[limits - 8 : limits - 4] != _STRENGTH:
        return None
    # In 1.1.1, the cipher's number comes before the ID and two pointers come after it. In 3, only flags lie between.
    return limits - 36 if memory[limits - 40 : limits - 36] == _AES_256_CTR else limits - 16


def wipe_as_on_fork(pid: int) -> None:
    """Clear what a paused process has marked MADV_WIPEONFORK, which is how BoringSSL and AWS-LC notice a fork."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for first, last in _WIPED_ON_FORK.findall(Path(f"/proc/{pid}/smaps").read_text(errors="replace")):
            # These libraries mark one page. A larger area holds data, which a process that runs on still needs.
            if (size := int(last, 16) - int(first, 16)) <= mmap.PAGESIZE:
                with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
                    os.pwrite(memory.fileno(), bytes(size), int(first, 16))
