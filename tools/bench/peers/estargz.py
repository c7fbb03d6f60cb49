"""The eStargz snapshotter, on images that `ctr-remote image optimize` has converted."""

import json
from pathlib import Path

from tools import cri, servers
from tools.bench.commands import run
from tools.bench.peers.pulls import PullAndRun, check_lazy, pull_and_run
from tools.bench.programs import TORCH
from tools.bench.rig import Rig

_PACKAGES = "golang-go,golang-github-containerd-stargz-snapshotter-dev"


def _settings(recorded: bool) -> str:
    """Return the fastest of the settings that were tried on the reference link.

    By default, the snapshotter prefetches over one connection, and fetches what is missing in pieces of 50 kB. It also
    fetches the rest of the image meanwhile, which takes cores from the start.
    """
    piece = (1 if recorded else 4) << 20
    return json.dumps({"PrefetchChunkSize": 8 << 20, "ChunkSize": piece, "NoBackgroundFetch": True})


def _daemon(rig: Rig) -> Path:
    def build(program: Path) -> None:
        extract = ("mmdebstrap", "--quiet", "--variant=extract", f"--include={_PACKAGES}", "trixie")
        sources = rig.prepared("stargz-sources", lambda path: run(*extract, path))
        env = {"GO111MODULE": "off", "GOPATH": str(sources / "usr/share/gocode"), "CGO_ENABLED": "0"}
        env |= {"GOCACHE": str(sources / "cache"), "GOFLAGS": ""}
        go = max(sources.glob("usr/lib/go-*/bin/go"))
        run(go, "build", "-o", program, Path(__file__).with_name("stargzd") / "main.go", env=env)

    return rig.prepared("stargzd", build)


def _convert(rig: Rig, tag: str, recorded: bool) -> None:
    source, target = (f"{rig.registry.address}/bench:{each}" for each in ("torch", tag))
    # The recording ends when the command does, or else after the period.
    record = ("--period=120", "--entrypoint", json.dumps(TORCH[:1]), "--args", json.dumps(TORCH[1:]))
    # The default level, 9, takes several times as long to convert.
    options = ("--oci", "--estargz-compression-level=6", *(record if recorded else ["--no-optimize"]))
    with rig.scratch() as scratch, servers.containerd(scratch) as containerd:
        # Only a recording needs the layers unpacked.
        run(*containerd.command(*(("image", "pull") if recorded else ("content", "fetch")), "--plain-http", source))
        run(*containerd.command("image", "optimize", *options, source, target, program="ctr-remote"))
        run(*containerd.command("image", "push", "--plain-http", target))


def on_estargz(rig: Rig, *, recorded: bool) -> PullAndRun:
    """If `recorded`, the image begins with the files that the command reads, and the pull prefetches them."""
    suffix = "-estargz-recorded" if recorded else "-estargz"
    reference, daemon = rig.pushed("torch") + suffix, _daemon(rig)
    rig.prepared(f"registry/torch{suffix}", lambda _: _convert(rig, f"torch{suffix}", recorded))
    with rig.scratch() as scratch:
        socket, state = scratch / "stargz.sock", scratch / "stargz"
        state.mkdir()
        run("mount", "--bind", state, state)  # Unmounting this takes the layers' mounts with it.
        try:
            with (
                servers.running([daemon, socket, state, _settings(recorded)], scratch / "daemon", socket.exists),
                servers.containerd(scratch, f'[proxy_plugins.stargz]\ntype = "snapshot"\naddress = "{socket}"'),
            ):
                containerd = cri.Cri(scratch, "stargz")
                words = ("-n", cri.NAMESPACE, "image", "rpull", "--plain-http", reference)
                done = pull_and_run(rig, containerd, reference, lambda: containerd.ctr(*words, program="ctr-remote"))
                check_lazy("eStargz", state)
        finally:
            run("umount", "--lazy", state)
    return done
