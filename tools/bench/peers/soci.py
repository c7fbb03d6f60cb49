"""SOCI 0.4, with its defaults. Its manual advises only a least size for lazy layers, which all of ours exceed."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from tools import cri, servers
from tools.bench.commands import run
from tools.bench.peers.pulls import PullAndRun, check_lazy, pull_and_run
from tools.bench.rig import Rig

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


def on_soci(rig: Rig) -> PullAndRun:
    rig.pushed("torch")
    rig.prepared("registry/torch-soci", lambda _: _push_soci_index(rig))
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
            pull = (programs / "soci", "-a", containerd.socket, "-n", cri.NAMESPACE, "image", "rpull", reference)
            done = pull_and_run(rig, containerd, reference, lambda: run(*pull, env=env))
            check_lazy("SOCI", _SOCI_STATE)
    return done
