"""Structured logs on standard error, as logfmt or JSON lines."""

import contextlib
import logging
import logging.handlers
import os
import queue
import shutil
from pathlib import Path

import structlog
import trio

from cache_tiers.tasks import blocking

_LONGEST = 4_000_000
_lines: queue.Queue[logging.LogRecord] = queue.Queue()


def configure_logs(form: str) -> None:
    # A thread writes the lines and swallows failures: a slow or full disk must not hold up the read that is logged.
    logging.basicConfig(format="%(message)s", level=logging.WARNING, handlers=[logging.handlers.QueueHandler(_lines)])
    logging.handlers.QueueListener(_lines, logging.StreamHandler()).start()
    logging.raiseExceptions = False
    logger = logging.getLogger("casfs")
    logger.setLevel(logging.INFO)
    logfmt = structlog.processors.LogfmtRenderer(key_order=["timestamp", "level", "event"])
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer() if form == "json" else logfmt,
        ],
        logger_factory=lambda *names: logger,
    )


def flush_logs() -> None:
    _lines.join()


async def keep_short(path: Path) -> None:
    """Rotate the log of a daemon that a command started. It is copied, since other processes have it open too."""
    while True:
        with contextlib.suppress(OSError):
            if path.stat().st_size > _LONGEST:
                with contextlib.suppress(OSError):
                    await blocking(shutil.copyfile, path, f"{path}.1")
                os.truncate(path, 0)
        await trio.sleep(60)
