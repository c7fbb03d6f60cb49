"""How casfs reaches its store through variables: a proxy, a private CA, and credentials for Azure and Google Cloud."""

import re
import shlex
import ssl
from collections.abc import Mapping

import certifi

from cache_tiers.errors import Error

CA_BUNDLE = "/etc/casfs/ca.pem"
VARIABLES = "/etc/casfs/network"
"""A shell script that a release's `casfs` command reads, and so the daemon too."""

PROXY_KEYS = ("HTTPS_PROXY", "HTTP_PROXY")
GOOGLE_KEY = "GOOGLE_APPLICATION_CREDENTIALS"
CLOUD_KEYS = (
    *("AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_KEY", "AZURE_STORAGE_SAS_TOKEN"),
    *("AZURE_STORAGE_ENDPOINT", "AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET", GOOGLE_KEY),
)
# A machine's own credentials come from these addresses, which a proxy would answer for itself.
_NEVER_PROXIED = ("169.254.169.254", "169.254.170.23", "metadata.google.internal")
_CA_KEYS = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE")


def ca_bundle(private: str) -> bytes:
    """Return the public CAs and the certificates in `private`. The variables that name a bundle replace the default."""
    bodies = re.findall(r"-----BEGIN CERTIFICATE-----(.*?)-----END CERTIFICATE-----", private, re.DOTALL)
    if "PRIVATE KEY-----" in private:
        raise Error("`ca` holds a private key: give only the CA's certificate")
    if not bodies or len(bodies) != private.count("BEGIN CERTIFICATE"):
        raise Error("`ca` is not a whole certificate in PEM form: give the file's content, as with helm's --set-file")
    try:
        # YAML may have indented the lines, or folded them into one.
        encoded = [ssl.PEM_cert_to_DER_cert(f"{ssl.PEM_HEADER}\n{body}\n{ssl.PEM_FOOTER}") for body in bodies]
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=b"".join(encoded))
    except (ValueError, ssl.SSLError) as error:
        raise Error(f"`ca` holds a damaged certificate: {error}") from error
    return "\n".join([certifi.contents(), *map(ssl.DER_cert_to_PEM_cert, encoded)]).encode()


def network_files(ca: str, proxy: str, no_proxy: str, secrets: Mapping[str, str]) -> dict[str, bytes | None]:
    """A proxy with a password comes from the `secrets`."""
    variables = {key: url for key in PROXY_KEYS if (url := proxy or secrets.get(key))}
    if variables or no_proxy:
        variables["NO_PROXY"] = ",".join([*no_proxy.replace(",", " ").split(), *_NEVER_PROXIED])
    if ca:
        variables |= dict.fromkeys(_CA_KEYS, CA_BUNDLE)
    variables |= {key: secrets[key] for key in CLOUD_KEYS if key in secrets}
    script = "".join(f"export {key}={shlex.quote(value)}\n" for key, value in variables.items())
    return {CA_BUNDLE: ca_bundle(ca) if ca else None, VARIABLES: script.encode() or None}
