"""The simulated links to a store, and the certificates with which they speak HTTPS."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tools import servers
from tools.bench.commands import run

FAST, REFERENCE = 1250, 250
"""What the two usual links carry in all, in MB/s."""
RATES = (2, 12, REFERENCE, FAST)
_SYSTEM_BUNDLE = Path("/etc/ssl/certs/ca-certificates.crt")


class Certificates(NamedTuple):
    server: Path
    """The key and the certificate of 127.0.0.1."""
    bundle: Path
    """The system's authorities and then ours, so that a client pays to parse them all, as it does in real life."""


def make_certificates(directory: Path) -> Certificates:
    directory.mkdir(parents=True, exist_ok=True)
    authority, authority_key, leaf, key = (directory / name for name in ("ca.crt", "ca.key", "leaf.crt", "leaf.key"))
    request = ("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")
    signs = "-addext keyUsage=critical,keyCertSign"
    run(*request, "-subj", "/CN=casfs benchmark", *signs.split(), "-keyout", authority_key, "-out", authority)
    serves = "-subj /CN=store -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    run(*request, *serves.split(), "-CA", authority, "-CAkey", authority_key, "-keyout", key, "-out", leaf)
    made = Certificates(directory / "server.pem", directory / "bundle.pem")
    made.server.write_bytes(key.read_bytes() + leaf.read_bytes())
    made.bundle.write_bytes(_SYSTEM_BUNDLE.read_bytes() + authority.read_bytes())
    return made


@dataclass(frozen=True)
class StoreLink(servers.Link):
    bundle: Path | None
    """The authorities that a client must trust, or None for plain HTTP."""

    @property
    def url(self) -> str:
        return f"https://{self.address}" if self.bundle else super().url

    @property
    def env(self) -> dict[str, str]:
        """What an S3 client needs in its environment to reach the store through this link."""
        trust = dict.fromkeys(("AWS_CA_BUNDLE", "SSL_CERT_FILE"), str(self.bundle)) if self.bundle else {}
        return servers.S3(self.port).env | {"AWS_ENDPOINT_URL": self.url} | trust

    @property
    def log(self) -> str:
        return self.counts.with_name("server.log").read_text()
