"""Structured logs on standard error, as logfmt or JSON lines."""

import logging

import structlog


def configure_logs(form: str) -> None:
    # Through `logging`, which swallows a failed write: a full disk must not fail the read that was being logged.
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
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
