"""Moves processes' GPU state into their own memory and back, through the driver. Experimental: not yet run on a GPU."""

import os
from pathlib import Path
from typing import Any

from cache_tiers.errors import Error, Unsupported
from casfs.checkpoints.processes import container_pids, inner_pid, open_files
from casfs.containers.container import Container

_LOCK_TIMEOUT_MS = 30_000


def load_driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise Unsupported("GPU checkpoints need cuda-bindings: install casfs with its `cuda` extra") from error
    try:
        (result,) = driver.cuInit(0)
    except Exception as error:  # Each release of cuda-bindings reports a missing libcuda with a class of its own.
        raise Unsupported("GPU checkpoints need NVIDIA's driver, 570 or later, and none could be loaded") from error
    if result != driver.CUresult.CUDA_SUCCESS:
        raise Unsupported(f"the CUDA driver did not start ({result.name}): check the GPU with nvidia-smi")
    return driver


def without_criu_plugins(scratch: Path) -> dict[str, str]:
    """Return the environment for a dump.

    criu's CUDA plugin would restore the GPUs too, on nodes that happen to have it and NVIDIA's `cuda-checkpoint`, and
    `resume_gpus` would then fail. A plugin that took no part in the dump stays out of the restore.
    """
    (empty := scratch / "no-plugins").mkdir(exist_ok=True)
    return os.environ | {"CRIU_LIBS_DIR": str(empty)}


def suspend_gpus(container: Container) -> list[int]:
    """Return the processes that had GPU state, by their IDs inside the container."""
    driver = load_driver()
    pids = [
        pid
        for pid in container_pids(container)
        if any(name.startswith("/dev/nvidia") for name, _ in open_files(pid))
        and driver.cuCheckpointProcessGetState(pid)[0] == driver.CUresult.CUDA_SUCCESS
    ]
    lock = driver.CUcheckpointLockArgs()
    lock.timeoutMs = _LOCK_TIMEOUT_MS
    # Lock all before saving any: one process's work on the GPU may wait for another's.
    _for_each(driver, "cuCheckpointProcessLock", pids, lock)
    _for_each(driver, "cuCheckpointProcessCheckpoint", pids, None)
    return [inner_pid(pid) for pid in pids]


def resume_gpus(container: Container, inner_pids: list[int]) -> None:
    """The processes already run; their CUDA calls wait until this returns."""
    driver = load_driver()
    pids = [pid for pid in container_pids(container) if inner_pid(pid) in inner_pids]
    _for_each(driver, "cuCheckpointProcessRestore", pids, None)
    _for_each(driver, "cuCheckpointProcessUnlock", pids, None)


def _for_each(driver: Any, function: str, pids: list[int], arguments: Any) -> None:
    for pid in pids:
        try:
            (result,) = getattr(driver, function)(pid, arguments)
        except RuntimeError as error:
            raise Unsupported(f"the driver has no {function}: GPU checkpoints need version 570 or later") from error
        if result != driver.CUresult.CUDA_SUCCESS:
            raise Error(
                f"{function} failed for process {pid} with {result.name}: see docs/checkpoints.md for its limits"
            )
