"""Starts the process that saves a pod's container. It outlives `runc create`, and the container never waits for it."""

import os

from msgspec.structs import replace

from cache_tiers.errors import Error
from casfs.checkpoints.capture import Ended
from casfs.checkpoints.catalog import keys_for_saving
from casfs.checkpoints.volume_reads import VolumeReads
from casfs.pods.container import PodContainer
from casfs.pods.election import Taken, check_due, win_on_node
from casfs.pods.launch import own_variables
from casfs.pods.rescue import start_watchdog
from indexer.format.checkpoints import Checkpoint, Record


def start_saver(container: PodContainer, catalog: list[Record]) -> None:
    """Raise if the container will not be saved."""
    draft = _draft(container, catalog)
    assert container.notices
    watching, signal = os.pipe()
    if not os.fork():
        try:
            _save_watched(container, draft, signal)
        finally:
            os._exit(0)
    os.close(signal)
    os.read(watching, 1)


def _draft(container: PodContainer, catalog: list[Record]) -> Checkpoint:
    """Return the checkpoint to be, which has its ID but no files yet."""
    if container.node["saver_env"] is None:
        raise Taken("this node's daemon does not have --save-checkpoints")
    if (file := container.options.ready_file) and container.runc.tree.find(file):
        raise Error(f"{file} exists before the container has started: name another in casfs/ready-file")
    if file and not container.bundle.shows(file):
        raise Error(f"casfs cannot see {file} from outside the container: name a path such as /tmp/ready")
    draft = container.plan.draft(container.bundle.image)
    if own := own_variables(container.bundle, draft.launch):
        raise Error(f"no other pod could have the same {', '.join(own)}: name that in casfs/ignore-env")
    keys = keys_for_saving(container.plan.key_file, container.client.layout, container.report.say)
    draft = replace(draft, id=keys.id_of(draft))
    if draft.id in container.node["given_up"]:
        raise Error("saving it has failed twice on this node")
    check_due(catalog, draft.id)
    win_on_node(container.client.layout.savers, draft.id)
    return draft


def _save_watched(container: PodContainer, draft: Checkpoint, signal: int) -> None:
    """However this process ends, even for lack of memory, the container is left neither paused nor waiting."""
    os.setsid()
    os.chdir("/")
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nothing, stream)
    try:
        lifeline = start_watchdog(container.bundle, container.client.layout.root, container.report.log, draft.id)
        # A `runc pause` or `runc checkpoint` may outlive this process, and the rescue must come after it.
        container.runc.inherited.append(lifeline)
        _save(container, draft, signal)
    finally:
        container.release()
    os.write(lifeline, b"done\n")


def _save(container: PodContainer, draft: Checkpoint, signal: int) -> None:
    try:
        with VolumeReads(container.plan.files) as reads:
            os.close(signal)  # Only now may the container start.
            path = os.environ["PATH"]
            os.environ.clear()
            os.environ.update(container.node["saver_env"] or {}, PATH=path)
            from casfs.pods.save import save

            save(container, draft, reads)
    except (Taken, Ended) as error:
        container.report("save_skipped", f"no checkpoint was made, as {error}")
    except Exception as error:
        why = error if isinstance(error, Error | OSError) else repr(error)
        container.report("save_failed", f"no checkpoint was made, as {why}", draft.id)
