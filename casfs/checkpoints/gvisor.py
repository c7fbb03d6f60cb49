"""Where a sandbox that is saved differs from one that boots: its monotonic clock, and its lack of a network."""

import mmap
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from cache_tiers.errors import Unsupported
from casfs.checkpoints import varints
from casfs.checkpoints.sockets import format_address, plain

_FRAMINGS = (b"\0\0\0\1", b"")
"""What precedes each byte of an integer in the saved state. Some releases write every byte as a chunk of its own."""
_LAST_MOMENT = 2**62 - 1
"""In nanoseconds, in the year 2116: the latest that takes no more bytes than the present does."""
_TOLERANCE = 5 * 10**9
_FAILED_CONNECT = re.compile(r" X connect\(.*?Addr: ([\w.:]+), Port: (\d+).*errno=(\d+)")
_UNREACHABLE = ("101", "113")


def hold_monotonic_clock(state: Path, began: int, ended: int) -> None:
    """Edit a state that was saved between these times, in nanoseconds, so that its monotonic clock goes on from there.

    gVisor adds the time since the save to that clock, and servers such as gunicorn then take their workers for dead.
    It adds nothing if the save seems to lie in the future, and has no other use for the time of the save.
    """
    with state.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        found = [(span, framing) for framing in _FRAMINGS for span in _save_times(data, framing, began, ended)]
        if len(found) != 1:
            raise Unsupported("casfs cannot find the clock in what this runsc has saved: use --runtime runc")
        (start, end), framing = found[0]
        data[start:end] = b"".join(framing + bytes([byte]) for byte in varints.encode(_LAST_MOMENT << 1))


def _save_times(data: mmap.mmap, framing: bytes, began: int, ended: int) -> Iterator[tuple[int, int]]:
    """gVisor's timekeeper ends in three signed integers: the boot's time, the monotonic time and the real time."""

    def integer(count: bytes) -> bytes:
        return rb"%b\x01((?:%b[\x80-\xff]){%b}%b[\x00-\x7f])" % (framing, framing, count, framing)

    for match in re.finditer(integer(b"8") + integer(b"0,8") + integer(b"8"), data):
        step = len(framing) + 1
        boot, monotonic, real = (varints.decode(text[step - 1 :: step])[0] >> 1 for text in match.groups())
        if began <= real <= ended and abs(real - boot - monotonic) < _TOLERANCE:
            yield match.span(3)


def connection_log_flags(log: Path) -> list[str]:
    return ["--strace", "--strace-syscalls=connect", f"--debug-log={log}"]


def check_no_outgoing(log: Path, listening: Iterable[tuple[str, int]]) -> None:
    """Refuse a program that has tried to reach anything but itself: a boot would have let it, and no restore will."""
    own_ports = {port for _, port in listening}
    for host, port, error in _FAILED_CONNECT.findall(log.read_text(errors="replace")):
        address, number = plain((host, int(port)))
        # The C library connects to an address just to learn whether it has a route to it, with no port or with this.
        probe = number in (0, 0xFFFF)
        local = address.is_loopback or address.is_unspecified
        if not probe and (number not in own_ports and error == "111" if local else error in _UNREACHABLE):
            raise Unsupported(
                f"the container tried to connect to {format_address((host, number))}, and under runsc a container that"
                " is saved or restored has no outgoing connections: use --runtime runc"
            )
