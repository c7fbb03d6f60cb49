"""Azure's and Google's stores: their settings, and their identities against mocks of the token services."""

import base64
import hmac
import json
import os
import ssl
import subprocess
import sys
import time
from urllib.parse import parse_qs, urlencode

import pytest

from cache_tiers.errors import Denied, Error, Unavailable, Unsupported
from cache_tiers.stores.base import NoStore
from cache_tiers.stores.opener import open_store
from cache_tiers.stores.tokens import Token, Tokens
from tools.cloud_emulators import AZURE_ACCOUNT, AZURE_KEY

needs_azurite = pytest.mark.conda
JSON = {"Content-Type": "application/json"}


def answer(status=200, **fields):
    return status, json.dumps(fields).encode(), JSON


@pytest.fixture
def azure_url(azurite, new_cloud_store, monkeypatch, tmp_path):
    """A store that holds the object `a`. No credentials are left set, and Azure's command line is out of reach."""
    url = new_cloud_store(azurite)
    open_store(url).put("a", b"1")
    monkeypatch.delenv("AZURE_STORAGE_KEY")
    monkeypatch.setenv("PATH", str(tmp_path))
    return url


def azure_token():
    """Azurite checks a token's times, issuer and audience, and not its signature."""
    now = int(time.time())
    claims = {"aud": "https://storage.azure.com", "iss": "https://sts.windows.net/tenant/"}
    parts = [
        {"alg": "RS256", "typ": "JWT"},
        claims | {"iat": now - 60, "nbf": now - 60, "exp": now + 3600},
        "signature",
    ]
    return ".".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in parts)


@needs_azurite
def test_azure_with_a_connection_string_or_the_account_in_the_url(azure_url, monkeypatch):
    endpoint = os.environ["AZURE_STORAGE_SERVICE_ENDPOINT"]
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", f"{AZURE_KEY}\n")
    with pytest.raises(Error, match="has no account"):
        open_store(azure_url)
    assert open_store(azure_url.replace("casfs/", f"casfs@{AZURE_ACCOUNT}/")).get("a") == b"1"
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "")
    text = (
        f"DefaultEndpointsProtocol=https;AccountName={AZURE_ACCOUNT}; AccountKey={AZURE_KEY};BlobEndpoint={endpoint}/;"
    )
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    assert open_store(azure_url).get("a") == b"1"
    other = open_store("az://casfs@other", retry=False)._account
    assert (other.endpoint, other._key) == ("https://other.blob.core.windows.net", b"")


@needs_azurite
def test_azure_with_a_signature_that_only_reads(azure_url, monkeypatch):
    fields = {"sp": "rl", "ss": "b", "srt": "co", "st": "", "se": "2100-01-01T00:00:00Z", "sip": "", "spr": ""}
    fields |= {"sv": "2019-12-12"}
    signed = "".join(f"{value}\n" for value in [AZURE_ACCOUNT, *fields.values()]).encode()
    fields["sig"] = base64.b64encode(hmac.digest(base64.b64decode(AZURE_KEY), signed, "sha256")).decode()
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "?" + urlencode({k: v for k, v in fields.items() if v}))
    store = open_store(azure_url)
    assert [store.get(info.key) for info in store.list("")] == [b"1"]
    with pytest.raises(Denied, match="403 AuthorizationPermissionMismatch") as caught:
        store.put("a", b"2")
    assert "sig" not in str(caught.value)


@needs_azurite
@pytest.mark.parametrize(
    ("key", "kind", "message"), [("d3Jvbmc=", Denied, "check the credentials"), ("hunter2!", Error, "not in base64")]
)
def test_azure_with_a_wrong_key(azure_url, monkeypatch, key, kind, message):
    monkeypatch.setenv("AZURE_STORAGE_KEY", key)
    with pytest.raises(kind, match=message) as caught:
        open_store(azure_url).get("a")
    assert key not in str(caught.value)


