"""How a command that writes to a store ends on a signal."""

import os
import signal
import sys
import threading
from typing import NoReturn


def stop_promptly() -> None:
    """On SIGINT or SIGTERM, exit within a second, without waiting for uploads. Being killed never damages a store."""
    signal.signal(signal.SIGINT, _stop)
    signal.signal(signal.SIGTERM, _stop)


def _stop(number: int, frame: object) -> NoReturn:
    deadline = threading.Timer(1, os._exit, [128 + number])
    deadline.daemon = True
    deadline.start()
    sys.exit(128 + number)
