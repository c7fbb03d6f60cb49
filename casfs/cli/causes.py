"""The word by which `--json` names the cause of a failure. Scripts act on these, so none is ever renamed."""

import click

from cache_tiers.errors import Damaged, Denied, NotFound, Unavailable, Unsupported
from cache_tiers.stores.base import NoStore
from casfs.control.client import NoDaemon

# The first match is used, so subclasses come first.
_CAUSES: dict[type[Exception], str] = {
    click.UsageError: "usage",
    NoStore: "store_missing",
    NoDaemon: "no_daemon",
    NotFound: "not_found",
    Denied: "denied",
    PermissionError: "denied",
    Unavailable: "unreachable",
    Damaged: "damaged",
    Unsupported: "unsupported",
}


def cause_of(error: Exception) -> str:
    return next((word for kind, word in _CAUSES.items() if isinstance(error, kind)), "failed")