@needs_azurite
def test_azure_with_the_machines_identity(azure_url, mock_server, monkeypatch):
    asked = []
    answers = [
        answer(400, error="invalid_request", error_description="Identity not found"),
        answer(429, error="throttled"),
        answer(access_token=azure_token(), expires_in="3600", resource="https://storage.azure.com"),
    ]

    def metadata(request):
        asked.append(parse_qs(request.path)["client_id"])
        return answers.pop(0)

    monkeypatch.setenv("AZURE_CLIENT_ID", "kubelet")
    store = open_store(azure_url, retry=False)
    with pytest.raises(Unavailable, match="the identity service did not answer"):
        store.get("a")
    monkeypatch.setenv("AZURE_POD_IDENTITY_AUTHORITY_HOST", f"http://127.0.0.1:{mock_server(metadata)}")
    with pytest.raises(Denied, match=r"invalid_request|Identity not found"):
        store.get("a")
    with pytest.raises(Unavailable, match="answered 429"):
        store.get("a")
    assert store.get("a") == store.get("a") == b"1"
    assert asked == [["kubelet"]] * 3


@needs_azurite
def test_azure_with_a_pods_workload_identity(azure_url, mock_server, monkeypatch, tmp_path):
    def entra(request):
        if parse_qs(request.body.decode())["client_assertion"] != ["from-the-kubelet"]:
            return answer(400, error="invalid_client", error_description="AADSTS70021: No matching federated identity")
        return answer(access_token=azure_token(), expires_in=3600, token_type="Bearer")

    tls, certificate = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), os.environ["REQUESTS_CA_BUNDLE"]
    tls.load_cert_chain(certificate, os.path.join(os.path.dirname(certificate), "key"))
    monkeypatch.setenv("AZURE_AUTHORITY_HOST", f"https://127.0.0.1:{mock_server(entra, tls)}/")
    monkeypatch.setenv("AZURE_FEDERATED_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AZURE_CLIENT_ID", "client")
    monkeypatch.setenv("AZURE_TENANT_ID", "tenant")
    store = open_store(azure_url, retry=False)
    (tmp_path / "token").write_text("stale")
    with pytest.raises(Denied, match="AADSTS70021"):
        store.get("a")
    (tmp_path / "token").write_text("from-the-kubelet")
    store.put("b", b"2")
    assert store.get("b") == b"2"


@pytest.fixture
def google_store(mock_server, monkeypatch):
    """A store whose objects hold the token that asked for them. It refuses the token `revoked`."""

    def respond(request):
        token = request.headers["Authorization"].removeprefix("Bearer ")
        return (
            answer(401, error={"message": "Invalid Credentials"}) if token == "revoked" else (200, token.encode(), {})
        )

    monkeypatch.setenv(
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE", f"http://127.0.0.1:{mock_server(respond)}/storage/v1/"
    )
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "project")
    return open_store("gs://bucket", retry=False)


def test_google_with_workload_identity_federation(google_store, mock_server, monkeypatch, tmp_path):
    answers = [answer(400, error="invalid_grant"), answer(503)]
    answers += [answer(access_token=token, expires_in=3600) for token in ("revoked", "good")]

    def sts(request):
        assert parse_qs(request.body.decode())["subject_token"] == ["from-the-kubelet"]
        return answers.pop(0)

    (tmp_path / "token").write_text("from-the-kubelet")
    settings = {
        "type": "external_account",
        "audience": "pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"http://127.0.0.1:{mock_server(sts)}/v1/token",
        "credential_source": {"file": str(tmp_path / "token")},
    }
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "credentials.json"))
    with pytest.raises(Denied, match=r"credentials\.json was not found"):
        google_store.get("a")
    (tmp_path / "credentials.json").write_text(json.dumps(settings))
    for kind, message in [(Denied, "invalid_grant"), (Unavailable, "answered 503"), (Denied, "Invalid Credentials")]:
        with pytest.raises(kind, match=message):
            google_store.get("a")
    assert google_store.get("a") == google_store.get("a") == b"good"


