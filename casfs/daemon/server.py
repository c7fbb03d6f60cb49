"""The serving process. It may be killed at any moment: all that the next one needs is on disk or in the supervisor.

FUSE is served first, since containers are waiting for it. The trio thread never touches a mount, which would deadlock.
"""

import contextlib
import gc
import os
import resource
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

import structlog
import trio

from cache_tiers.disk import recovery
from cache_tiers.errors import Error
from cache_tiers.packs import preload_decoders
from cache_tiers.stores.opener import preload
from cache_tiers.tasks import blocking
from casfs import __version__
from casfs.cache_layout import CacheLayout
from casfs.checkpoints.catalog import key_file
from casfs.control.server import serve_control
from casfs.daemon import descriptors, endpoints, supervisor, upgrade
from casfs.daemon.caching import Caching
from casfs.daemon.checkpoints import Checkpoints
from casfs.daemon.config import FAILED, REPLACE_ME, Config, Resources
from casfs.daemon.connections import keep_connected
from casfs.daemon.health import Health
from casfs.daemon.lazy_images import SnapshotImages
from casfs.daemon.mounting import Mounting
from casfs.daemon.pin_refill import keep_pins_filled
from casfs.daemon.pods import Pods
from casfs.daemon.profiling import Profiling
from casfs.daemon.reporting import Reporting
from casfs.daemon.rescue import Rescue
from casfs.daemon.starts import Starts
from casfs.daemon.upkeep import Upkeep
from casfs.daemon.volumes import PodVolumes
from casfs.fuse.handlers import Handlers
from casfs.fuse.journal import Journal
from casfs.fuse.kernel_readahead import KernelReadahead
from casfs.fuse.session import Session
from casfs.fuse.slots import Slots, Top
from casfs.logs import configure_logs, flush_logs, keep_short
from casfs.mounts.mounts import Mounts
from casfs.node.node import Limits, Node, open_shared
from casfs.prefetch.prefetcher import Prefetcher
from indexer.format import keys

_MOST_FUSE_THREADS = 8

log = structlog.get_logger()


