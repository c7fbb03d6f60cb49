"""`casfs checkpoint create`: boot, save, store, give the trial restore its first work, and only then publish."""

import re
import time
from collections.abc import Callable

import msgspec

from cache_tiers.digest import Digest
from cache_tiers.errors import Error, Unsupported
from cache_tiers.stores.opener import open_store
from casfs.checkpoints.cards import requested_cards
from casfs.checkpoints.catalog import keys_for_saving
from casfs.checkpoints.cuda import load_driver
from casfs.checkpoints.plan import plan_request
from casfs.checkpoints.publish import Publisher
from casfs.checkpoints.save import Recipe, save
from casfs.checkpoints.trial import Trial, recorded, trial_restore
from casfs.checkpoints.volume_reads import VolumeReads
from casfs.containers.container import CHECKPOINTING, Container
from casfs.containers.images import mounted_images
from casfs.containers.namespaces import with_replaced
from casfs.containers.readiness import succeeds, wait_until
from casfs.containers.request import Request
from casfs.containers.runtimes import find_runtime
from casfs.control.client import Client
from indexer.format.checkpoints import Checkpoint
from indexer.format.index import Index
from indexer.format.metadata import load_index
from indexer.format.profile_reads import Read, file_ids_by_path
from indexer.gc import marks

_QUIET_SECONDS = 2.0
_UNPROMPTED_SECONDS = 20.0
_LIBRARY = re.compile(rb"\.so(\.[\d.]+)?$")


def create_checkpoint(
    client: Client, url: str, image: str, request: Request, recipe: Recipe, warn: Callable[[str], None]
) -> tuple[Checkpoint, int]:
    """Return the checkpoint, and the bytes that it added to the store."""
    runtime, store = find_runtime(request.runtime), open_store(url)
    if request.gpus:
        if runtime.sandboxed:
            raise Unsupported("the driver cannot reach a process inside runsc to save its GPU: use --runtime runc")
        if not requested_cards(request.gpus):
            raise Unsupported(f"--gpus {request.gpus} gives no GPU of NVIDIA's, and casfs can save no other")
        load_driver()
    # Without --first-work the trial may do no work to record, so the boot's reads are recorded as a fallback.
    record = not recipe.first_work
    with (
        mounted_images(client, url, image, request.mounts, warn, prefetch=not record, record=record) as images,
        marks.writing(store) as writer,
    ):
        plan = plan_request(client, images, request, runtime)
        draft = plan.draft(image)
        publisher = Publisher(store, writer, keys_for_saving(plan.key_file, client.layout, warn))
        (folder := images.root.directory / "checkpoint").mkdir(mode=0o700)
        with (
            VolumeReads(plan.files, runtime.sandboxed) as volume_reads,
            Container(runtime, images, request, CHECKPOINTING) as container,
        ):
            saved = save(container, request, recipe, draft, volume_reads, folder)
        # The signal was passed on to the container, so it may have been saved too, and would end every replica.
        if container.interrupted:
            raise Error("no checkpoint was made, as casfs was interrupted")
        checkpoint = publisher.store_folder(saved, folder, warn)
        try:
            with trial_restore(client, url, checkpoint, runtime, request._replace(mounts=images.pinned), warn) as trial:
                worked = _first_work(trial, recipe)
                reads, ports = trial.reads(), trial.ports.addresses
        except Error as error:
            raise Error(f"no checkpoint was made, as {error}") from error
        if not worked:
            # Pages of mapped files, such as libraries and weights, are not in a checkpoint.
            # The trial did not show which of them the first work needs, so take those that the boot read.
            reads[plan.image] += [read for read in recorded(client, images.root) if _LIBRARY.search(read.path)]
            for mount in images.volumes.values():
                volume = load_index(store, bytes.fromhex(mount.digest))
                reads[volume.digest] += _not_in_memory(volume, recorded(client, mount), publisher.chunks)
        checkpoint = msgspec.structs.replace(checkpoint, ports=ports or checkpoint.ports)
        publisher.publish(checkpoint, reads)
    return checkpoint, publisher.bytes_added


def _first_work(trial: Trial, recipe: Recipe) -> bool:
    """Let the restored container do its first work, and return whether it did any.

    The command sees the volumes as the container does, so that the two can still talk through them.
    """
    container, command = trial.container, recipe.first_work
    deadline = time.monotonic() + (recipe.timeout if command else _UNPROMPTED_SECONDS)
    worked = False

    def answered() -> bool:
        nonlocal worked
        trial.ports.discover()
        worked = with_replaced(trial.views, lambda: succeeds(command or "", container, deadline))
        return worked

    if command:
        wait_until(container, answered, deadline)
    else:
        _wait_for_quiet(trial, deadline)
        trial.ports.discover()
    status = container.wait(0)
    if container.interrupted:
        raise Error("casfs was interrupted")
    if status and (failure := container.runtime_failure()):
        raise Error(f"in the trial restore {failure}")
    if command and not worked:
        late = f"within {recipe.timeout:g} s: check it on the host, or give a longer --timeout"
        why = late if status is None else f"before it exited with status {status}"
        raise Error(f"--first-work did not succeed on the restored container {why}")
    if status:
        raise Error(f"the container exited with status {status} in its trial restore")
    return worked or status == 0


def _wait_for_quiet(trial: Trial, deadline: float) -> None:
    """Wait until the container ends, or stops reading anything new."""
    before = None
    while (reads := trial.reads()) != before and time.monotonic() < deadline:
        if trial.container.interrupted or trial.container.wait(_QUIET_SECONDS) is not None:
            return
        before = reads


def _not_in_memory(volume: Index, reads: list[Read], held: set[Digest]) -> list[Read]:
    """Leave out the files of which the checkpoint holds the greater part: those were copied, not mapped."""
    copied = set()
    for path, content in file_ids_by_path(volume, (read.path for read in reads)).items():
        chunk_ids = volume.content(content).chunk_ids
        if 2 * sum(volume.chunks.digest(chunk_id) in held for chunk_id in chunk_ids) > len(chunk_ids):
            copied.add(path)
    return [read for read in reads if read.path not in copied]
