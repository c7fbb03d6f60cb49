"""Chooses the checkpoint that `casfs run` restores, or says why there is none."""

from cache_tiers.errors import NotFound
from casfs.checkpoints.machine import describe_machine
from casfs.checkpoints.matching import launch_differences, machine_differences
from casfs.containers.runtimes import Runtime
from indexer.format.checkpoints import Checkpoint, Launch


def choose(catalog: list[Checkpoint], launch: Launch, runtime: Runtime) -> Checkpoint:
    """Return the newest that matches. Otherwise the error describes the one that comes closest."""
    if not catalog:
        raise NotFound("the image has no checkpoint")
    judged = [(checkpoint, launch_differences(checkpoint.launch, launch)) for checkpoint in catalog]
    # Asking the runtime for its version takes time, so only a checkpoint that could match is worth it.
    if alike := [checkpoint for checkpoint, differences in judged if not differences]:
        machine = describe_machine(runtime, with_gpus=bool(launch.gpus))
        judged = [(checkpoint, machine_differences(checkpoint.machine, machine)) for checkpoint in alike]
    closest, differences = min(judged, key=lambda pair: len(pair[1]))
    if differences:
        raise NotFound(f"checkpoint {closest.id} {' and '.join(differences)}")
    return closest
