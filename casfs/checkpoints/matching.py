"""Whether a checkpoint can stand in for a boot. The image is already the same: checkpoints are found by its digest."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from casfs.checkpoints.inputs import VolumeFiles
from casfs.containers.confinement import Confinement
from indexer.format.checkpoints import Checkpoint, Launch, Machine, volume_images

_EARLIER = Confinement(Confinement().capabilities | {"NET_RAW"}, seccomp=False)
UNCHECKED = (
    "is of an earlier release, so its replicas would draw the same random values"
    " (make it again, or accept that with `casfs checkpoint encrypt --shared-random-state {id}`)"
)


def without_env(launch: Launch, patterns: Sequence[str]) -> Launch:
    """Leave out the variables whose names match one of these shell patterns."""
    kept = (name for name in launch.env if not any(fnmatchcase(name, pattern) for pattern in patterns))
    return replace(launch, env={name: launch.env[name] for name in kept})


def unfitness(checkpoint: Checkpoint, files: VolumeFiles, trust_unrecorded: bool) -> list[str]:
    """With `trust_unrecorded`, a checkpoint that has no record of its inputs is taken whatever its volumes hold."""
    if checkpoint.random_state == "unchecked":
        return [UNCHECKED.format(id=checkpoint.id)]
    if checkpoint.inputs is not None:
        path = files.first_changed(checkpoint.inputs)
        return [f"had read {path}, which has changed"] if path else []
    path = None if trust_unrecorded else files.first_newer(checkpoint.created)
    return [f"has no record of what it read, and {path} may have changed (make it again)"] if path else []


def confinement_settings(confinement: Confinement) -> dict[str, str]:
    """A restored process has the capabilities and the filter that it was saved with, whatever the runtime is told."""
    return {
        "capabilities": " ".join(sorted(confinement.capabilities)),
        "seccomp": "builtin" if confinement.seccomp else "unconfined",
    }


def predates_confinement(launch: Launch) -> bool:
    """Whether `casfs run` saved this before it had a seccomp filter."""
    return not launch.settings


def launch_differences(saved: Launch, now: Launch, ignored_env: Sequence[str] = ()) -> list[str]:
    """Each is a clause about the checkpoint. Values of variables may be secret, so only their names appear."""
    saved, now = without_env(saved, ignored_env), without_env(now, ignored_env)
    # The command that made an older checkpoint still restores it, as does one that spells out its confinement.
    if predates_confinement(saved) and now.settings in map(confinement_settings, [Confinement(), _EARLIER]):
        saved = replace(saved, settings=now.settings)
    settings = sorted({name for name, _ in saved.settings.items() ^ now.settings.items()})
    variables = sorted({name for name, _ in saved.env.items() ^ now.env.items()})
    changed = {target for _, target, _ in set(saved.volumes) ^ set(now.volumes)}
    old, new = volume_images(saved), volume_images(now)
    images = sorted(changed & old.keys() & new.keys())
    mounts = sorted(changed.difference(images))
    clauses = [
        (saved.runtime != now.runtime, f"was made with {saved.runtime}, not {now.runtime}"),
        (saved.args != now.args, "has another command"),
        (bool(variables), f"has another environment ({', '.join(variables)})"),
        (bool(mounts), f"has other mounts ({', '.join(mounts)})"),
        *(
            (True, f"has another image on {path} ({old[path].hex()[:12]}, not {new[path].hex()[:12]})")
            for path in images
        ),
        (saved.cwd != now.cwd, f"has the working directory {saved.cwd}"),
        (saved.user != now.user, f"has the user {saved.user or 'root'}"),
        # Which GPUs they are is the machine's part of the match, as another card of the same model will do.
        (bool(saved.gpus) != bool(now.gpus), "was made with GPUs" if saved.gpus else "was made without GPUs"),
        (bool(settings), f"has other settings ({', '.join(settings)})"),
    ]
    return [clause for differs, clause in clauses if differs]


def machine_differences(saved: Machine, now: Machine) -> list[str]:
    if saved.architecture != now.architecture:
        return [f"was made on the architecture {saved.architecture}, not {now.architecture}"]
    # Programs choose their code paths once, at start-up, so the node needs every feature that they may have seen.
    lacking = sorted(set(saved.cpu_features) - set(now.cpu_features))
    clauses = [
        (
            saved.runtime_version != now.runtime_version,
            f"was made with another runtime version ({saved.runtime_version}; this node has {now.runtime_version})",
        ),
        (bool(lacking), f"needs CPU features that this node lacks ({' '.join(lacking[:8])})"),
        (saved.gpu_models != now.gpu_models, f"needs other GPUs ({', '.join(saved.gpu_models)})"),
        (
            saved.gpu_driver != now.gpu_driver,
            f"needs the GPU driver {saved.gpu_driver}, not {now.gpu_driver or 'none'}",
        ),
    ]
    return [clause for differs, clause in clauses if differs]
