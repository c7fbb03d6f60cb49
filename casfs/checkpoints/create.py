"""Makes a checkpoint: save, store, restore once as a trial, and only then publish.

The trial proves that the checkpoint restores, and shows what a restore and the first work after it read.
"""

import os
import re
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from cache_tiers.digest import Digest
from cache_tiers.errors import Error, Unsupported
from cache_tiers.stores.opener import open_store
from casfs.checkpoints.cards import requested_cards
from casfs.checkpoints.catalog import key_file, keys_for_saving
from casfs.checkpoints.cuda import load_driver
from casfs.checkpoints.inputs import VolumeFiles, mounted_digests
from casfs.checkpoints.machine import describe_machine
from casfs.checkpoints.matching import describe_launch, without_env
from casfs.checkpoints.ports import Address, Ports
from casfs.checkpoints.publish import Publisher
from casfs.checkpoints.restore import mounted_files, restore
from casfs.checkpoints.save import Recipe, save
from casfs.checkpoints.throwaway import throwaway_views
from casfs.checkpoints.volume_reads import VolumeReads
from casfs.containers.container import CHECKPOINTING, RESTORED, Container
from casfs.containers.images import Images, mounted_images
from casfs.containers.namespaces import with_replaced
from casfs.containers.readiness import succeeds, wait_until
from casfs.containers.request import ImageVolume, Request
from casfs.containers.runtimes import Runtime, find_runtime
from casfs.control.client import Client, ContainerRoot
from casfs.control.operations import Operations
from indexer.format.checkpoints import Checkpoint
from indexer.format.index import Index
from indexer.format.metadata import load_index
from indexer.format.profile_reads import Read, file_ids_by_path
from indexer.gc import marks

_QUIET_SECONDS = 2.0
_UNPROMPTED_SECONDS = 20.0
_LIBRARY = re.compile(rb"\.so(\.[\d.]+)?$")


class _Trial(NamedTuple):
    image_reads: dict[Digest, list[Read]]
    """From the root's image, and from those of the volumes."""
    ports: list[Address]
    worked: bool


