"""The `casfs-host` command."""

import shutil
import signal
import sys
import threading
import time
import tomllib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import click
import structlog
from msgspec.structs import replace

from cache_tiers.errors import Error
from casfs.cache_layout import EVENTS
from casfs.cli.output import complain
from casfs.snapshotter import DEFAULT_ROOT
from deploy.installer import api_server, network, runtime, service
from deploy.installer.containerd import Containerd
from deploy.installer.distributions import Distribution, find_distribution
from deploy.installer.driver_pod import DriverPod
from deploy.installer.events import keep_posting_events
from deploy.installer.host import Host
from deploy.installer.plan import (
    AWS_CONFIG,
    CHECKPOINT_KEY_FILE,
    CONFIG,
    DEFAULT_PREFIX,
    UNIT,
    ContainerdPlan,
    Csi,
    Plan,
    daemon_settings,
    host_files,
    parse_plan,
)
from deploy.installer.secrets import read_secrets
from deploy.installer.taint import remove_taint
from deploy.installer.warm import keep_warm

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
root_option = click.option("--root", type=_FOLDER, required=True, help="The host's /. In a pod: /proc/1/root.")
config_option = click.option("--containerd-config", default=ContainerdPlan().config)
release_option = click.option(
    "--release", envvar="CASFS_HOST_RELEASE", type=_FOLDER, required=True, help="By default, this one."
)
credentials_option = click.option(
    "--credentials", type=_FOLDER, help="A folder with one file for each key, as a mounted Secret is."
)
address_option = click.option("--node-ip", envvar="CASFS_HOST_IP", default="", help="The address for exposed metrics.")
_TIMEOUT = 30

log = structlog.get_logger()


def _fit_to_kubelet(host: Host, plan: Plan) -> Plan:
    """A kubelet that keeps its files in an unusual place should not cost the node its lazy pulls."""
    if plan.csi.only:
        raise Error("a plan with csi.only installs nothing: it is for the chart's driver pod")
    if not plan.csi.enabled or host.path(plan.csi.kubelet_dir).is_dir():
        return plan
    if plan.csi.kubelet_dir != Csi().kubelet_dir:
        raise Error(f"this node has no {plan.csi.kubelet_dir}: set csi.kubeletDir to the kubelet's --root-dir")
    log.warning(f"pods' volumes are not served, as there is no {plan.csi.kubelet_dir}: set csi.kubeletDir")
    return replace(plan, csi=Csi())


def _check_host(host: Host, plan: Plan, settings: Mapping[str, object]) -> None:
    host.check_writable(plan.prefix, programs=True)
    state = settings.get("state-dir", f"{settings['cache-dir']}-state")
    for name in (CONFIG, UNIT, str(settings["cache-dir"]), str(state), str(settings["snapshotter-root"])):
        host.check_writable(name)


def _containerd_root(host: Host, distribution: Distribution) -> str:
    """Unless the plan names one, snapshots go beside containerd's own, or stay where an earlier install put them."""
    if distribution.root != ContainerdPlan().root:
        return distribution.root
    if "snapshotter" in (earlier := service.installed_settings(host)):
        return str(PurePosixPath(earlier.get("snapshotter-root", DEFAULT_ROOT)).parent)
    return distribution.effective(host).root


def _post_events_from_now_on(host: Host, plan: Plan, node: str) -> None:
    if plan.pod_restore and api_server.in_pod():
        folder = host.path(f"{service.installed_settings(host)['cache-dir']}/{EVENTS}")
        threading.Thread(target=keep_posting_events, args=(folder, node), daemon=True).start()


def _installed_containerd(host: Host, config: str) -> Containerd:
    if not (settings := service.installed_settings(host)):
        raise Error("casfs is not installed on this host: check --root")
    distribution = find_distribution(host, ContainerdPlan(config=config))
    return Containerd(host, distribution, settings)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
def casfs_host() -> None:
    """Run casfs as a systemd service of a host, ahead of containerd."""


