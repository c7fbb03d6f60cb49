"""Servers that know nothing of checkpoints, from the /usr that `tools/get-servers` builds.

Each answers a request with JSON: `born` is a value from its boot, and `draws` are new random values.
"""

import contextlib
import http.client
import json
from pathlib import Path

from tests.support.layers import directory, file, layer, symlink
from tools.servers import wait_until

USR = (Path(__file__).parents[2] / ".tools/servers/usr").resolve()
"""Mounted as a volume, since indexing it would take longer than all the tests that use it."""

_APPLICATION = """
import json, os, random, ssl, tempfile, numpy, redis

born = os.urandom(8).hex()
cache = redis.Redis(port=int(os.environ["REDIS_PORT"])) if "REDIS_PORT" in os.environ else None

def answer():
    with tempfile.NamedTemporaryFile() as named:
        draws = [random.random(), numpy.random.random(), ssl.RAND_bytes(8).hex(), named.name]
    found = {"born": born, "draws": draws, "pid": os.getpid(), "host": os.environ.get("HOSTNAME")}
    return json.dumps(found | {"cached": cache and cache.incr("requests")}).encode()

answer()

def wsgi(environ, start_response):
    start_response("200 OK", [])
    return [answer()]

async def asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": answer()})
"""

# Each request passes through a spawned worker: by a queue, a lock, a tensor in shared memory and a process group.
_TORCH = """
import http.server, json, os, sys, torch, torch.distributed as group, torch.multiprocessing

def join(rank, port):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    group.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)

def work(port, queue, lock, shared):
    join(1, port)
    while queue.get():
        with lock:
            shared += 1
        group.send(torch.rand(1, dtype=torch.float64), 0)

def answer():
    queue.put(True)
    group.recv(theirs := torch.zeros(1, dtype=torch.float64), 1)
    with lock:
        total = int(shared.min())
    return {"born": born, "draws": [torch.rand(1, dtype=torch.float64).item(), theirs.item()], "total": total}

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer()).encode())

if __name__ == "__main__":
    host, port, group_port = sys.argv[1:]
    spawn, born = torch.multiprocessing.get_context("spawn"), os.urandom(8).hex()
    queue, lock, shared = spawn.Queue(), spawn.Lock(), torch.zeros(1 << 20).share_memory_()
    spawn.Process(target=work, args=(group_port, queue, lock, shared)).start()
    join(0, group_port)
    answer()
    http.server.HTTPServer((host, int(port)), Handler).serve_forever()
"""

_NODE = """
import { randomBytes, randomInt, randomUUID } from "node:crypto";
import { createServer } from "node:http";

const draw = () => [Math.random(), randomUUID(), crypto.randomUUID(), randomInt(2 ** 47), randomBytes(8).join()];
const born = draw()[1];
const server = createServer((_, response) => response.end(JSON.stringify({ born, draws: draw() })));
process.on("SIGTERM", () => process.exit());
server.listen(process.argv[3], process.argv[2]);
"""

COMMANDS = {
    "uvicorn": "python3 -m uvicorn application:asgi --loop uvloop --lifespan off --host {host} --port {port}",
    "gunicorn": "python3 -m gunicorn application:wsgi --workers 2 --preload --bind {host}:{port}",
    "torch": "python3 /srv/workers.py {host} {port} {other_port}",
    "node": "node /srv/server.mjs {host} {port}",
    "llama": "llama-server --model /usr/conda/tiny.gguf --threads 1 --threads-http 2 --host {host} --port {port}",
}
_LETTERS = "root ::= [a-z]{8}"
ENV = {"PATH": "/bin:/usr/bin:/usr/conda/bin", "PYTHONPATH": "/srv", "PYTHONDONTWRITEBYTECODE": "1"}


def servers_layer():
    """What busybox needs, besides `USR`, to run the servers."""
    programs = {"application.py": _APPLICATION, "workers.py": _TORCH, "server.mjs": _NODE}
    links = [symlink(name, f"usr/{name}") for name in ("lib", "lib64")]
    return layer(directory("srv"), *links, *(file(f"srv/{name}", text) for name, text in programs.items()))


def ask(server, host, port):
    """Return the server's answer, once it gives one."""
    answers = []

    def answered():
        connection = http.client.HTTPConnection(host, port, timeout=60)
        with contextlib.suppress(ConnectionRefusedError), contextlib.closing(connection):
            if server == "llama":
                connection.request(
                    "POST", "/completion", json.dumps({"prompt": "a", "n_predict": 8, "grammar": _LETTERS})
                )
            else:
                connection.request("GET", "/")
            response = connection.getresponse()
            if response.status != 503:  # llama.cpp listens while it still loads.
                answers.append(json.loads(response.read()))
        return answers

    wait_until(answered, f"{server} to answer", 60)
    return {"born": None, "draws": [answers[0]["content"]]} if server == "llama" else answers[0]


def check_replicas(first, second):
    """Both are the one saved server, and have no new random value in common."""
    assert first["born"] == second["born"]
    assert all(first["draws"]), first
    assert not set(first["draws"]) & set(second["draws"]), (first, second)
    assert first.get("total") == second.get("total")
    assert first.get("total", 2) >= 2
