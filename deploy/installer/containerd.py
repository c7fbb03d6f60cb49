"""Make casfs the snapshotter of a host's containerd, keep it so, and undo that.

The main file is edited. A drop-in would not do everywhere: containerd 1.x lets an imported file replace a plugin's
whole section, and with it the node's runtimes and cgroup driver. Only k3s and RKE2, which own their main file, get one.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

import structlog
import tenacity

from cache_tiers.errors import Error
from cache_tiers.retry import Patience
from deploy.installer import node_images
from deploy.installer.containerd_api import Api, connect
from deploy.installer.containerd_config import NAME, OVERLAYFS, has_casfs, parse, with_casfs, with_runtime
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
        self._socket, self._root = str(settings["snapshotter"]), str(settings["snapshotter-root"])
        self._drop_ins = str(PurePosixPath(distribution.config).with_name("config-v3.toml.d"))
        self.file = f"{self._drop_ins}/casfs.toml" if distribution.embedded else distribution.config
        self._backup, self._unfinished = f"{self.file}.before-casfs", f"{self.file}.casfs-unfinished"
        self._hook = f"/etc/systemd/system/{distribution.service}.d/casfs.conf"

    def _edited(self, config: bytes | None) -> bytes:
        blank = b"version = 3\n" if self._distribution.embedded else None
        return with_runtime(with_casfs(config or blank, self._socket, self._root), kept_table(self._host))

    def is_running(self) -> bool:
        return self._host.is_active(self._distribution.service, or_starting=True)

    @contextlib.contextmanager
    def _api(self, patience: float = 0) -> Iterator[Api]:
        with connect(
            self._host.path(self._distribution.socket or self._distribution.effective(self._host).socket)
        ) as api:
            # CRI refuses calls until it has found its pods again.
            stop, wait = tenacity.stop_after_delay(patience), tenacity.wait_fixed(0.1)
            tenacity.Retrying(stop=stop, wait=wait, reraise=True)(api.image_folder)
            yield api

    def _uses_casfs(self) -> bool:
        with contextlib.suppress(Error), self._api() as api:
            return api.image_folder() == self._root or api.image_folder().endswith(f".{NAME}")
        return False

    def check_supported(self) -> None:
        """Changes nothing."""
        self._edited(self._host.read(self.file))
        config = self._distribution.config
        if self._distribution.embedded and f"{self._drop_ins}/*.toml" not in parse(self._host.read(config)).get(
            "imports", []
        ):
            raise Error(f"{config} does not import {self._drop_ins}: docs/kubernetes.md has the lines for its template")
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
        """Put casfs into the file, or leave that as it was if containerd would not take it so."""
        before = self._host.read(self.file)
        if (after := self._edited(before)) == before:
            return
        if not has_casfs(before) or self._host.read(self._backup) is None:
            self._host.write(self._backup, before or b"")
        self._host.write(self.file, after, 0o644)
        try:
            now = self._distribution.effective(self._host)
            if now.snapshotter != NAME or now.default_runtime in now.pinned:
                raise Error(f"a file that {self._distribution.config} imports overrides the snapshotter: edit that one")
        except Error:
            self._host.write(self.file, before)
            raise
        if now.root != ContainerdPlan().root and not PurePosixPath(self._root).is_relative_to(now.root):
            log.warning("snapshots lie outside containerd's root: see containerd.root", at=self._root, root=now.root)
        for runtime, snapshotter in now.pinned.items():
            log.warning("this runtime cannot run lazily pulled images", runtime=runtime, snapshotter=snapshotter)

    def adopt_images(self, patience: float) -> None:
        with self._api(patience) as api:
            node_images.adopt(self._host, api)

    def prove(self, patience: float) -> None:
        with self._api(patience) as api:
            # A containerd that started before the snapshotter pauses for seconds between attempts to reach it.
            Patience(failing=patience).retrying()(trial_pull, api)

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

    def configure(self, prefix: str, patience: float) -> None:
        host, service = self._host, self._distribution.service
        before = host.read(self.file)
        after, interrupted = self._edited(before), host.read(self._unfinished) is not None
        # Whatever has taken casfs out of the file would do so again, and the containerd that runs has not noticed.
        if not interrupted and (after == before or (not has_casfs(before) and self._uses_casfs())):
            self.edit()
            self.set_hook(prefix)
            return
        self._check_not_just_failed(after)
        if interrupted and after == before:
            before = host.read(self._backup) or None
        host.write(self._unfinished, b"")
        restarted = False
        try:
            self.edit()
            self.set_hook(prefix)
            restarted = True
            # A containerd that is not running, as when a node image is built, stays so.
            host.run("systemctl", "try-restart", service)
            if self.is_running():
                self.adopt_images(patience)
                self.prove(patience)
        except Error as error:
            self.set_hook(None)
            host.write(self.file, before)
            host.write(self._unfinished, None)
            if restarted:
                host.write(_FAILED, after)
                host.run("systemctl", "restart", service)
            raise Error(f"containerd keeps its old configuration: {error}") from error
        host.write(self._unfinished, None)
        log.info("containerd uses casfs", config=self.file, backup=self._backup)

    def original(self) -> bytes | None:
        """Return the configuration from before casfs, or None if casfs is not in the present one."""
        present, backup = self._host.read(self.file), self._host.read(self._backup)
        if present is None or self._socket.encode() not in present:
            return None
        # Edits by two releases in turn leave the same lines in another order.
        if backup is None or sorted(self._edited(backup).split()) != sorted(self._edited(present).split()):
            raise Error(f"{self.file} has changes that casfs did not make: take casfs out of it by hand, and try again")
        return backup

    def give_up_images(self) -> None:
        if not self.is_running():
            log.warning("containerd is not running: later, remove the images that it pulled through casfs")
            return
        with self._api() as api:
            node_images.give_up(api)

    def restore(self, config: bytes) -> None:
        self._host.write(self.file, config or None)
        self._host.write(self._backup, None)
        self._host.run("systemctl", "try-restart", self._distribution.service)
