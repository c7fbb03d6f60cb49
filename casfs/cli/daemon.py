"""`casfs daemon` and `casfs shutdown`."""

import contextlib
import fcntl
import importlib.util
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from cache_tiers.errors import Error, Unavailable
from casfs import settings
from casfs.cache_layout import CacheLayout, find_state, nearest_existing
from casfs.cli.options import Duration, Size, cache_dir_option, store_option
from casfs.cli.output import complain
from casfs.control.client import Client, NoDaemon
from casfs.control.operations import Operations
from casfs.daemon import systemd
from casfs.daemon.config import RELOADING, WARM_CONNECTIONS, Config
from casfs.snapshotter import DEFAULT_ROOT
from indexer.format import keys

_MIN_CACHE = 1_000_000


class _Timeout(Duration):
    examples = f"{Duration.examples}, or `never`"

    def seconds(self, text: str) -> float | None:
        return math.inf if text == "never" else super().seconds(text)


class _WithFile(click.Command):
    """Takes defaults from the TOML file, and refuses a key that is no option."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        values = settings.from_file()
        known = {option.name for option in self.params} - {"reload", "check", "check_store"}
        known |= {"state_dir", "trust", "checkpoint_key"}
        for key, value in values.items():
            if key not in known or (isinstance(value, list | dict) and key != "trust"):
                names = ", ".join(sorted(str(name).replace("_", "-") for name in known))
                raise Error(f"{settings.config_path()} sets {key!r}, but can only give a plain value to: {names}")
        for option in self.params:
            if isinstance(values.get(str(option.name)), bool) and isinstance(option.type, click.IntRange):
                raise Error(f"{option.opts[0][2:]} in {settings.config_path()} takes a number, not true or false")
        ctx.default_map = {key: value if isinstance(value, bool) else str(value) for key, value in values.items()}
        try:
            return super().parse_args(ctx, args)
        except click.BadParameter as error:
            name = error.param and error.param.name
            if name and ctx.get_parameter_source(name) is click.core.ParameterSource.DEFAULT_MAP:
                raise Error(f"{name.replace('_', '-')} in {settings.config_path()}: {error.message}") from None
            raise


def _setting(*names: str, **details: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    variable = "CASFS_" + names[0].partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return click.option(*names, envvar=variable, show_envvar=True, **details)


@click.command(cls=_WithFile)
@_setting(
    "--listen",
    metavar="[HOST:]PORT",
    help="Serve /stats, /metrics, /healthz and a status page. HOST is 127.0.0.1 by default.",
)
@_setting("--cache-size", type=Size(), default="50G", show_default=True, help="The most disk that the cache takes.")
@_setting(
    "--min-free",
    type=Size(),
    help="Space to leave free on the cache's file system. Default: 20% of it; without a kubelet, at most 20G.",
)
@_setting("--memory-size", type=Size(), default="256M", show_default=True, help="The size of the memory tier.")
@_setting(
    "--read-timeout",
    type=_Timeout(),
    default="5m",
    show_default=True,
    help="How long a read keeps trying the store before it fails with EIO, or `never`.",
)
@_setting(
    "--warm-connections",
    metavar="N",
    type=click.IntRange(0, 64),
    default=WARM_CONNECTIONS,
    show_default=True,
    help="Connections to keep open to the store. Each costs one small request every 15 seconds.",
)
@_setting(
    "--shared-cache", metavar="URL", help="A Valkey or Redis cache that nodes share: redis://HOST or rediss://HOST."
)
@_setting(
    "--snapshotter", metavar="SOCKET", type=click.Path(resolve_path=True), help="Serve containerd on this socket."
)
@_setting(
    "--snapshotter-root",
    metavar="DIR",
    type=click.Path(resolve_path=True, readable=False),
    default=str(DEFAULT_ROOT),
    help="Where snapshots are kept. Default: under containerd's root.",
)
@_setting("--lazy/--no-lazy", default=True, help="With --no-lazy, containerd pulls every new layer as usual.")
@_setting(
    "--csi",
    metavar="KUBELET_DIR",
    type=click.Path(resolve_path=True, readable=False),
    help="Serve pods' volumes to the kubelet that has this root directory, usually /var/lib/kubelet.",
)
@_setting(
    "--csi-allow",
    metavar="NAMESPACE=NAME,...",
    help="More names that pods may mount, besides those under their namespace and public/: team-a=shared/,*=models/.",
)
@_setting(
    "--save-checkpoints", is_flag=True, help="Save pods that ask for it. The node must be able to write the store."
)
@_setting(
    "--learn/--no-learn", default=False, help="Publish what containers read as they start, for other nodes to prefetch."
)
@_setting("--log-format", type=click.Choice(["text", "json"]), default="text", show_default=True)
@store_option
@cache_dir_option
@click.option("--reload", is_flag=True, help="Have the running daemon load new code and settings. Mounts carry on.")
@click.option("--check", is_flag=True, help="Check the settings and the installation, and start nothing.")
@click.option("--check-store", is_flag=True, help="Have the running daemon read from the store. Fail if it cannot.")
def daemon(cache_dir: Path, reload: bool, check: bool, check_store: bool, **options: Any) -> None:
    """Run a cache's daemon in the foreground. `casfs mount` starts one in the background when none runs.

    Each setting can also be in /etc/casfs/config.toml (without root: ~/.config/casfs/config.toml), or in the file
    that CASFS_CONFIG names. The store is the one for pods: other requests name their own. Credentials are always the
    daemon's.

    Writable layers, pins and mounts are kept in a state directory, by default the cache's path with `-state` added. To
    choose another, set `state-dir` in that file, or CASFS_STATE_DIR for every command.
    """
    if check_store:
        if reload or check:
            raise click.UsageError("--check-store goes with neither --reload nor --check: run one after the other")
        return Client(cache_dir, start=False, timeout=60).ask(Operations.check_store, store=options["store"])
    if reload:
        _refuse_options(options, check)
        return _reload(Client(cache_dir, start=False, timeout=1))
    from casfs.daemon.supervisor import supervise

    keys.become_node()
    config = Config(cache_dir=str(cache_dir), **options)
    _check(config)
    # When mounts are waiting for this start, the daemon goes on without what is optional.
    if check or not systemd.has_stored_descriptors():
        _check_optional(config)
    if not check:
        sys.exit(supervise(config))
    from casfs.daemon import server  # noqa: F401
    from casfs.node.node import open_shared

    open_shared(config.shared_cache)
    layout = CacheLayout(cache_dir, find_state(cache_dir))
    if CacheLayout(cache_dir).needs_upgrade:
        _check_upgrade(layout)
    click.echo(f"{cache_dir}\n{layout.state}" if RELOADING in os.environ else cache_dir)


def _check_upgrade(layout: CacheLayout) -> None:
    """A running daemon must learn before it is replaced that its state cannot be moved."""
    with contextlib.suppress(NoDaemon, TimeoutError, Unavailable):
        if "failures" not in Client(layout.root, start=False, timeout=2).ask(Operations.ping):
            raise Error(
                "the running daemon is more than one release old, and cannot be upgraded live: "
                "stop its containers, run `casfs shutdown`, and start this release"
            )
    if not os.access(layout.root, os.W_OK):
        raise Error(f"cannot move the state out of the cache {layout.root}, which is read-only")
    layout.check()
    if not os.access(nearest_existing(layout.state), os.W_OK):
        raise Error(f"cannot make the state directory {layout.state}: set `state-dir` to a place that can be written")


def _check(config: Config) -> None:
    from casfs.support import fuse_obstacle

    if obstacle := fuse_obstacle():
        raise Error(obstacle)
    if config.cache_size < _MIN_CACHE:
        raise Error(f"a cache of {config.cache_size} bytes is too small: give --cache-size a unit, as in 50G")


def _check_optional(config: Config) -> None:
    from casfs.csi.access import Access
    from casfs.daemon.descriptors import split_address

    keys.trusted_keys()  # Raises if they cannot be read.
    cache = Path(config.cache_dir)
    if (state := settings.state_dir(cache)) and state != (found := find_state(cache)):
        raise Error(f"the state of {cache} is in {found}: run `casfs shutdown`, and move that to {state}")
    if config.listen:
        split_address(config.listen)
    if (config.snapshotter or config.csi) and os.geteuid() != 0:
        raise Error(f"--{'csi' if config.csi else 'snapshotter'} needs root")
    if config.csi and not os.path.isdir(config.csi):
        raise Error(f"there is no directory {config.csi}: give --csi the kubelet's root directory")
    Access(config.csi_allow)
    for wanted, module, option, extra in (
        (config.snapshotter, "grpc", "snapshotter", "snapshotter"),
        (config.csi, "grpc", "csi", "snapshotter"),
        (config.shared_cache, "redis", "shared-cache", "shared-cache"),
    ):
        if wanted and importlib.util.find_spec(module) is None:
            raise Error(f"--{option} needs an extra: in the casfs checkout, run `pip install '.[{extra}]'`")


def _refuse_options(options: dict[str, Any], check: bool) -> None:
    """A reload runs the daemon's own command line again, so options given here would be silently ignored."""
    context = click.get_current_context()
    if check:
        raise click.UsageError("--check does not go with --reload, which checks the settings itself")
    for name in options.keys() - {"store"}:
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            key = name.replace("_", "-")
            raise Error(f"--reload cannot pass on --{key}: set `{key}` in the daemon's config.toml, and then reload")


