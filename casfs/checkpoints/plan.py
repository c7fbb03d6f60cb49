"""A container that is about to start, as a restore and a save both see it, for `casfs run` and for pods alike."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cache_tiers.digest import Digest
from cache_tiers.errors import NotFound
from casfs.checkpoints import matching
from casfs.checkpoints.cards import Card, requested_cards
from casfs.checkpoints.catalog import key_file, usable_checkpoints
from casfs.checkpoints.inputs import VolumeFiles, mounted_digests
from casfs.checkpoints.machine import describe_machine
from casfs.containers.images import Images
from casfs.containers.process import plan_process
from casfs.containers.request import Request
from casfs.containers.runtimes import Runtime
from casfs.control.client import Client
from indexer.format.checkpoints import NAMESPACE, Checkpoint, Launch, Record, image_source


class Plan(NamedTuple):
    image: Digest
    launch: Launch
    ignored_env: Sequence[str]
    runtime: Runtime
    cards: Sequence[Card]
    files: VolumeFiles
    key_file: Path

    def draft(self, name: str) -> Checkpoint:
        """Return the checkpoint to be, which has no files yet. `name` is the image's."""
        launch = matching.without_env(self.launch, self.ignored_env)
        machine = describe_machine(self.runtime, self.cards)
        return Checkpoint(self.image, name, launch, machine, b"", 0, time.time(), ignored_env=list(self.ignored_env))

    def choose(self, catalog: list[Record], trust_unrecorded: bool = False) -> Checkpoint:
        """Return the newest checkpoint that matches. Otherwise the error describes the one that comes closest."""
        compared = [
            (each, matching.launch_differences(each.launch, self.launch, [*each.ignored_env, *self.ignored_env]))
            for each in usable_checkpoints(catalog, self.image, self.launch.settings.get(NAMESPACE, ""), self.key_file)
        ]
        # Asking the runtime for its version takes time, so only a checkpoint that could match is worth it.
        if alike := [each for each, differences in compared if not differences]:
            machine = describe_machine(self.runtime, self.cards)
            compared = [(each, matching.machine_differences(each.machine, machine)) for each in alike]
        # Inputs come last, as they may have to be hashed.
        unfit = []
        for each in (each for each, differences in compared if not differences):
            if not (faults := matching.unfitness(each, self.files, trust_unrecorded)):
                return each
            unfit.append((each, faults))
        closest, differences = min(unfit or compared, key=lambda pair: len(pair[1]))
        raise NotFound(f"checkpoint {closest.id} {' and '.join(differences)}")


def plan_request(client: Client, images: Images, request: Request, runtime: Runtime) -> Plan:
    root = images.root
    volumes = [(volume.source, volume.target, volume.read_only) for volume in request.volumes]
    volumes += [(image_source(mount.digest), volume.target, True) for volume, mount in images.volumes.items()]
    settings = matching.confinement_settings(request.confinement)
    launch = Launch(runtime.name, *plan_process(root.config, request), volumes, request.gpus or "", settings)
    files = VolumeFiles(str(root.path), request.volumes, mounted_digests(client) if request.volumes else {})
    cards = requested_cards(request.gpus)
    return Plan(bytes.fromhex(root.digest), launch, request.ignore_env, runtime, cards, files, key_file(client.layout))