class Server:
    def __init__(self, config: Config, resources: Resources, nursery: trio.Nursery) -> None:
        assert resources.state is not None
        self._config = config
        self._resources = resources
        self._nursery = nursery
        self._layout = layout = CacheLayout(Path(config.cache_dir), Path(resources.state))
        self._health = Health()
        try:
            shared = open_shared(config.shared_cache)
        except Error as error:
            if not resources.served:
                raise
            shared = None
            self._health.warn(f"the shared cache is not used: {error}")
        if config.listen != resources.listen:
            self._health.warn(f"it could not listen on {config.listen}")
        kubelet = bool(config.snapshotter or config.csi) or os.path.isdir("/var/lib/kubelet")
        limits = Limits(config.cache_size, config.memory_size, config.read_timeout, config.min_free, kubelet)
        self._node = Node(nursery, layout, limits, shared)
        large = None if resources.large_fuse is None else (layout.large_fuse, resources.large_fuse)
        self._slots = (
            None
            if resources.fuse is None
            else Slots(layout.slot, (layout.fuse, resources.fuse), large, resources.served)
        )
        self._mounts = Mounts(self._node, Prefetcher(self._node), layout, self._slots, resources.session)
        self.starts = Starts(self._node, config.learn, layout.starts)
        self._services = contextlib.ExitStack()
        self._upkeep = Upkeep(layout, self._node, self._mounts.prefetcher, self._health)
        self._ending = False

    async def run(self) -> None:
        node, mounts = self._node, self._mounts
        stale = await mounts.take_over()
        await self._nursery.start(self._serve_fuse)
        gc.freeze()
        gc.enable()
        await self._nursery.start(self._obey_signals)
        await node.load_cache()
        await mounts.clear(stale)
        reporting = Reporting(node, mounts, self.starts, self._resources, self._health)
        self._nursery.start_soon(mounts.keep_reconciled)
        self._nursery.start_soon(mounts.bring_layers_over)
        self._nursery.start_soon(upgrade.clear_old_mounts, self._layout)
        self._nursery.start_soon(self._upkeep.run)
        self._nursery.start_soon(node.keep_floor)
        self._nursery.start_soon(Rescue(node, mounts).run)
        self._nursery.start_soon(self._follow_volume)
        self._nursery.start_soon(keep_pins_filled, node, mounts.privileged)
        # containerd's unmounts wait until all that is dirty on the file system has been written, ours included.
        self._nursery.start_soon(node.keep_flushed, 0.5 if self._config.snapshotter else 5)
        self._nursery.start_soon(keep_short, self._layout.log)
        # Importing the S3 client now speeds up the first mount. Not while existing mounts are waiting for us, and
        # not on a node whose store is a directory.
        if not mounts.live and "://" in self._config.store:
            await blocking(preload)
            await blocking(preload_decoders)
            await blocking(keys.preload)
        if "://" in self._config.store and self._config.warm_connections:
            self._nursery.start_soon(
                keep_connected, node.open_images, self._config.store, self._config.warm_connections
            )
        checkpoints = Checkpoints(node, mounts.prefetcher)
        self._nursery.start_soon(checkpoints.keep_erasing)
        operations = _Operations(self, reporting, node, mounts, self._layout, self._upkeep, checkpoints)
        operations.serve_pods(
            Pods(node.resolver, mounts, reporting.pods, self._config.save_checkpoints, key_file(self._layout))
        )
        self._nursery.start_soon(serve_control, self._resources.control, operations, node.counters.errors)
        await self._start_services(reporting)
        gc.freeze()
        log.info("ready", version=__version__, pid=os.getpid(), cache=self._config.cache_dir, mounts=len(mounts.live))
        if os.getppid() == self._resources.holder:
            os.kill(self._resources.holder, supervisor.READY)

    async def _serve_fuse(self, task_status: trio.TaskStatus[None]) -> None:
        if self._resources.fuse is None or self._slots is None:
            return task_status.started()
        memory = self._resources.journal
        assert memory is not None
        if large := self._slots.large:
            threads = min(len(os.sched_getaffinity(0)), _MOST_FUSE_THREADS)
            session = Session(Journal(large.descriptor, memory, 1), self._handlers(large), threads)
            self._nursery.start_soon(session.serve)
        await Session(Journal(self._resources.fuse, memory), self._handlers(self._slots.main)).serve(task_status)
        if not self._ending:
            log.error("the FUSE connection was aborted or unmounted, so every mount is dead; shutting down")
            await self._end()

    def _handlers(self, top: Top) -> Handlers:
        handlers = Handlers(top.descriptor, top.view_of, self._node.counters, self._config.read_timeout)
        handlers.set_long_readahead = KernelReadahead(top.mountpoint).set_long
        return handlers

    async def _start_services(self, reporting: Reporting) -> None:
        token = trio.lowlevel.current_trio_token()
        if self._resources.http is not None:
            await blocking(self._start_http, socket.socket(fileno=self._resources.http), reporting, token)
        config = self._config
        if config.snapshotter:
            images = SnapshotImages(
                self._node, self._mounts, self.starts, self._nursery, config.store, reporting.snapshotter
            )
            await self._start_endpoint("snapshotter", endpoints.for_containerd(config, images))
        if config.csi:
            volumes = PodVolumes(
                self._node, self._mounts, self.starts, config.store, self._layout.volumes, self._is_ending
            )
            self._nursery.start_soon(volumes.keep_mounted)
            await self._start_endpoint("csi", endpoints.for_kubelet(Path(config.csi), config.csi_allow, volumes))

    async def _start_endpoint(self, part: str, endpoint: endpoints.Endpoint) -> None:
        self._services.callback(endpoint.close)
        await endpoint.open()
        if endpoint.failure and not (self._mounts.live or self._resources.served):
            raise Error(endpoint.failure)
        self._nursery.start_soon(endpoint.keep_open, self._health, part, self._is_ending)

    def _is_ending(self) -> bool:
        return self._ending

    def _start_http(self, listener: socket.socket, reporting: Reporting, token: trio.lowlevel.TrioToken) -> None:
        from casfs.observe.http import serve

        def failures() -> list[str]:
            return trio.from_thread.run_sync(self._failures, trio_token=token)

        self._services.enter_context(
            serve(listener, lambda: trio.from_thread.run(reporting.collect, trio_token=token), failures)
        )
        log.info("listening", address="{}:{}".format(*listener.getsockname()))

    def _failures(self) -> list[str]:
        return ["the serving process is stopping"] if self._ending else list(self._health.failures.values())

    async def _obey_signals(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            task_status.started()
            number = await anext(signals)
            await (self._end() if number == signal.SIGINT else self._hand_over())

    async def _follow_volume(self) -> None:
        await self._node.integrity.volume_replaced.wait()
        if not self._ending:
            await self._hand_over()

    async def shutdown(self, force: bool = False) -> None:
        await self._mounts.notice_unmounted()
        await self._mounts.forget_unused()
        if (live := list(self._mounts.live.values())) and not force:
            some = ", ".join(mount.point + " (detached)" * mount.record.detached for mount in live[:3]) + (
                ", ..." if len(live) > 3 else ""
            )
            raise Error(f"mounts are in use ({some}): unmount them first, or add --force")
        self._nursery.start_soon(self._end)

    async def _stop_services(self) -> None:
        self._ending = True
        self._node.opens.drain()
        with trio.move_on_after(1):
            await self.starts.finished()
        with trio.move_on_after(1):
            await self.starts.save()
        with trio.move_on_after(2):
            await blocking(self._services.close)
        with trio.move_on_after(2):
            await blocking(recovery.save_recency, self._node.disk)

    async def _hand_over(self) -> None:
        await self._stop_services()
        _exit(REPLACE_ME)

    async def _end(self) -> None:
        if self._ending:
            return
        with contextlib.suppress(OSError):
            self._layout.socket.unlink()
        await self._stop_services()
        with trio.move_on_after(25):
            for mount in list(self._mounts.live.values()):
                with contextlib.suppress(Error, OSError):
                    if mount.record.purpose == "container":
                        await self._mounts.end_container(mount.record.id, abandoned=True)
                    await self._mounts.remove(mount.record.id, force=True)
            await blocking(descriptors.release, self._layout)
        log.info("shut down")
        _exit(0)


class _Operations:
    """Gathers the control socket's handlers, so that mypy checks them against `casfs.control.operations`."""

    def __init__(
        self,
        server: Server,
        reporting: Reporting,
        node: Node,
        mounts: Mounts,
        layout: CacheLayout,
        upkeep: Upkeep,
        checkpoints: Checkpoints,
    ) -> None:
        mounting, profiling, caching = (
            Mounting(node, mounts, server.starts, layout),
            Profiling(node, mounts),
            Caching(node, mounts, checkpoints, key_file(layout)),
        )
        self.ping, self.stats, self.shutdown = reporting.ping, reporting.stats, server.shutdown
        self.check_store = reporting.check_store
        self.mount, self.umount, self.release = upkeep.after_check(mounting.mount), mounting.umount, mounting.release
        self.mounts, self.read = mounting.mounts, mounting.read
        self.recorded, self.publish_profile = profiling.recorded, profiling.publish_profile
        self.prefetch, self.warm, self.unpin = profiling.prefetch, upkeep.after_check(caching.warm), caching.unpin
        self.cache_list, self.cache_prune = caching.cache_list, caching.cache_prune
        self.unlock_checkpoint, self.erase_checkpoint = checkpoints.unlock_checkpoint, checkpoints.erase_checkpoint
        self.cache_verify = caching.cache_verify

    def serve_pods(self, pods: Pods) -> None:
        self.pod_start, self.pod_outcome = pods.pod_start, pods.pod_outcome


def _exit(status: int) -> NoReturn:
    """Exit without waiting for threads, which may be blocked on the network."""
    flush_logs()
    os._exit(status)


async def _main(config: Config, resources: Resources) -> None:
    async with trio.open_nursery() as nursery:
        try:
            await Server(config, resources, nursery).run()
        except (Error, OSError) as error:
            supervisor.say(f"error: {error}")
            _exit(FAILED)


def main() -> None:
    config, resources = Config.inherit(), Resources.inherit()
    assert resources is not None
    if resources.state is None:
        # casfs was upgraded in place, and the supervisor still runs the last release. A reload moves the state.
        os.kill(resources.holder, signal.SIGHUP)
        sys.exit(FAILED)
    configure_logs(config.log_format)
    os.chdir("/")
    os.umask(0o022)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # A reply to a page fault must not wait the default 5 ms behind a thread that is busy with a prefetch.
    sys.setswitchinterval(0.0005)
    try:
        trio.run(_main, config, resources)
    except BaseException:
        log.exception("the serving process failed")
    _exit(1)
