"""Another lazy loader beside casfs: the same image, link and containerd."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from tools import cri, servers
from tools.bench.commands import run
from tools.bench.jobs import job
from tools.bench.node import empty_node
from tools.bench.programs import TORCH
from tools.bench.report import SOCI_NO_PROFILE, SOCI_PROFILE
from tools.bench.results import MB, Result
from tools.bench.rig import Rig, note
from tools.bench.stores import plain_store, profiled_store

_SOCI_STATE = Path("/var/lib/soci-snapshotter-grpc")
"""Its command and its daemon both have this path built in."""


def _soci_programs(rig: Rig) -> Path:
    extract = ("mmdebstrap", "--quiet", "--variant=extract", "--include=soci-snapshotter", "trixie")
    return rig.prepared("soci", lambda path: run(*extract, path)) / "usr/bin"


@contextlib.contextmanager
def _soci_state(scratch: Path) -> Iterator[None]:
    """The benchmark has a mount namespace of its own, so the machine's own SOCI is left alone."""
    for folder in (_SOCI_STATE, scratch / "soci"):
        folder.mkdir(exist_ok=True)
    run("mount", "--bind", scratch / "soci", _SOCI_STATE)
    try:
        yield
    finally:
        run("umount", "--lazy", _SOCI_STATE)
        with contextlib.suppress(OSError):
            _SOCI_STATE.rmdir()


def _push_soci_index(rig: Rig) -> None:
    reference, soci = f"{rig.registry.address}/bench:torch", _soci_programs(rig) / "soci"
    with rig.scratch() as scratch, _soci_state(scratch), servers.containerd(scratch) as containerd:
        run(*containerd.command("content", "fetch", "--plain-http", reference))
        run(soci, "--address", containerd.socket, "create", reference)
        run(soci, "--address", containerd.socket, "push", "--plain-http", reference)


@contextlib.contextmanager
def _with_tls(server: servers.Server, directory: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Give an HTTPS address for a server, and the variables that make Go trust it. SOCI 0.4's index needs TLS."""
    port, key, certificate = servers.free_port(), directory / "key.pem", directory / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=registry -addext subjectAltName=IP:127.0.0.1"
    run(*request.split(), "-keyout", key, "-out", certificate)
    (config := directory / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {directory}/nginx.pid; events {{}}
        http {{
            access_log off;
            upstream plain {{ server {server.address}; keepalive 64; }}
            server {{
                listen 127.0.0.1:{port} ssl; ssl_certificate {certificate}; ssl_certificate_key {key};
                location / {{
                    proxy_pass http://plain; proxy_http_version 1.1; proxy_set_header Connection "";
                    proxy_buffering off; proxy_buffer_size 256k; proxy_buffers 4 256k;
                }}
            }}
        }}""")
    with servers.running(["nginx", "-e", "stderr", "-c", config], directory / "nginx", lambda: servers.accepts(port)):
        yield f"127.0.0.1:{port}", {"SSL_CERT_FILE": str(certificate)}


def _on_soci(rig: Rig) -> tuple[float, float]:
    """Return the seconds from pull to exit, and the megabytes fetched by then."""
    programs = _soci_programs(rig)
    # TLS ends on SOCI's side of the link, so its handshakes cost no round trip. Layers come without it, as a mirror's.
    with rig.scratch() as scratch, _soci_state(scratch), _with_tls(rig.registry_link, scratch) as (host, env):
        socket, settings, reference = scratch / "soci.sock", scratch / "soci.toml", f"{host}/bench:torch"
        mirror = f'host = "{rig.registry_link.address}"\ninsecure = true\n'
        settings.write_text(f'[[resolver.host."{host}".mirrors]]\n{mirror}')
        daemon = [programs / "soci-snapshotter-grpc", "-address", socket, "-config", settings]
        with (
            servers.running(daemon, scratch / "soci-daemon", socket.exists, env),
            servers.containerd(scratch, f'[proxy_plugins.soci]\ntype = "snapshot"\naddress = "{socket}"'),
        ):
            containerd = cri.Cri(scratch, "soci")
            rig.registry_link.take_counts()
            started = time.perf_counter()
            run(programs / "soci", "-a", containerd.socket, "-n", cri.NAMESPACE, "image", "rpull", reference, env=env)
            pulled = time.perf_counter()
            containerd.run(reference, *TORCH)
            seconds, fetched = time.perf_counter() - started, rig.registry_link.take_counts().bytes / MB
            # SOCI falls back to an ordinary pull without a word. A layer that it loads lazily is a FUSE mount.
            mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
            lazy = sum(
                Path(point).is_relative_to(_SOCI_STATE) and kind.startswith("fuse") for _, point, kind, *_ in mounts
            )
            if lazy != 3:
                raise RuntimeError(f"SOCI loaded {lazy} of the image's 3 layers lazily")
    note(f"  soci: {seconds:.2f} s, of which the pull took {pulled - started:.2f} s")
    return seconds, fetched


def _on_casfs(rig: Rig, reference: str, store: str) -> float:
    with (
        rig.scratch() as scratch,
        empty_node(rig, store, *cri.daemon_options(scratch)) as node,
        cri.cri_containerd(scratch) as containerd,
    ):
        started = time.perf_counter()
        containerd.pull(reference)
        containerd.run(reference, *TORCH)
        seconds = time.perf_counter() - started
        if (counts := node.stats()["snapshotter"])["lazy"] != 3:
            raise RuntimeError(f"casfs did not load the image's 3 layers lazily: {counts}")
    note(f"  casfs: {seconds:.2f} s")
    return seconds


@job("soci", "Pull and `ctr run` of `import torch`, beside SOCI 0.4 with its defaults")
def soci(rig: Rig, result: Result) -> None:
    reference = rig.pushed("torch")
    rig.prepared("registry/torch-soci", lambda _: _push_soci_index(rig))
    theirs, plain, profiled = [], [], []
    for _ in range(rig.long_runs):
        theirs.append(_on_soci(rig))
        plain.append(_on_casfs(rig, reference, plain_store(rig)))
        profiled.append(_on_casfs(rig, reference, profiled_store(rig)))
    seconds = [each for each, _ in theirs]
    result.ratio(SOCI_NO_PROFILE, seconds, plain, at_least=2)
    result.ratio(SOCI_PROFILE, seconds, profiled, at_least=3)
    result.figure("fetched by SOCI by the time it exits", [fetched for _, fetched in theirs], "MB")
