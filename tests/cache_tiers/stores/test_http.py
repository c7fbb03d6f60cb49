import pytest

from cache_tiers.errors import Denied, Error, Unsupported
from cache_tiers.stores.opener import open_store


def test_it_is_read_only(nginx):
    store = open_store(nginx[0].url)
    for call in (store.delete, store.list, lambda key: store.put(key, b"")):
        with pytest.raises(Unsupported, match="read-only"):
            call("a")


def test_a_password_in_the_url_is_used_and_never_shown(nginx):
    server, root, _ = nginx
    open_store(str(root)).put("guarded", b"1")
    assert open_store(f"http://reader:hunter2@{server.address}/private").get("guarded") == b"1"
    with pytest.raises(Denied, match="401") as caught:
        open_store(f"http://reader:hunter3@{server.address}/private?token=hunter3").get("guarded")
    assert "hunter3" not in str(caught.value)


def test_a_private_ca_must_be_named(nginx, monkeypatch):
    _, root, port = nginx
    open_store(str(root)).put("secure", b"1")
    with pytest.raises(Error, match=r"certificate .* is not trusted \(self.signed"):
        open_store(f"https://127.0.0.1:{port}").get("secure")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(root.with_name("cert")))
    assert open_store(f"https://127.0.0.1:{port}").get("secure") == b"1"


@pytest.mark.parametrize("url", ["http://", "http://127.0.0.1:port/", "https://[/"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(Error, match="no valid host"):
        open_store(url)


@pytest.mark.parametrize("url", ["https://user:/SECRET@127.0.0.1/store", "https:/user:SECRET@127.0.0.1/store"])
def test_a_mistyped_url_is_refused_without_its_password(url):
    with pytest.raises(Error, match="the store's URL") as refused:
        open_store(url)
    assert "SECRET" not in str(refused.value)