class CheckpointCreator:
    def __init__(
        self, client: Client, store_url: str, request: Request, recipe: Recipe, warn: Callable[[str], None]
    ) -> None:
        self._client = client
        self._url = store_url
        self._request = request
        self._recipe = recipe
        self._warn = warn
        self._runtime: Runtime = find_runtime(request.runtime)

    def create(self, image: str) -> tuple[Checkpoint, int]:
        """Return the checkpoint, and the bytes that it added to the store."""
        machine = describe_machine(self._runtime, requested_cards(self._request.gpus))
        if self._request.gpus:
            if self._runtime.sandboxed:
                raise Unsupported("the driver cannot reach a process inside runsc to save its GPU: use --runtime runc")
            if not machine.gpu_models:
                raise Unsupported(f"--gpus {self._request.gpus} gives no GPU of NVIDIA's, and casfs can save no other")
            load_driver()
        store, layout = open_store(self._url), self._client.layout
        # Without --first-work the trial may do no work to record, so the boot's reads are recorded as a fallback.
        record = not self._recipe.first_work
        with (
            mounted_images(
                self._client, self._url, image, self._request.mounts, self._warn, prefetch=not record, record=record
            ) as images,
            marks.writing(store) as writer,
        ):
            publisher = Publisher(store, writer, keys_for_saving(key_file(layout), layout, self._warn))
            root = images.root
            digest, ignored = bytes.fromhex(root.digest), list(self._request.ignore_env)
            folder = root.directory / "checkpoint"
            folder.mkdir(mode=0o700)
            files = VolumeFiles(str(root.path), self._request.volumes, mounted_digests(self._client))
            with (
                VolumeReads(files, self._runtime.sandboxed) as volume_reads,
                Container(self._runtime, images, self._request, CHECKPOINTING) as container,
            ):
                launch = describe_launch(self._runtime.name, container.process, self._request, images)
                draft = Checkpoint(digest, image, without_env(launch, ignored), machine, b"", 0, 0, ignored_env=ignored)
                saved = save(container, self._request, self._recipe, draft, volume_reads, folder)
            checkpoint = publisher.store_folder(saved, folder, self._warn)
            trial = self._trial_restore(checkpoint, images.pinned)
            reads = trial.image_reads
            if not trial.worked:
                # Pages of mapped files, such as libraries and weights, are not in a checkpoint.
                # The trial did not show which of them the first work needs, so take those that the boot read.
                reads[digest] += [read for read in recorded(self._client, root) if _LIBRARY.search(read.path)]
                for mount in images.volumes.values():
                    volume = load_index(store, bytes.fromhex(mount.digest))
                    reads[volume.digest] += _not_in_memory(volume, recorded(self._client, mount), publisher.chunks)
            checkpoint = msgspec.structs.replace(checkpoint, ports=trial.ports or checkpoint.ports)
            publisher.publish(checkpoint, reads)
        return checkpoint, publisher.bytes_added

    def _trial_restore(self, checkpoint: Checkpoint, volumes: list[ImageVolume]) -> _Trial:
        image = checkpoint.image_by_digest
        with (
            mounted_images(self._client, self._url, image, volumes, self._warn, prefetch=False, record=True) as images,
            mounted_files(self._client, self._url, checkpoint) as files,
            throwaway_views(self._request.volumes, images.root, self._warn) as views,
            Container(self._runtime, images, _with_sources(self._request, views), RESTORED) as container,
        ):
            try:
                streams, ports = restore(container, checkpoint, files.path)
            except Error as error:
                raise Error(f"no checkpoint was made, as the saved container does not restore: {error}") from error
            streams.connect(stdin=None, stdout=2, stderr=2)
            worked = self._first_work(container, ports, views)
            return _Trial(recorded_by_image(self._client, images), ports.addresses, worked)

    def _first_work(self, container: Container, ports: Ports, views: dict[str, str]) -> bool:
        """Let the restored container do its first work, and return whether it did any.

        The command sees the volumes as the container does, so that the two can still talk through them.
        """
        command = self._recipe.first_work
        deadline = time.monotonic() + (self._recipe.timeout if command else _UNPROMPTED_SECONDS)
        worked = False

        def answered() -> bool:
            nonlocal worked
            ports.discover()
            worked = with_replaced(views, lambda: succeeds(command or "", container, deadline))
            return worked

        if command:
            wait_until(container, answered, deadline)
        else:
            self._wait_for_quiet(container, deadline)
            ports.discover()
        status = container.wait(0)
        if container.interrupted:
            raise Error("no checkpoint was made, as casfs was interrupted")
        if status and (failure := container.runtime_failure()):
            raise Error(f"no checkpoint was made, as in the trial restore {failure}")
        if command and not worked:
            late = f"within {self._recipe.timeout:g} s: check it on the host, or give a longer --timeout"
            why = late if status is None else f"before it exited with status {status}"
            raise Error(f"no checkpoint was made, as --first-work did not succeed on the restored container {why}")
        if status:
            raise Error(f"no checkpoint was made, as the container exited with status {status} in its trial restore")
        return worked or status == 0

    def _wait_for_quiet(self, container: Container, deadline: float) -> None:
        """Wait until the container ends, or stops reading anything new."""
        before = None
        while (reads := recorded_by_image(self._client, container.images)) != before and time.monotonic() < deadline:
            if container.interrupted or container.wait(_QUIET_SECONDS) is not None:
                return
            before = reads


def _with_sources(request: Request, sources: dict[str, str]) -> Request:
    volumes = (volume._replace(source=sources.get(volume.source, volume.source)) for volume in request.volumes)
    return request._replace(volumes=tuple(volumes))


def _not_in_memory(volume: Index, reads: list[Read], held: set[Digest]) -> list[Read]:
    """Leave out the files of which the checkpoint holds the greater part: those were copied, not mapped."""
    copied = set()
    for path, content in file_ids_by_path(volume, (read.path for read in reads)).items():
        chunk_ids = volume.content(content).chunk_ids
        if 2 * sum(volume.chunks.digest(chunk_id) in held for chunk_id in chunk_ids) > len(chunk_ids):
            copied.add(path)
    return [read for read in reads if read.path not in copied]


def recorded_by_image(client: Client, images: Images) -> dict[Digest, list[Read]]:
    reads: dict[Digest, list[Read]] = {}
    for mount in images.mounts:
        reads.setdefault(bytes.fromhex(mount.digest), []).extend(recorded(client, mount))
    return reads


def recorded(client: Client, root: ContainerRoot) -> list[Read]:
    reads = client.ask(Operations.recorded, id=root.id)
    return [Read(os.fsencode(path), offset, size) for path, offset, size in reads]
