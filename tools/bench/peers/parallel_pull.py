"""containerd 2, which downloads each layer in parallel ranges before it starts the container."""

import os
from unittest import mock

from tools import cri, servers
from tools.bench.commands import run
from tools.bench.peers.pulls import PullAndRun, pull_and_run
from tools.bench.rig import Rig
from tools.sandbox import containerd2_programs

_RANGE = 16 << 20
_SETTINGS = f"""
[plugins."io.containerd.transfer.v1.local"]
max_concurrent_downloads = 8
concurrent_layer_fetch_buffer = {_RANGE}
"""
"""Three connections fill the reference link, and each layer needs its own."""


def on_containerd2(rig: Rig) -> PullAndRun:
    reference = rig.pushed("torch")
    with (
        mock.patch.dict(os.environ, PATH=f"{containerd2_programs()}:{os.environ['PATH']}"),
        rig.scratch() as scratch,
        servers.containerd(scratch, _SETTINGS + '[plugins."io.containerd.nri.v1.nri"]\ndisable = true'),
    ):
        containerd = cri.Cri(scratch, "overlayfs")
        pull = containerd.command("-n", cri.NAMESPACE, "image", "pull", "--plain-http", reference)
        done = pull_and_run(rig, containerd, reference, lambda: run(*pull))
    if done.traffic.requests < done.traffic.bytes / _RANGE:
        raise RuntimeError(f"containerd did not download in ranges: {done.traffic}")
    return done
