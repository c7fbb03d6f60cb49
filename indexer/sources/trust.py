"""What a registry's TLS certificate is checked against: the system's CAs, and private ones."""

import glob
import os
import ssl
from pathlib import Path

from cache_tiers.errors import Error

_CERTS_FOLDERS = ("/etc/docker/certs.d", "/etc/containers/certs.d", "~/.config/containers/certs.d")


def tls_context(host: str, ca_file: Path | None) -> ssl.SSLContext:
    """As in Docker and Podman, `certs.d/HOST` holds CAs as `*.crt`, and a client's pair as `*.cert` and `*.key`."""
    context = ssl.create_default_context()
    folders = [os.path.join(os.path.expanduser(folder), host) for folder in _CERTS_FOLDERS]
    found = [Path(folder, name) for folder in folders for name in sorted(glob.glob("*", root_dir=folder))]
    for path in [*found, *filter(None, [ca_file])]:
        try:
            if path == ca_file or path.suffix == ".crt":
                context.load_verify_locations(path)
            elif path.suffix == ".cert":
                context.load_cert_chain(path, path.with_suffix(".key"), password="")
        except OSError as error:
            raise Error(f"cannot load the certificate {path}: {error.strerror}: give a readable PEM file") from error
    return context
