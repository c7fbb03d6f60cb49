"""Serves the snapshotter on a Unix socket, from threads of its own."""

import contextlib
import fcntl
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import structlog

from cache_tiers.errors import Error
from cache_tiers.retry import RetryPolicy
from casfs.rpc.server import listen
from casfs.snapshotter.node import LazyImages
from casfs.snapshotter.service import handlers
from casfs.snapshotter.snapshots import Snapshots

log = structlog.get_logger()

HANDOVER_SECONDS = 10
"""How long to wait for the process that served this root before."""

# A request may wait on the store, and a node starts up to 110 pods at once.
_THREADS = 128
# Short, because reads of running containers wait while a reload stops this process. containerd repeats what was cut.
_GRACE_SECONDS = 0.5


def _claim_root(root: Path, stack: contextlib.ExitStack) -> None:
    if re.search(r'[,:"\\]', str(root)):
        raise Error(f'overlay cannot mount from {str(root)!r}: choose a --snapshotter-root without , : \\ or "')
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (root / "metadata.db").exists():
        raise Error(f"{root} belongs to containerd's own snapshotter: choose another --snapshotter-root")
    lock = stack.enter_context((root / "lock").open("ab"))
    policy = RetryPolicy(HANDOVER_SECONDS, first_wait=0.02, longest_wait=0.02, retry_on=BlockingIOError)
    try:
        policy.retrying()(fcntl.flock, lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise Error(f"another casfs daemon serves {root}: stop it, or choose another --snapshotter-root") from error


@contextlib.contextmanager
def serve(path: Path, root: Path, node: LazyImages, lazy: bool = True) -> Iterator[None]:
    """Answer containerd while in the context. Without `lazy`, every new layer is pulled the ordinary way."""
    path, root = path.absolute(), root.resolve()
    with contextlib.ExitStack() as stack:
        threads = ThreadPoolExecutor(_THREADS, "snapshotter")
        try:
            _claim_root(root, stack)
            snapshots = Snapshots(root, node, lazy)
            server = grpc.server(threads, [handlers(snapshots)])
            listen(server, path, "--snapshotter")
        except OSError as error:
            raise Error(f"cannot start the snapshotter: {error}; check --snapshotter and --snapshotter-root") from error
        # From here on, the lock goes only after the last request has ended, or with this process.
        claim = stack.pop_all()
        claim.callback(threads.shutdown, cancel_futures=True)
    server.start()
    threads.submit(snapshots.cleanup)
    log.info("snapshotter listening", socket=str(path), root=str(root), lazy=lazy)
    try:
        yield
    finally:
        server.stop(_GRACE_SECONDS).wait()
        # A request may be waiting for the store, and must not keep the daemon from stopping.
        unlocking = threading.Thread(target=claim.close, daemon=True)
        unlocking.start()
        unlocking.join(_GRACE_SECONDS)