@casfs_host.command()
@root_option
@click.option("--plan", "plan_json", envvar="CASFS_HOST_PLAN", required=True, help='JSON, such as {"store": "s3://b"}.')
@release_option
@credentials_option
@click.option("--checkpoint-key", type=click.Path(path_type=Path), help="The key file that all nodes share.")
@address_option
@click.option("--timeout", type=click.FloatRange(0), default=_TIMEOUT, help="Seconds for a daemon to answer.")
@click.option("--every", type=click.FloatRange(0), default=0, help="Repeat after so many seconds; 0 is once.")
@click.option(
    "--ready-file", type=click.Path(path_type=Path), help="Created once casfs reads the store and gets pulls."
)
@click.option("--remove-taint", "taint", metavar="KEY", help="Then take this taint off the pod's node.")
@click.option("--node-name", envvar="CASFS_HOST_NODE", default="", help="The pod's node, for the taint and in Events.")
def install(
    root: Path,
    plan_json: str,
    release: Path,
    credentials: Path | None,
    checkpoint_key: Path | None,
    node_ip: str,
    timeout: float,
    every: float,
    ready_file: Path | None,
    taint: str | None,
    node_name: str,
) -> None:
    """Install or upgrade casfs, point containerd at it, and warm the plan's images. Containers keep running."""
    host, plan = Host(root), parse_plan(plan_json)
    if taint and not node_name:
        raise Error("--remove-taint needs --node-name")
    plan = _fit_to_kubelet(host, plan)
    distribution = find_distribution(host, plan.containerd)
    if plan.containerd.configure:
        plan = replace(plan, containerd=replace(plan.containerd, root=_containerd_root(host, distribution)))
    awaited = needs_store = bool(ready_file or taint)
    while True:
        secrets = read_secrets(credentials, checkpoint_key)
        settings = daemon_settings(plan, secrets, node_ip)
        containerd = Containerd(host, distribution, settings)
        _check_host(host, plan, settings)
        if plan.containerd.configure:
            containerd.check_supported()
        service.install(host, plan, release, host_files(plan, secrets, node_ip), timeout, needs_store)
        if awaited:
            service.check_store(host, plan, timeout)
        if plan.containerd.configure:
            if plan.pod_restore:
                runtime.keep_table(host, plan.prefix, distribution.effective(host).default_table)
            containerd.configure(plan.prefix, timeout)
        else:
            containerd.set_hook(None)
        if awaited:
            containerd.adopt_images(timeout)
            containerd.prove(timeout)
            containerd.check_running(timeout, {} if plan.pod_restore else None)
            _post_events_from_now_on(host, plan, node_name)
            if taint:
                remove_taint(node_name, taint)
            if ready_file:
                ready_file.touch()
            awaited = False
        keep_warm(host, plan)
        if not every:
            return
        time.sleep(every)


@casfs_host.command(hidden=True)
@click.option("--plan-file", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--ready-file", type=click.Path(path_type=Path), required=True)
@release_option
@credentials_option
@address_option
def serve_volumes(plan_file: Path, ready_file: Path, release: Path, credentials: Path | None, node_ip: str) -> None:
    """For the chart's driver pod: run the daemon in this container, and follow changes of the plan."""

    def files() -> service.Files:
        if not (plan := parse_plan(plan_file.read_text())).csi.only:
            raise Error("this command needs a plan with csi.only: to put casfs on a host, use `casfs-host install`")
        return host_files(plan, read_secrets(credentials), node_ip)

    sys.exit(DriverPod(release / "bin/casfs", files, ready_file).run())


@casfs_host.command(hidden=True)
@root_option
@config_option
def before_containerd(root: Path, containerd_config: str) -> None:
    """For systemd: put casfs back into a configuration that the node has written anew."""
    _installed_containerd(Host(root), containerd_config).edit()


@casfs_host.command(hidden=True)
@root_option
@config_option
def after_containerd(root: Path, containerd_config: str) -> None:
    """For systemd: give casfs the node's images. No pod could, since it needs the pause image itself."""
    _installed_containerd(Host(root), containerd_config).adopt_images(_TIMEOUT)


@casfs_host.command(hidden=True)
@click.option("--ca", envvar="CASFS_HOST_CA", required=True)
@click.argument("file", type=click.Path(path_type=Path))
def write_ca_bundle(ca: str, file: Path) -> None:
    """For the chart's pods: write the public CAs and these certificates to FILE."""
    file.write_bytes(network.ca_bundle(ca))


@casfs_host.command()
@root_option
@click.option("--prefix", default=DEFAULT_PREFIX, help="Where casfs is installed.")
@config_option
def uninstall(root: Path, prefix: str, containerd_config: str) -> None:
    """Take casfs off a drained node. Run it there, not in a pod, which cannot unmount. Cache and state stay."""
    host = Host(root)
    if host.read(CONFIG) is None or not host.path(f"{prefix}/current/NAME").exists():
        raise Error(f"casfs is not installed under {prefix} on this host: check --root and --prefix")
    containerd = _installed_containerd(host, containerd_config)
    if originals := containerd.files.without_casfs():
        containerd.give_up_images()
    shutdown = (f"{prefix}/current/bin/casfs", "shutdown")
    host.run(*shutdown)  # refuses while a container runs from casfs
    containerd.set_hook(None)
    if originals:
        containerd.restore(originals, _TIMEOUT)
    containerd.files.remove_backups()
    host.run("systemctl", "disable", "--now", "casfs.service")
    # systemd started the daemon again, and a stop leaves its FUSE mount for a successor.
    host.run(*shutdown, "--force")
    written = (
        UNIT,
        CONFIG,
        AWS_CONFIG,
        CHECKPOINT_KEY_FILE,
        network.CA_BUNDLE,
        network.VARIABLES,
        runtime.TABLE,
        runtime.NODE_RUNTIME,
    )
    for name in (*written, f"{prefix}/pinned.txt"):
        host.write(name, None)
    host.run("systemctl", "daemon-reload")
    (host.path(prefix) / "current").unlink()
    shutil.rmtree(host.path(f"{prefix}/releases"))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        casfs_host(prog_name="casfs-host")
    except (Error, OSError, tomllib.TOMLDecodeError) as error:
        complain(f"error: {error}")
        sys.exit(1)
