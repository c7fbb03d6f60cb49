import base64

import pytest

from cache_tiers.errors import Error
from cache_tiers.stores.opener import open_store
from cache_tiers.stores.proxies import Proxies

PROXY = "http://proxy.test:3128"


@pytest.fixture(autouse=True)
def _nothing_exempt(monkeypatch):
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.delenv("no_proxy", raising=False)


@pytest.mark.parametrize(
    ("exempt", "direct", "proxied"),
    [
        ("corp.test", "corp.test a.b.corp.test:5000 CORP.Test", "mycorp.test corp.test.test"),
        (".corp.test", "a.corp.test", "corp.test"),
        ("*.Corp.TEST", "a.corp.test", "corp.test mycorp.test"),
        ("*.corp.test:5000, b.test:443", "a.corp.test:5000 b.test", "a.corp.test b.test:80"),
        ("192.0.2.9/25,2001:db8::/48", "192.0.2.1:1 [::ffff:192.0.2.1] [2001:db8::1]", "192.0.2.200 [2001:db8:1::1]"),
        ("192.0.2.1,192.0.2.2:80", "192.0.2.1:5 192.0.2.2:80", "192.0.2.11 192.0.2.2"),
        ("2001:DB8:0::1,[2001:db8::2]:80", "[2001:db8::1]:5 [2001:db8::2]:80", "[2001:db8::2]"),
        ("a.test, * ", "b.test 192.0.2.1", ""),
        (",:443,.,a/b,*corp.test,2.1", "localhost LocalHost:1 127.9.9.9 [::1]:5000", "corp.test 192.0.2.1"),
    ],
)
def test_no_proxy(monkeypatch, exempt, direct, proxied):
    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    monkeypatch.setenv("NO_PROXY", exempt)
    expected = dict.fromkeys(direct.split()) | dict.fromkeys(proxied.split(), PROXY)
    assert {host: Proxies().for_url(f"https://{host}/v2/") for host in expected} == expected


def test_upper_case_wins_unless_it_is_empty_and_each_scheme_has_its_own(monkeypatch):
    variables = {"HTTP_PROXY": "proxy.test:3128", "http_proxy": "other.test", "NO_PROXY": "", "no_proxy": "b.test"}
    for name, value in (variables | {"ALL_PROXY": "other.test"}).items():
        monkeypatch.setenv(name, value)
    urls = ["http://a.test", "http://b.test", "https://a.test"]
    assert list(map(Proxies().for_url, urls)) == [PROXY, None, "http://other.test"]


@pytest.fixture
def port(mock_server, monkeypatch):
    """The port of a proxy that is also the store. What a store reads tells whether it came through the proxy."""

    def respond(request):
        if "/moved/" in request.path:
            return 302, b"", {"Location": f"http://{request.path.rpartition('/')[2]}:{port}/a"}
        if not request.path.startswith("http://"):
            return 200, b"direct", {}
        if request.headers["Proxy-Authorization"] != "Basic " + base64.b64encode(b"user:p@ss").decode():
            return 407, b"", {}
        return 200, b"proxied" * (request.command == "GET"), {}

    port = mock_server(respond)
    monkeypatch.setenv("HTTP_PROXY", f"user:p%40ss@127.0.0.1:{port}")
    return port


@pytest.mark.parametrize("kind", ["http", "s3"])
@pytest.mark.parametrize(
    # 0.0.0.0 leads to this machine, and is not exempt as loopback is.
    ("host", "way"),
    [("corp.test", b"proxied"), ("0.0.0.0", b"direct"), ("127.0.0.1", b"direct")],
)
def test_stores_follow_the_variables(port, monkeypatch, kind, host, way):
    monkeypatch.setenv("NO_PROXY", "*.corp.test,0.0.0.0/24")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{host}:{port}")
    store = open_store("s3://bucket" if kind == "s3" else f"http://{host}:{port}", retry=False)
    assert [store.get("a"), store.get("a")] == [way, way]


def test_a_write_goes_through_the_proxy(port, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://corp.test:{port}")
    open_store("s3://bucket", retry=False).put("a", b"1")
    monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{port}")
    with pytest.raises(Error, match="407"):
        open_store("s3://bucket", retry=False).put("a", b"1")


@pytest.mark.parametrize(
    ("first", "second", "way"), [("127.0.0.1", "cdn.test", b"proxied"), ("store.test", "127.0.0.1", b"direct")]
)
def test_a_redirect_is_judged_by_its_own_host(port, first, second, way):
    assert open_store(f"http://{first}:{port}", retry=False).get(f"moved/{second}") == way