def test_google_with_a_keys_text_in_the_variable(google_store, mock_server, monkeypatch):
    pem = subprocess.run(["openssl", "genrsa", "2048"], capture_output=True, text=True, check=True).stdout
    tokens = f"http://127.0.0.1:{mock_server(lambda _: answer(access_token='good', expires_in=3600))}/token"
    key = json.dumps({"type": "service_account", "client_email": "a@b", "private_key": pem, "token_uri": tokens})
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", key[:-40])
    with pytest.raises(Denied, match="cannot get credentials") as refusal:
        google_store.get("a")
    assert "PRIVATE" not in str(refusal.value)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", key)
    assert google_store.get("a") == b"good"


@pytest.mark.slow
def test_google_with_the_metadata_service_as_on_gke(google_store, mock_server):
    def metadata(request):
        body = (
            {"access_token": "node", "expires_in": 3600} if "/token" in request.path else {"email": "a@b", "scopes": []}
        )
        return 200, json.dumps(body).encode(), JSON | {"Metadata-Flavor": "Google"}

    # The library reads these variables once, when it is imported.
    address = f"127.0.0.1:{mock_server(metadata)}"
    env = os.environ | {"GCE_METADATA_HOST": address, "GCE_METADATA_IP": address}
    code = "from cache_tiers.stores.opener import open_store; print(open_store('gs://bucket').get('a'))"
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("b'node'\n", "")


def test_a_missing_library_is_named(google_store, monkeypatch):
    monkeypatch.setitem(sys.modules, "cache_tiers.stores.gcs_identity", None)
    with pytest.raises(Unsupported, match=r"install casfs\[gcs\]"):
        google_store.get("a")


def test_a_token_is_renewed_early_and_outlasts_an_outage_of_its_source(monkeypatch):
    now, issued, down = 0, [], False
    monkeypatch.setattr(time, "time", lambda: now)

    def fetch():
        if down:
            raise Unavailable("down")
        issued.append(now)
        return Token({"issued": now}, now + 3600)

    tokens = Tokens(fetch)
    for now, down, expected in [(0, False, 0), (3000, False, 0), (3400, True, 0), (3500, False, 3500)]:  # noqa: B007
        assert tokens.headers() == {"issued": expected}
    now, down = 7100, True
    with pytest.raises(Unavailable):
        tokens.headers()
    assert issued == [0, 3500]


@pytest.mark.parametrize("emulator", [pytest.param("azurite", marks=needs_azurite), "gcs_emulator"])
def test_a_missing_bucket_is_named(request, new_cloud_store, emulator):
    store = open_store(new_cloud_store(request.getfixturevalue(emulator)).replace("casfs", "absent"))
    for call in (lambda: list(store.list("")), lambda: store.put("a", b"1")):
        with pytest.raises(NoStore, match="absent does not exist"):
            call()


@pytest.mark.parametrize(
    "url",
    ["az://", "az://Images", "az://a:hunter2@b/x", "az://images/x?sig=hunter2", "gs://", "gs://a:hunter2@b", "gs:/b"],
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(Error, match=r"store is (az|gs)://|lacks a slash") as caught:
        open_store(url)
    assert "hunter2" not in str(caught.value)


def test_a_token_is_not_sent_in_the_clear(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", "http://blob.corp.test")
    monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE", "http://storage.corp.test")
    for url in ("az://images", "gs://images"):
        with pytest.raises(Error, match="in the clear"):
            open_store(url)


@pytest.mark.parametrize(
    ("url", "versioned"),
    [
        ("az://bucket", (201, b"", {"x-ms-version-id": "1"})),
        ("gs://bucket", answer(name="a", size="0", timeCreated="2024-01-01T00:00:00Z", versioning={"enabled": True})),
    ],
)
def test_versioning_is_noticed(mocked, url, versioned):
    store = mocked(lambda request: versioned, url)
    store.put("a", b"")
    assert store.keeps_deleted_objects()
    assert not mocked(lambda request: answer(403), url).keeps_deleted_objects()
