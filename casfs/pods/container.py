"""A pod's container as restoring and saving both see it."""

import functools
from pathlib import Path

from casfs.checkpoints.cards import cards_in
from casfs.checkpoints.inputs import VolumeFiles
from casfs.checkpoints.plan import Plan
from casfs.containers.request import ImageVolume
from casfs.control.client import Client
from casfs.control.operations import PodStart
from casfs.pods.bundle import Bundle
from casfs.pods.launch import pod_launch
from casfs.pods.notices import Notices
from casfs.pods.outcomes import Reporter
from casfs.pods.runc import Runc
from casfs.pods.volumes import of_kind, pod_volumes
from indexer.format.checkpoints import volume_images


class PodContainer:
    def __init__(self, client: Client, bundle: Bundle, node: PodStart, report: Reporter) -> None:
        self.client = client
        self.bundle = bundle
        self.node = node
        self.report = report
        self.options = bundle.pod_options()
        self.store = node["store"]
        image, cards = bytes.fromhex(node["digests"]["/"]), cards_in(bundle.spec)
        self.volumes = pod_volumes(bundle, node["digests"], cards)
        self.scratch = of_kind(self.volumes, "scratch")
        self.runc = Runc(bundle, [each.volume for each in self.volumes])
        launch = pod_launch(bundle, self.volumes, cards)
        files, keys = VolumeFiles(str(bundle.root), of_kind(self.volumes, "data", "filled"), {}), node["checkpoint_key"]
        self.plan = Plan(image, launch, self.options.ignored, self.runc.runtime, cards, files, Path(keys))
        self.mounts = tuple(ImageVolume(f"volume@{each.hex()}", path) for path, each in volume_images(launch).items())

    @functools.cached_property
    def notices(self) -> Notices:
        """A container that is neither saved nor restored has none."""
        return Notices(self.bundle)

    def release(self) -> None:
        """Let a program that waits to be saved go on."""
        if "notices" in vars(self):
            self.notices.release()
