import functools
import http.server
import os
import socket
import threading

import msgspec
import pytest

from cache_tiers.stores.opener import open_store
from casfs.cache_layout import CacheLayout
from casfs.observe import checks
from tests.support.stats import sample_stats
from tools.servers import free_port


def test_a_missing_runtime_is_a_warning(monkeypatch, tmp_path):
    assert "runc" in checks.check_runtimes().detail
    monkeypatch.setenv("PATH", str(tmp_path))
    assert checks.check_runtimes().fix == "install runc, crun or runsc"


@pytest.mark.root
def test_caches_that_cannot_be_used(tmp_path, monkeypatch):
    assert checks.check_cache(tmp_path / "new/cache").status != "failed"
    (tmp_path / "file").touch()
    assert "is not a casfs cache" in checks.check_cache(tmp_path).detail
    assert "is not a directory" in checks.check_cache(tmp_path / "file/cache").detail
    (tmp_path / "format").touch()
    monkeypatch.setattr(checks, "LOW_SPACE", 10**18)
    assert "free some space" in checks.check_cache(tmp_path).fix
    os.chown(tmp_path, 1234, 1234)
    assert "belongs to user 1234" in checks.check_cache(tmp_path).detail


@pytest.mark.conda
def test_each_trouble_with_s3_gets_its_own_fix(s3_store, monkeypatch):
    assert "casfs index" in checks.check_store(s3_store).fix
    open_store(s3_store).put("names/app/latest", b"")
    assert checks.check_store(s3_store).status == "ok"
    assert "create the bucket" in checks.check_store("s3://no-such-bucket").fix
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "give credentials" in checks.check_store(s3_store).fix
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    assert "check the network" in checks.check_store(s3_store).fix


def test_a_store_that_cannot_be_listed_only_has_to_answer(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        finding = checks.check_store(f"http://user:secret@127.0.0.1:{server.server_port}")
    assert finding.status == "ok"
    assert "secret" not in finding.detail
    assert checks.check_store("ftp://127.0.0.1").status == "failed"


def test_a_daemon_that_hangs_is_found(short_path, monkeypatch):
    monkeypatch.setattr(checks, "DAEMON_SECONDS", 0.05)
    (layout := CacheLayout(short_path / "cache")).claim()
    with socket.create_server(str(layout.socket), family=socket.AF_UNIX):
        finding = checks.check_daemon(layout.root)
    assert (finding.status, finding.detail) == ("failed", "no answer in 0.05 s")


def test_a_daemon_is_judged_by_its_errors_and_release():
    stats = msgspec.to_builtins(sample_stats())
    assert checks.judge_daemon(stats).status == "ok"
    stats["errors"]["read"] = 2
    assert checks.judge_daemon(stats).detail.endswith("has seen 2 read errors")
    stats["daemon"]["version"] = "0.0.1"
    assert "--reload" in checks.judge_daemon(stats).fix
