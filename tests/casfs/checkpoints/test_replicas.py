"""Stock servers are saved unchanged, and replicas of one checkpoint differ as two boots would."""

import contextlib
import json
import socket
import subprocess

import pytest

from tests.support.layers import busybox_image, file, layer
from tests.support.node import Node
from tests.support.stock_servers import COMMANDS, ENV, USR, ask, check_replicas, servers_layer
from tools import servers

pytestmark = pytest.mark.conda

APP = ["-v", f"{USR}:/usr:ro", "app"]
PAUSE = """
import os, time
open("/tmp/ready", "w").close()
while os.path.exists("/run/casfs/checkpointing"):
    time.sleep(0.01)
"""
# The thread draws at the first instant that it can, without giving way to casfs's own.
PROGRAM = """
import json, mmap, os, random, ssl, sys, tempfile, threading, time, numpy

if sys.argv[1] == "seeded":
    random.seed(1)
    numpy.random.seed(1)
else:
    states = random.getstate(), numpy.random.get_state()
    random.seed(1), numpy.random.seed(1)
    random.setstate(states[0]), numpy.random.set_state(states[1])
own, stream = random.Random(), numpy.random.default_rng(int.from_bytes(os.urandom(8), "big"))
fixed, fixed_stream = random.Random(1), numpy.random.default_rng(1)
(page := mmap.mmap(-1, 4096, mmap.MAP_PRIVATE)).write(b"state")
if sys.argv[2] == "runc":
    page.madvise(18)  # MADV_WIPEONFORK
calls = []
os.register_at_checkpoint(before=lambda: calls.append("before"), after=lambda: (time.sleep(0.2), calls.append("after")))

def draw():
    return {
        "random": random.random(), "gauss": random.gauss(0, 1), "numpy": numpy.random.random(),
        "normal": numpy.random.normal(), "own": own.random(), "stream": stream.random(), "ssl": ssl.RAND_bytes(8).hex(),
        "tempfile": tempfile.mktemp(), "fixed": fixed.random(), "fixed stream": fixed_stream.random(),
    }

def draw_at_once():
    while not os.path.exists("/run/casfs/restored"):
        pass
    found["draws"] = draw()

found, began = {"born": draw()}, time.time() - time.monotonic()
(thread := threading.Thread(target=draw_at_once)).start()
open("/tmp/ready", "w").close()
while os.path.exists("/run/casfs/checkpointing"):
    time.sleep(0.01)
found |= {"calls": list(calls), "env": [os.environ.get(name) for name in "ABC"]}
thread.join()
found["clock held"] = time.time() - time.monotonic() - began
print(json.dumps(found | {"page": page[:5].hex(), "customized": sys.customized}))
"""
# The child has cleared a part that its parent still holds, and both have cleared their view of a file.
CACHE = """
import mmap, os, time, zlib
cache = mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE)
cache.write(bytes(len(cache)))
cache[5000:5004], cache[2 << 20 : 3 << 20], cache[-1] = b"used", bytes([1]) * (1 << 20), 9
view = mmap.mmap(os.open("/bin/busybox", os.O_RDONLY), 1 << 20, mmap.MAP_PRIVATE)
view.write(bytes(len(view)))
done, tell = os.pipe()
if not (child := os.fork()):
    cache[2 << 20 : 3 << 20] = bytes(1 << 20)
saved = zlib.crc32(cache)
os.read(done, 1) if child else os.write(tell, b".")
while not child and os.path.exists("/run/casfs/checkpointing"):
    time.sleep(0.01)
if child:
    open("/tmp/ready", "w").close()
    os.wait()
resident = open("/proc/self/status").read().partition("RssAnon:")[2].split()[0]
print(zlib.crc32(cache) == saved, cache[2 << 20], view[:] == bytes(len(view)), resident, flush=True)
"""


@pytest.fixture(scope="module")
def creator(make_directory):
    with contextlib.closing(Node(make_directory())) as node:
        own = layer(file("srv/sitecustomize.py", "import sys; sys.customized = True"), file("srv/libgnutls.so.30", "x"))
        config = {"Env": [f"{name}={value}" for name, value in ENV.items()]}
        node("index", busybox_image(node.directory / "image", servers_layer(), own, config=config), "app")
        yield node


def create(node, *arguments, **options):
    return node("checkpoint", "create", "--ready-file", "/tmp/ready", *arguments, timeout=120, **options)