def _read_pid_file(layout: CacheLayout) -> int | None:
    with contextlib.suppress(FileNotFoundError, ValueError):
        layout.check_owner()
        pid = int(layout.pid.read_text())
        # The pid may have been reused, so check that the process has the daemon's lock open.
        if any(os.path.realpath(link) == str(layout.lock) for link in Path(f"/proc/{pid}/fd").iterdir()):
            return pid
    return None


def _supervisor_pid(layout: CacheLayout) -> int:
    """Read it from the pid file, since a reload must also work when no serving process can start."""
    if pid := _read_pid_file(layout):
        return pid
    with contextlib.suppress(TimeoutError):
        Client(layout.root, start=False, timeout=1).ask(Operations.ping)
    raise Error("the daemon's supervisor has died, so it cannot reload: run `casfs shutdown` when you can")


def _reload(client: Client) -> None:
    supervisor = _supervisor_pid(client.layout)
    asked, deadline = time.time(), time.monotonic() + 120
    client.layout.reload_error.unlink(missing_ok=True)
    os.kill(supervisor, signal.SIGHUP)
    while time.monotonic() < deadline:
        now = None
        with contextlib.suppress(TimeoutError, Unavailable):
            now = client.ask(Operations.ping)
        if (failure := client.layout.reload_error).exists():
            time.sleep(0.05)
            raise Error(failure.read_text() or "the daemon was not reloaded: see its log")
        if now and now["started"] > asked:
            return complain(f"reloaded: the daemon is now casfs {now['version']}")
        time.sleep(0.05)
    raise Error("the daemon did not reload within 2 minutes: see its log")


@click.command()
@click.option("--force", is_flag=True, help="Unmount everything first. Containers that use the mounts fail.")
@cache_dir_option
def shutdown(cache_dir: Path, force: bool) -> None:
    """Stop this cache's daemon. Refuses while images are mounted, unless --force. Writable layers are kept."""
    client = Client(cache_dir, start=False)
    try:
        client.ask(Operations.shutdown, force=force)
    except NoDaemon:
        # Only a daemon knows how to clear the mounts that a killed one left.
        if not client.layout.pid.exists():
            return complain(f"no daemon is running for the cache {cache_dir}")
        if client.layout.is_supervised() and not force:
            raise Error(
                "the service has stopped, and its mounts are waiting for it: to end them, add --force"
            ) from None
        client.layout.set_supervised(False)
        client = Client(cache_dir)
        client.ask(Operations.shutdown, force=force)
    deadline = time.monotonic() + 60
    with client.layout.lock.open() as lock:
        while time.monotonic() < deadline:
            try:
                return fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.01)
    raise Error(f"the daemon has not stopped after a minute: see {client.layout.log}")
