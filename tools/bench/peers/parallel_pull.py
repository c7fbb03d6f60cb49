"""containerd 2, which downloads each layer in parallel ranges before it starts the container."""

import os
from pathlib import Path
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


def _igzip(rig: Rig) -> Path:
    """Return a folder with `igzip`. containerd 2 unpacks with that if it finds it, which is faster than with pigz."""

    def build(root: Path) -> None:
        run("mmdebstrap", "--quiet", "--variant=extract", "--include=isal", "bookworm", root)
        [library] = root.glob("usr/lib/*/libisal.so.2")
        (program := root / "opt/igzip").parent.mkdir(exist_ok=True)
        program.write_text(f'#!/bin/sh\nLD_PRELOAD="{library}" exec "{root}/usr/bin/igzip" "$@"\n')
        program.chmod(0o755)
        run(program, "--version")

    return rig.prepared("igzip", build) / "opt"


def on_containerd2(rig: Rig) -> PullAndRun:
    reference = rig.pushed("torch")
    with (
        mock.patch.dict(os.environ, PATH=f"{containerd2_programs()}:{_igzip(rig)}:{os.environ['PATH']}"),
        rig.scratch() as scratch,
        servers.containerd(scratch, _SETTINGS + '[plugins."io.containerd.nri.v1.nri"]\ndisable = true'),
    ):
        containerd = cri.Cri(scratch, "overlayfs")
        pull = containerd.command("-n", cri.NAMESPACE, "image", "pull", "--plain-http", reference)
        done = pull_and_run(rig, containerd, reference, lambda: run(*pull))
    if done.traffic.requests < done.traffic.bytes / _RANGE:
        raise RuntimeError(f"containerd did not download in ranges: {done.traffic}")
    return done
