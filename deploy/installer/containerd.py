"""Make casfs the snapshotter of a host's containerd, keep it so, and undo that.

Whether that has worked is judged by what the running containerd reports. Others write its configuration too, and it may
have started before a file last changed.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

import structlog
import tenacity

from cache_tiers.errors import Error
from cache_tiers.retry import RetryPolicy
from deploy.installer import node_images
from deploy.installer.containerd_api import Api, connect
from deploy.installer.containerd_config import NAME, OVERLAYFS, imports, names_casfs
from deploy.installer.containerd_files import ContainerdFiles, Files
from deploy.installer.distributions import Distribution
from deploy.installer.host import Host
from deploy.installer.plan import ContainerdPlan
from deploy.installer.runtime import kept_table
from deploy.installer.trial_pull import trial_pull

log = structlog.get_logger()

# A failed attempt costs containerd two restarts, and kubelet starts a failed installer again and again.
_FAILED = "/run/casfs/failed-containerd-config.toml"
_PAUSE_AFTER_FAILURE = 3600

_HOOK = """\
# Written by casfs-host. Some nodes write containerd's configuration anew at each boot: this puts casfs back in time.
[Unit]
Wants=casfs.service
After=casfs.service

[Service]
ExecStartPre=-{command} before-containerd --root / --containerd-config {config}
ExecStartPost=-timeout 60 {command} after-containerd --root / --containerd-config {config}
"""


class Containerd:
    def __init__(self, host: Host, distribution: Distribution, settings: Mapping[str, object]) -> None:
        """`settings` are the casfs daemon's."""
        self._host, self._distribution = host, distribution
        self._root = str(settings["snapshotter-root"])
        self.files = ContainerdFiles(host, distribution, str(settings["snapshotter"]), self._root)
        self._unfinished = f"{self.files.main}.casfs-unfinished"
        self._hook = f"/etc/systemd/system/{distribution.service}.d/casfs.conf"

    def is_running(self) -> bool:
        return self._host.is_active(self._distribution.service, or_starting=True)

    @contextlib.contextmanager
    def _api(self, timeout: float = 0) -> Iterator[Api]:
        with connect(
            self._host.path(self._distribution.socket or self._distribution.effective(self._host).socket)
        ) as api:
            # CRI refuses calls until it has found its pods again.
            stop, wait = tenacity.stop_after_delay(timeout), tenacity.wait_fixed(0.1)
            tenacity.Retrying(stop=stop, wait=wait, reraise=True)(api.image_folder)
            yield api

    def _is_ours(self, image_folder: str) -> bool:
        return image_folder == self._root or image_folder.endswith(f".{NAME}")

    def _lacking(self, timeout: float, runtime: Mapping[str, Any] | None) -> str | None:
        """Say what the running containerd lacks. `runtime` is the table that its runtime `casfs` must have, if any."""
        with self._api(timeout) as api:
            folder, (default, runtimes) = api.image_folder(), api.runtimes()
        if not self._is_ours(folder):
            return f"the running containerd does not use casfs, and keeps images in {folder}"
        if (pinned := runtimes.get(default, {}).get("snapshotter") or NAME) != NAME:
            return f"the running containerd's default runtime, {default}, uses the {pinned} snapshotter"
        if runtime is not None and not _has_options(runtimes.get(NAME), runtime):
            return "the running containerd does not have the runtime casfs as podRestore needs it"
        return None

    def check_running(self, timeout: float, runtime: Mapping[str, Any] | None) -> None:
        if lacking := self._lacking(timeout, runtime):
            raise Error(lacking)

    def check_supported(self) -> None:
        """Raise if this containerd cannot use casfs. This changes nothing."""
        present = self.files.present()
        for name, text in self.files.with_casfs(present).items():
            if text != present[name]:
                self._host.check_writable(name)
        config, drop_ins = self._distribution.config, self.files.drop_ins
        if self._distribution.embedded and f"{drop_ins}/*.toml" not in imports(self._host.read(config), config):
            raise Error(f"{config} does not import {drop_ins}: docs/kubernetes.md has the lines for its template")
        now = self._distribution.effective(self._host)
        if not now.has_cri:
            raise Error(f"{config} has CRI in disabled_plugins, so no pod runs on this containerd")
        if now.snapshotter not in (NAME, OVERLAYFS) and now.lacks_layers:
            raise Error(
                f"this node's images are in the {now.snapshotter} snapshotter alone, and would not start on casfs"
            )
        if (other := now.pinned.get(now.default_runtime, OVERLAYFS)) != OVERLAYFS:
            raise Error(f"the default runtime, {now.default_runtime}, is pinned to the {other} snapshotter")

    def edit(self) -> None:
        """Put casfs into the files, or leave them as they were if containerd would not take it so."""
        before = self.files.present()
        if (after := self.files.with_casfs(before)) == before:
            return
        self.files.back_up(before, after)
        try:
            self.files.write(after)
            now, table = self._distribution.effective(self._host), kept_table(self._host)
            if now.snapshotter != NAME or now.default_runtime in now.pinned or (table and not now.own_table):
                raise Error(f"`containerd config dump` lacks casfs's settings, though {self.files.main} has them")
        except (Error, OSError):
            self.files.write(before)
            raise
        if now.root != ContainerdPlan().root and not PurePosixPath(self._root).is_relative_to(now.root):
            log.warning("snapshots lie outside containerd's root: see containerd.root", at=self._root, root=now.root)
        for runtime, snapshotter in now.pinned.items():
            log.warning("this runtime cannot run lazily pulled images", runtime=runtime, snapshotter=snapshotter)

    def adopt_images(self, timeout: float) -> None:
        with self._api(timeout) as api:
            node_images.adopt(self._host, api)

    def prove(self, timeout: float) -> None:
        with self._api(timeout) as api:
            # A containerd that started before the snapshotter pauses for seconds between attempts to reach it.
            RetryPolicy(failing=timeout).retrying()(trial_pull, api)

    def set_hook(self, prefix: str | None) -> None:
        """Have systemd run the installer in `prefix` around each start of containerd, or no longer for None."""
        hook = _HOOK.format(command=f"{prefix}/current/bin/casfs-host", config=self._distribution.config)
        if (wanted := hook.encode() if prefix else None) != self._host.read(self._hook):
            self._host.write(self._hook, wanted, 0o644)
            self._host.run("systemctl", "daemon-reload")

    def _check_not_just_failed(self, config: bytes) -> None:
        failed = self._host.path(_FAILED)
        if self._host.read(_FAILED) == config and time.time() < failed.stat().st_mtime + _PAUSE_AFTER_FAILURE:
            raise Error(f"containerd failed with casfs less than an hour ago: remove {_FAILED} to try again now")

    def configure(self, prefix: str, timeout: float) -> None:
        host, service, main = self._host, self._distribution.service, self.files.main
        before, table = self.files.present(), kept_table(host)
        after, interrupted = self.files.with_casfs(before), host.read(self._unfinished) is not None
        if not self.is_running():
            stale = after != before
        else:
            # containerd reports no settings of a proxy plugin, so a release that changes those needs a restart too.
            # A file that has only lost casfs does not: the running containerd has not read it.
            stale = bool(self._lacking(timeout, table)) or (after[main] != before[main] and names_casfs(before[main]))
        if not (stale or interrupted):
            self.edit()
            self.set_hook(prefix)
            return
        attempt = b"".join(text or b"" for text in after.values())
        self._check_not_just_failed(attempt)
        if interrupted and after == before:
            with contextlib.suppress(Error):  # Someone else put casfs there, so there is nothing to go back to.
                before |= self.files.without_casfs()
        host.write(self._unfinished, b"")
        restarted = False
        try:
            self.edit()
            self.set_hook(prefix)
            restarted = True
            # A containerd that is not running, as when a node image is built, stays so.
            host.run("systemctl", "try-restart", service)
            if self.is_running():
                self.check_running(timeout, table)
                self.adopt_images(timeout)
                self.prove(timeout)
        except Error as error:
            self.set_hook(None)
            self.files.write(before)
            host.write(self._unfinished, None)
            if restarted:
                host.write(_FAILED, attempt)
                host.run("systemctl", "restart", service)
            raise Error(f"containerd keeps its old configuration: {error}") from error
        host.write(self._unfinished, None)
        log.info("containerd uses casfs", edited=[name for name in after if after[name] != before[name]])

    def give_up_images(self) -> None:
        if not self.is_running():
            log.warning("containerd is not running: later, remove the images that it pulled through casfs")
            return
        with self._api() as api:
            node_images.give_up(api)

    def restore(self, files: Files, timeout: float) -> None:
        """Restart containerd with these files, which have no casfs."""
        self.files.write(files)
        self._host.run("systemctl", "try-restart", self._distribution.service)
        if self.is_running():
            with self._api(timeout) as api:
                if self._is_ours(api.image_folder()):
                    raise Error("containerd still uses casfs: take it out of its configuration by hand, and try again")


def _has_options(loaded: Mapping[str, Any] | None, table: Mapping[str, Any]) -> bool:
    """`loaded` is a runtime as CRI reports it. The options decide which program runs, and in which cgroups."""
    return loaded is not None and (loaded.get("options") or {}).items() >= table.get("options", {}).items()
