"""Restores a checkpoint as a pod's container. After a failure, the pod is again as containerd made it."""

import contextlib
import os
import socket
import stat
from pathlib import Path

from casfs.checkpoints.cuda import resume_gpus
from casfs.checkpoints.files import scratch_layers
from casfs.checkpoints.processes import container_pids
from casfs.checkpoints.restore import mounted_files
from casfs.checkpoints.resume import prefetch_images
from casfs.containers.namespaces import inside
from casfs.pods.container import PodContainer
from casfs.pods.overlays import discard_changes
from casfs.trees import remove_tree
from indexer.format.checkpoints import Checkpoint

# The script casfs-runc looks for these two.
_RESTORED = "casfs-restored"
_ROOT_CHANGED = "casfs-root-changed"


def restore(container: PodContainer, checkpoint: Checkpoint) -> None:
    bundle, runc, notices = container.bundle, container.runc, container.notices
    with mounted_files(container.client, container.store, checkpoint) as files, contextlib.ExitStack() as undo:
        prefetch_images(container.client, container.store, checkpoint, container.mounts)
        (bundle.path / _ROOT_CHANGED).touch()
        undo.callback(_undo, container, files.path)
        _hand_over_streams(bundle.spec["process"]["user"]["uid"])
        # criu writes the saved pod's host name into the sandbox's namespace.
        uts = bundle.namespaces["uts"]
        name = inside(uts, socket.gethostname)
        try:
            runc.restore(checkpoint, files.path, container.scratch)
        finally:
            inside(uts, lambda: socket.sethostname(name))
        resume_gpus(runc, bundle.spec, checkpoint.gpu_processes, checkpoint.gpu_uuids)
        # It follows from the pod's requests and the node's size, so it is no part of the match.
        if (score := bundle.spec["process"].get("oomScoreAdj")) is not None:
            for pid in container_pids(runc):
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    Path(f"/proc/{pid}/oom_score_adj").write_text(str(score))
        (bundle.state / bundle.id / _RESTORED).touch()
        undo.pop_all()
        notices.restored()


def _hand_over_streams(uid: int) -> None:
    """As `runc create` does, so that a program which is not root can open /dev/stdout."""
    for stream in (0, 1, 2):
        if stat.S_ISFIFO(os.fstat(stream).st_mode):
            os.fchown(stream, uid, -1)


def _undo(container: PodContainer, files: Path) -> None:
    bundle = container.bundle
    container.runc.delete()
    bundle.pid_file.unlink(missing_ok=True)
    for layer, target in scratch_layers(files, container.scratch):
        for entry in layer.glob("changed/*"):
            remove_tree(target / entry.name)
    discard_changes(bundle.root)
    (bundle.path / _ROOT_CHANGED).unlink()
