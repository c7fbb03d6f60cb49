"""A pod's container as restoring and saving both see it."""

import functools
from pathlib import Path

from casfs.checkpoints.inputs import VolumeFiles
from casfs.checkpoints.matching import without_env
from casfs.control.client import Client
from casfs.control.operations import PodStart
from casfs.pods.bundle import Bundle
from casfs.pods.launch import describe_launch
from casfs.pods.notices import Notices
from casfs.pods.outcomes import Reporter
from casfs.pods.runc import Runc
from casfs.pods.volumes import of_kind, pod_volumes


class PodContainer:
    def __init__(self, client: Client, bundle: Bundle, node: PodStart, report: Reporter) -> None:
        self.client = client
        self.bundle = bundle
        self.node = node
        self.report = report
        self.options = bundle.pod_options()
        self.store = node["store"]
        self.key_file = Path(node["checkpoint_key"])
        self.digest = bytes.fromhex(node["digests"]["/"])
        self.volumes = pod_volumes(bundle, node["digests"])
        self.scratch = of_kind(self.volumes, "scratch")
        self.files = VolumeFiles(str(bundle.root), of_kind(self.volumes, "data", "filled"), {})
        self.launch = without_env(describe_launch(bundle, self.volumes), self.options.ignored)
        self.runc = Runc(bundle.flags, bundle.id, bundle.path, bundle.root, [each.volume for each in self.volumes])

    @functools.cached_property
    def notices(self) -> Notices:
        """A container that is neither saved nor restored has none."""
        return Notices(self.bundle)

    def release(self) -> None:
        """Let a program that waits to be saved go on."""
        if "notices" in vars(self):
            self.notices.release()