@pytest.mark.parametrize("server", COMMANDS)
def test_a_stock_server_is_restored_twice_and_answers_with_other_random_values(creator, server, short_path):
    port = servers.free_port()
    command = COMMANDS[server].format(host="127.0.0.1", port=port, other_port=servers.free_port()).split()
    path = "health" if server == "llama" else ""
    ready = f"busybox wget -Y off -O /dev/null http://127.0.0.1:{port}/{path}"
    answers = []
    # The Python applications are saved with a connection to this, which is outside the container.
    with servers.valkey(short_path) as cache:
        arguments = [f"-eREDIS_PORT={cache.port}", *APP, *command]
        creator("checkpoint", "create", "--ready-cmd", ready, "--first-work", ready, *arguments, timeout=150)
        for _ in range(2):
            replica = creator.start("run", "--restore=always", *arguments, stdout=subprocess.DEVNULL)
            answers.append(ask(server, "127.0.0.1", port))
            replica.terminate()
            replica.wait(30)
    check_replicas(*answers)
    if server in ("uvicorn", "gunicorn"):
        assert answers[1]["cached"] == answers[0]["cached"] + 1


@pytest.mark.parametrize(("runtime", "seeds"), [("runc", "unseeded"), ("runsc", "unseeded"), ("runc", "seeded")])
def test_replicas_share_only_the_generators_that_the_program_seeded(creator, runtime, seeds):
    arguments = ["--runtime", runtime, "--ignore-env", "A,B,C", *APP, "python3", "-c", PROGRAM, seeds, runtime]
    create(creator, "-eA=old", "-eB=old", *arguments)
    first = json.loads(creator("run", "--restore", "always", "-eA=new", "-eC=new", *arguments).stdout)
    second = json.loads(creator("run", "--restore", "always", *arguments).stdout)
    assert first["born"] == second["born"]
    alike = {name for name, value in first["draws"].items() if value == second["draws"][name]}
    assert alike == {"fixed", "fixed stream", *(["random", "gauss", "numpy", "normal"] if seeds == "seeded" else [])}
    assert (first["calls"], first["env"], first["customized"]) == (["before", "after"], ["new", None, "new"], True)
    assert first["page"] == (bytes(5) if runtime == "runc" else b"state").hex()
    # This would be 0 if the monotonic clock took in the time since the save, which includes the trial.
    assert first["clock held"] > 0.2


def test_memory_that_was_never_filled_is_neither_stored_nor_allocated_again(creator):
    done = create(creator, "--json", *(arguments := [*APP, "python3", "-c", CACHE]))
    assert json.loads(done.stdout)["size"] < 32 << 20
    assert "casfs:" not in done.stderr
    lines = [line.split() for line in creator("run", "--restore=always", *arguments).stdout.splitlines()]
    assert [line[:3] for line in lines] == [["True", "0", "True"], ["True", "1", "True"]]
    assert all(int(line[3]) < 32 << 10 for line in lines)


@pytest.mark.parametrize(
    ("options", "script", "words"),
    [
        (["-I"], "", "cannot be reseeded, as Python did not load casfs's agent"),
        ([], "import mmap; m = mmap.mmap(os.open('/srv/libgnutls.so.30', 0), 0, prot=1)", "has loaded GnuTLS"),
    ],
)
def test_a_generator_that_cannot_be_reseeded_needs_the_users_word(creator, options, script, words):
    arguments = [*APP, "python3", *options, "-c", f"import os\n{script}\n{PAUSE}"]
    refusal = create(creator, *arguments, check=False).stderr
    assert words in refusal
    assert "process 1 (python" in refusal
    assert "--shared-random-state" in refusal
    if not options:  # Waiting for an agent that never answers takes seconds, so that is done only once.
        create(creator, "--shared-random-state", *arguments)


def test_a_function_that_fails_before_the_save_prevents_it(creator):
    script = f"import os\nos.register_at_checkpoint(before=lambda: 1 / 0){PAUSE}"
    command = ["checkpoint", "create", "--ready-file=/tmp/ready", *APP, "python3", "-c", script]
    _, messages = creator.start(*command, stderr=subprocess.PIPE, text=True).communicate(timeout=60)
    assert "ZeroDivisionError" in messages
    assert "raised an exception while it prepared for the save" in messages.splitlines()[-1]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (
            "s = socket.socket(socket.AF_UNIX); s.connect('/out/socket')",
            "as descriptor 3, a Unix socket connected to the outside",
        ),
        (
            "s = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW); s.send(bytes([16, 0, 0, 0, 1, 0, 5]) + bytes(9))",
            "as descriptor 3, which criu cannot save",
        ),
    ],
)
def test_what_criu_cannot_save_is_named_with_its_process_and_descriptor(creator, short_path, script, words):
    with socket.create_server(str(short_path / "socket"), family=socket.AF_UNIX) as server:
        arguments = ["-v", f"{short_path}:/out", *APP, "python3", "-c", f"import os, socket\n{script}\n{PAUSE}"]
        command = ["checkpoint", "create", "--ready-file=/tmp/ready", *arguments]
        creating = creator.start(*command, stderr=subprocess.PIPE, text=True)
        with server.accept()[0] if "connect" in script else contextlib.nullcontext():
            refusal = creating.communicate(timeout=60)[1].splitlines()[-1]
    assert "process 1 (python" in refusal
    assert words in refusal
