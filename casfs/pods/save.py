"""Saves a pod's container, which runs on. The checkpoint is stored, restored as a trial, and only then published."""

import contextlib
import mmap
import os
from pathlib import Path

from msgspec.structs import replace

from cache_tiers.digest import Digest
from cache_tiers.errors import Error
from cache_tiers.stores.opener import open_store
from casfs.checkpoints.capture import Source, capture
from casfs.checkpoints.processes import container_pids
from casfs.checkpoints.publish import Publisher
from casfs.checkpoints.restore import PodCopy
from casfs.checkpoints.trial import trial_restore
from casfs.checkpoints.volume_reads import VolumeReads
from casfs.containers.namespaces import empty_pod
from casfs.containers.request import Request
from casfs.pods.container import PodContainer
from casfs.pods.election import won_in_store
from casfs.pods.mapped_pages import touched_pages
from casfs.pods.overlays import upper_layer
from casfs.pods.readiness import obstacles, wait_until_ready
from casfs.pods.volumes import Token, tokens
from indexer.format.checkpoint_keys import read_keys
from indexer.format.checkpoints import Checkpoint, volume_images
from indexer.format.profile_reads import Read
from indexer.gc import marks


def save(container: PodContainer, draft: Checkpoint, volume_reads: VolumeReads) -> None:
    client, url, store = container.client, container.store, open_store(container.store)
    first_tokens = tokens(container.volumes)
    with contextlib.ExitStack() as stack:
        stack.enter_context(won_in_store(store, draft.image, draft.id))
        pid = wait_until_ready(container)
        # The saved files lie in the directory of a mount, which the daemon removes if this process dies.
        mount = stack.enter_context(client.container_root(url, draft.image_by_digest, prefetch=False, record=True))
        (folder := mount.directory / "checkpoint").mkdir(mode=0o700)
        source = Source(
            container.runc,
            container.notices.path,
            upper_layer(container.bundle.root),
            lambda: obstacles(container, pid, since=draft.created),
            settle_seconds=5,  # for a probe's or a hook's process to end
            allow_sharing=None if container.options.shared_random_state else 'casfs/shared-random-state: "true"',
            scratch=container.scratch,
        )
        touched: list[Read] = []

        def note_pages() -> None:
            touched.extend(read for each in container_pids(container.runc) for read in touched_pages(each))

        saved = capture(source, draft, volume_reads, folder, note_pages)
        container.release()
        # kubelet itself keeps reading the tokens, so only the saved bytes can tell whether the container has.
        own_tokens = {*first_tokens, *tokens(container.volumes)}
        _check_free_of(own_tokens, folder)
        resolve = container.runc.tree.resolve
        token_paths = {resolve(token.path) for token in own_tokens}
        inputs = [each for each in saved.inputs or [] if resolve(os.fsdecode(each.path)) not in token_paths]
        publisher = Publisher(store, stack.enter_context(marks.writing(store)), read_keys(container.plan.key_file))
        checkpoint = publisher.store_folder(replace(saved, inputs=inputs), folder, _ignore)
        reads = _trial_reads(container, checkpoint, mount.directory / "scratch")
        _add_by_image(reads, touched, container, checkpoint)
        publisher.publish(checkpoint, reads)
    container.report("saved", f"saved checkpoint {checkpoint.id}")


def _ignore(warning: str) -> None:
    """These are about profiles and odd files, and of no use in a pod's log."""


def _check_free_of(own_tokens: set[Token], folder: Path) -> None:
    for path in folder.rglob("*"):
        if own_tokens and not path.is_symlink() and path.is_file() and path.stat().st_size:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                if token := next((each for each in own_tokens if data.find(each.text) >= 0), None):
                    raise Error(f"the container holds {token.path}, which ends with its pod: read it after the restore")


def _trial_reads(container: PodContainer, checkpoint: Checkpoint, folder: Path) -> dict[Digest, list[Read]]:
    scratch = [each._replace(source=str(folder / str(number))) for number, each in enumerate(container.scratch)]
    for volume in scratch:
        Path(volume.source).mkdir(parents=True)
    request = Request(tuple(checkpoint.launch.args), user=checkpoint.launch.user, mounts=container.mounts)
    with empty_pod() as namespaces:
        runtime, pod = container.runc.runtime, PodCopy(container.notices.spec, scratch, namespaces)
        with trial_restore(container.client, container.store, checkpoint, runtime, request, _ignore, pod) as trial:
            return trial.reads()


def _add_by_image(
    reads: dict[Digest, list[Read]], touched: list[Read], container: PodContainer, checkpoint: Checkpoint
) -> None:
    tree = container.runc.tree
    images = {tree.resolve(target): digest for target, digest in volume_images(checkpoint.launch).items()}
    for read in touched:
        if not (volume := tree.volume_of(os.fsdecode(read.path))):
            reads[checkpoint.image].append(read)
        elif volume.target in images:
            reads[images[volume.target]].append(read._replace(path=read.path.removeprefix(volume.target.encode())))
