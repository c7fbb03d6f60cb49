"""Bring the host's casfs service to a release and its settings, and go back to what ran before if that fails."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import structlog
import tenacity

from cache_tiers.errors import Error
from deploy.installer.host import Host
from deploy.installer.network import VARIABLES
from deploy.installer.plan import CONFIG, UNIT, Plan
from deploy.installer.releases import Releases

log = structlog.get_logger()

# Running containers and containerd's own records point into these.
_FIXED = ("cache-dir", "state-dir", "snapshotter-root")

Files = Mapping[str, bytes | None]


def _settings(files: Files) -> dict[str, Any]:
    try:
        return tomllib.loads((files[CONFIG] or b"").decode("utf-8-sig"))
    except ValueError as error:
        raise Error(f"{CONFIG} on the host is not TOML ({error}): correct or remove it") from error


def installed_settings(host: Host) -> dict[str, Any]:
    """The daemon's settings on the host. There are none before the first install."""
    return _settings({CONFIG: host.read(CONFIG)})


def write_files(host: Host, files: Files) -> None:
    for name, content in files.items():
        host.write(name, content, 0o644 if name == UNIT else 0o600)


def _activate(host: Host, plan: Plan, verb: str, timeout: float) -> None:
    host.run("systemctl", "daemon-reload")
    host.run("systemctl", "enable", "casfs.service")
    host.run("systemctl", verb, "casfs.service")
    answered = tenacity.Retrying(stop=tenacity.stop_after_delay(timeout), wait=tenacity.wait_fixed(0.5), reraise=True)
    answered(host.run, plan.casfs, "stats", "--json")


def check_store(host: Host, plan: Plan, timeout: float) -> None:
    """The daemon itself reads, as only it has all of its credentials and variables."""
    retrying = tenacity.Retrying(stop=tenacity.stop_after_delay(timeout), wait=tenacity.wait_fixed(2), reraise=True)
    try:
        retrying(host.run, plan.casfs, "daemon", "--check-store")
    except Error as error:
        raise Error(f"this node cannot read the store: {error}") from error


def install(host: Host, plan: Plan, release: Path, files: Files, timeout: float, needs_store: bool) -> None:
    """With `needs_store`, a new release or new settings stay only if the daemon can read the store with them."""
    active = host.is_active("casfs.service")
    releases = Releases(host, plan.prefix)
    previous, name = releases.current(), releases.add(release)
    before = {path: host.read(path) for path in files}
    # The mark outlives an installer that is killed between writing the files and telling the daemon.
    unfinished = f"{plan.prefix}/unfinished"
    interrupted = host.read(unfinished) is not None
    if active and previous == name and before == files and not interrupted:
        return

    old, new = _settings(before), _settings(files)
    if active and (moved := [key for key in _FIXED if old.get(key, new.get(key)) != new.get(key)]):
        raise Error(f"{moved[0]} cannot change under a running daemon: drain the node and uninstall casfs first")
    # A reload keeps the daemon's environment, and with it the variables that the files no longer set.
    same_environment = all(before[path] == files[path] for path in (UNIT, VARIABLES))
    verb = "reload" if active and same_environment and not interrupted else "restart"

    host.write(unfinished, b"")
    write_files(host, files)
    releases.switch(name)
    told = interrupted
    try:
        host.run(plan.casfs, "daemon", "--check")
        told = True
        _activate(host, plan, verb, timeout)
        if needs_store:
            check_store(host, plan, timeout)
    except Error as error:
        if previous is None or before[UNIT] is None:
            # With no release to go back to, a service that keeps failing would only delay containerd at each boot.
            host.run("systemctl", "disable", "--now", "casfs.service")
            write_files(host, before)
            outcome = "it is switched off"
        else:
            write_files(host, before)
            releases.switch(previous)
            if told:
                _activate(host, plan, "restart", timeout)
            outcome = f"the host is back at {previous} with its old settings"
        host.write(unfinished, None)
        raise Error(f"casfs {name} did not work, and {outcome}: {error}") from error
    host.write(unfinished, None)
    if previous != name:
        releases.prune(keep={previous, name})
    log.info("casfs is running", release=name, previous=previous, by=verb)
