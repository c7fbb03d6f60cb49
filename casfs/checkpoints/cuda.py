"""Moves processes' GPU state into their own memory and back, through NVIDIA's driver.

Experimental: this has been tested only against a stand-in for the driver's library, and has never run on a GPU.
"""

import contextlib
import ctypes
import functools
import os
import uuid
from collections.abc import Iterator, Sequence

from cache_tiers.errors import Error, Unsupported
from casfs.checkpoints.cards import Card, cards_in, driver_version, renew_device_nodes
from casfs.checkpoints.processes import Running, container_pids, describe_process, inner_pid, open_files
from casfs.containers.spec import Spec

_LIBRARIES = (
    "libcuda.so.1",
    f"/run/nvidia/driver/usr/lib/{os.uname().machine}-linux-gnu/libcuda.so.1",  # NVIDIA's GPU operator
    "/run/nvidia/driver/usr/lib64/libcuda.so.1",
    "/home/kubernetes/bin/nvidia/lib64/libcuda.so.1",  # GKE
)
_LOCK_TIMEOUT_MS = 30_000
_NOT_INITIALIZED = 3
_LOCKED, _CHECKPOINTED = 1, 2
_MAPS_CARDS_SINCE = 580


class _LockArguments(ctypes.Structure):
    _fields_ = (("timeout_ms", ctypes.c_uint), ("reserved", ctypes.c_char * 60))


class _RestoreArguments(ctypes.Structure):
    """`pairs` points to UUIDs of 16 bytes: each saved card's, followed by that of the card that takes its place."""

    _fields_ = (("pairs", ctypes.c_char_p), ("count", ctypes.c_uint), ("reserved", ctypes.c_char * 52))


@functools.cache
def load_driver() -> ctypes.CDLL:
    for path in _LIBRARIES:
        with contextlib.suppress(OSError):
            driver = ctypes.CDLL(path)
            break
    else:
        raise Unsupported("GPU checkpoints need NVIDIA's driver, 570 or later, and libcuda.so.1 could not be loaded")
    if not hasattr(driver, "cuCheckpointProcessLock"):
        raise Unsupported("NVIDIA's driver on this node cannot save a process: GPU checkpoints need 570 or later")
    if status := driver.cuInit(0):
        raise Unsupported(f"the CUDA driver did not start ({_name(driver, status)}): check the GPU with nvidia-smi")
    return driver


class GpuState:
    """What a checkpoint must record of a container's GPUs."""

    def __init__(self, container: Running, cards: Sequence[Card]) -> None:
        self._container = container
        self.uuids = [card.uuid for card in cards]
        self.processes: list[int] = []
        """Those that had GPU state, by their IDs inside the container."""

    @contextlib.contextmanager
    def in_memory(self) -> Iterator[None]:
        """The container must not be paused when the block begins or ends, as the driver works through its threads."""
        pids = [pid for pid in container_pids(self._container) if _state(pid) is not None] if self.uuids else []
        self.processes = [inner_pid(pid) for pid in pids]
        with contextlib.ExitStack() as undo:
            # Lock all before saving any: one process's work on the GPU may wait for another's.
            for pid in pids:
                _call("Lock", pid, _LockArguments(_LOCK_TIMEOUT_MS))
                undo.callback(self._call_if_alive, "Unlock", pid)
            for pid in pids:
                _call("Checkpoint", pid)
                undo.callback(self._call_if_alive, "Restore", pid)
            yield

    def _call_if_alive(self, action: str, pid: int) -> None:
        if pid in container_pids(self._container):
            _call(action, pid)


def resume_gpus(container: Running, spec: Spec, processes: Sequence[int], saved_uuids: Sequence[str]) -> None:
    """Give a restored container the GPUs in its new `spec`. Its processes already run, and their CUDA calls wait."""
    if not (uuids := [card.uuid for card in cards_in(spec)]):
        return
    pids = container_pids(container)
    if not pids:
        raise Error("the container ended before it had its GPUs back")
    renew_device_nodes(pids[0], spec)
    arguments = None
    if processes and saved_uuids and list(saved_uuids) != uuids:
        if int((version := driver_version()).partition(".")[0]) < _MAPS_CARDS_SINCE:
            raise Unsupported(f"it was saved on another GPU, which takes driver {_MAPS_CARDS_SINCE}, not {version}")
        names = [name for pair in zip(saved_uuids, uuids, strict=True) for name in pair]
        arguments = _RestoreArguments(
            b"".join(uuid.UUID(name.removeprefix("GPU-")).bytes for name in names), len(uuids)
        )
    pids = [pid for pid in pids if (process := describe_process(pid)) and process.pid in processes]
    for pid in pids:
        _call("Restore", pid, arguments)
    for pid in pids:
        _call("Unlock", pid)


def release_gpus(container: Running) -> None:
    """Undo as much of a save as was done, for a container that is to run on."""
    states = {pid: _state(pid) for pid in container_pids(container)}
    for action, needed_in in [("Restore", [_CHECKPOINTED]), ("Unlock", [_CHECKPOINTED, _LOCKED])]:
        for pid in (pid for pid, state in states.items() if state in needed_in):
            _call(action, pid)


def _state(pid: int) -> int | None:
    """Return None if it has no GPU state. A forked worker may have the device files without having used CUDA."""
    if not any(file.path.startswith("/dev/nvidia") for file in open_files(pid)):
        return None
    status = load_driver().cuCheckpointProcessGetState(pid, ctypes.byref(state := ctypes.c_int()))
    if status != _NOT_INITIALIZED:
        _check("GetState", pid, status)
    return None if status else state.value


def _call(action: str, pid: int, arguments: ctypes.Structure | None = None) -> None:
    function = getattr(load_driver(), f"cuCheckpointProcess{action}")
    _check(action, pid, function(pid, None if arguments is None else ctypes.byref(arguments)))


def _check(action: str, pid: int, status: int) -> None:
    if status:
        process = describe_process(pid) or "a process that has ended"
        raise Error(
            f"NVIDIA's driver answered cuCheckpointProcess{action} for {process} with {_name(load_driver(), status)}"
        )


def _name(driver: ctypes.CDLL, status: int) -> str:
    name = ctypes.c_char_p()
    driver.cuGetErrorName(status, ctypes.byref(name))
    return name.value.decode() if name.value else f"error {status}"
