"""A small Hugging Face Hub on loopback with one model, and a second host to which it redirects large files."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

MODEL = "Org/tiny-1.0"
COMMIT = "0123456789abcdef0123456789abcdef01234567"
_LFS_FROM = 10_000
_PAGE = 2


def listed(path, data):
    entry = {"type": "file", "path": path, "size": len(data)}
    entry["oid"] = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
    if len(data) >= _LFS_FROM:
        entry |= {
            "oid": "0" * 40,
            "lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 1},
        }
    return entry


class Hub:
    def __init__(self, files):
        self.files = dict(files)
        self.listing = [{"type": "directory", "path": "d", "oid": "0" * 40}, *map(listed, files, files.values())]
        self.token = None
        """With one, the model is gated."""
        self.most_bytes = None
        """A body breaks off after this many."""
        self.ranges = True
        self.requests = []
        """Each one's host ("hub" or "cdn"), path and headers."""
        self.url = self.cdn = ""

    def become_default(self, monkeypatch, home):
        """The library reads its variables once, so this process has its constants set, and others the variables."""
        for name in "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE":
            monkeypatch.delenv(name, raising=False)
        for name, value in {"HF_ENDPOINT": self.url, "HF_HOME": home, "HF_HUB_DISABLE_TELEMETRY": 1}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)

    def answer(self, host, target, headers):
        """Return the status, the headers and the body."""
        self.requests.append((host, target, headers))
        path, query = urlsplit(target)[2:4]
        if host == "cdn":
            return self._file(unquote(path[1:]), headers)
        if match := re.fullmatch(f"/api/models/{MODEL}/revision/([^/]+)", path):
            if unquote(match[1]) not in ("main", "refs/pr/1", COMMIT):
                return 404, {"X-Error-Code": "RevisionNotFound"}, b""
            return 200, {}, json.dumps({"id": MODEL, "sha": COMMIT}).encode()
        if path == f"/api/models/{MODEL}/tree/{COMMIT}":
            start = int(query.removeprefix("cursor=")) if query.startswith("cursor=") else 0
            more = {"Link": f'<{self.url}{path}?cursor={start + _PAGE}>; rel="next"'}
            page = self.listing[start : start + _PAGE]
            return 200, more if self.listing[start + _PAGE :] else {}, json.dumps(page).encode()
        if match := re.fullmatch(f"/{MODEL}/resolve/{COMMIT}/(.+)", path):
            if self.token and headers["Authorization"] != f"Bearer {self.token}":
                return 401, {"X-Error-Code": "GatedRepo"}, b""
            if len(self.files[unquote(match[1])]) >= _LFS_FROM:
                return 302, {"Location": f"{self.cdn}/{match[1]}?signature=hush"}, b""
            return self._file(unquote(match[1]), headers)
        return 401, {"X-Error-Code": "RepoNotFound"}, b""

    def _file(self, name, headers):
        data = self.files[name]
        if self.ranges and (match := re.fullmatch(r"bytes=(\d+)-(\d+)", headers["Range"] or "")):
            return (
                206,
                {"Content-Range": f"bytes {match[1]}-{match[2]}/{len(data)}"},
                data[int(match[1]) : int(match[2]) + 1],
            )
        return 200, {}, data


@contextlib.contextmanager
def _serving(hub, host):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(host, self.path, self.headers)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[: hub.most_bytes if host == "cdn" else None])

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def mock_hub(files):
    hub = Hub(files)
    with _serving(hub, "hub") as hub.url, _serving(hub, "cdn") as hub.cdn:
        yield hub
