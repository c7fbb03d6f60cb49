"""The casfs command as a user runs it, and a node: one cache directory with its daemon."""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import select
import subprocess
import sys
from pathlib import Path

import psutil

from cache_tiers.errors import Error
from casfs.control import protocol
from casfs.control.client import Client
from tools.servers import wait_until
from tools.stress.reader import expected

COMMAND = [sys.executable, "-m", "casfs"]
CHECKPOINT_KEY = Path(__file__).parents[1] / "golden/checkpoint-v2/checkpoint.key"


def casfs(*args, env=None, check=True, timeout=60, **options):
    """Run casfs and return the CompletedProcess, as text. `env` adds to ours; other options go to subprocess.run."""
    options.setdefault("text", True)
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    words = [str(arg) for arg in args]
    environment = {**os.environ, **(env or {})}
    done = subprocess.run([*COMMAND, *words], env=environment, capture_output=True, timeout=timeout, **options)
    assert "Traceback (most recent call last)" not in str(done.stderr), done.stderr
    assert not (check and done.returncode), f"casfs {' '.join(words)} exited with {done.returncode}:\n{done.stderr}"
    return done


class Probe:
    def __init__(self, path, **options):
        self._name = path.name
        command = [sys.executable, "-S", Path(__file__).with_name("probe.py"), path]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, **options)
        assert self._line() == "open"

    def _line(self):
        assert select.select([self.process.stdout], [], [], 30)[0], "the reader hangs"
        return self.process.stdout.readline().decode().strip()

    def ask(self, how, offset, length=4096):
        self._right = hashlib.sha256(expected(self._name, offset, length)).hexdigest()
        self.process.stdin.write(f"{how} {offset} {length}\n".encode())

    def answer(self):
        """Return `right`, or else what happened."""
        line = self._line()
        return "right" if line == self._right else line or f"ended with {self.process.wait()}"

    def read(self, *args):
        self.ask(*args)
        return self.answer()

    def is_waiting(self):
        return not select.select([self.process.stdout], [], [], 0)[0]


class Node:
    """Calling a node runs casfs on it: `node("index", source, "app")`. Its `env` may be changed at any time.

    `user` holds the options of subprocess with which its commands and probes are run.
    """

    def __init__(self, directory, store=None, env=None, user=None):
        self.directory = Path(directory)
        self.cache = self.directory / "cache"
        self.store = str(store or self.directory / "store")
        self.config = self.directory / "config.toml"
        self.config.touch()
        self.env = {"CASFS_CACHE_DIR": str(self.cache), "CASFS_STORE": self.store, "CASFS_CONFIG": str(self.config)}
        self.env.update({"CASFS_CHECKPOINT_KEY": str(CHECKPOINT_KEY), **(env or {})})
        self.user = user or {}
        self._started = []
        self._probes = []
        self._numbers = itertools.count()
        if user:
            os.chown(directory, user["user"], user["group"])
            self.env["HOME"] = str(directory)

    def __call__(self, *args, env=None, **options):
        return casfs(*args, env={**self.env, **(env or {})}, **(self.user | options))

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)

    def refused(self, *args, **options):
        """Run a command that must fail, and return the last line of its standard error."""
        done = self(*args, check=False, **options)
        assert done.returncode > 0, done
        return done.stderr.splitlines()[-1]

    def start(self, *args, **options):
        """Start casfs without waiting for it; it is killed at the end of the test. The options are Popen's."""
        options.setdefault("stdin", subprocess.DEVNULL)
        self._started.append(subprocess.Popen([*COMMAND, *map(str, args)], env={**os.environ, **self.env}, **options))
        return self._started[-1]

    def mount(self, image, *options):
        """Mount an image on a new directory and return that. casfs makes it, so it is its user's."""
        self("mount", image, target := self.directory / f"mnt{next(self._numbers)}", *options)
        return target

    @property
    def state(self):
        """The default state directory, or the cache while an earlier release keeps its state there."""
        return self.cache if (self.cache / "daemon.lock").exists() else Path(f"{self.cache}-state")

    def move_cache(self, path):
        self.cache = path
        self.env["CASFS_CACHE_DIR"] = str(path)

    def call(self, op, **args):
        """Ask the daemon without the cost of a command."""
        return Client(self.cache, start=False, timeout=30).call(op, **args)

    def stats(self):
        return self.json("stats") if self.user else self.call("stats")

    def settle(self):
        wait_until(lambda: not self.stats()["prefetching"], "the daemon to go idle", 30)

    def await_waiting(self, count=1):
        wait_until(lambda: self.stats()["waiting"] >= count, f"{count} reads to wait for the store", 30)

    def probe(self, path):
        probe = Probe(path, **self.user)
        self._probes.append(probe)
        return probe

    def run(self, *command, **user):
        return subprocess.run(command, capture_output=True, text=True, timeout=30, **(user or self.user))

    @property
    def supervisor(self):
        return psutil.Process(self.supervisor_pid)

    @property
    def server(self):
        return psutil.Process(self.stats()["daemon"]["pid"])

    def workers(self):
        """Return the supervisor of a mount without root, then its serving process."""
        words = {"casfs.fuse.worker", str(self.cache)}
        processes = psutil.process_iter(["cmdline", "ppid"])
        found = [each for each in processes if words <= set(each.info["cmdline"] or ())]
        return sorted(found, key=lambda each: each.info["ppid"] in {other.pid for other in found})

    def cached(self, kind):
        return sorted((self.cache / "data" / kind).iterdir())

    def ask_as(self, user, op):
        """Send a request from another user on a connection that was allowed, and return the reply."""
        script = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]); "
        script += f"s.sendall({protocol.request(op, {})!r}); print(s.recv(4096)[8:].decode())"
        return self.run(sys.executable, "-c", script, self.state / "control.sock", **user)

    @property
    def supervisor_pid(self):
        return int((self.state / "daemon.pid").read_text())

    @property
    def log(self):
        path = self.cache / "daemon.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def _daemon_processes(self):
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            supervisor = psutil.Process(self.supervisor_pid)
            # A test may have killed the daemon, and its pid may be another process's by now.
            if str(self.cache) in (supervisor.environ().get("CASFS_CACHE_DIR"), *supervisor.cmdline()):
                return [supervisor, *supervisor.children(recursive=True)]
        return []

    def _shut_down_directly(self, processes):
        """Spare nearly every test the cost of one more command. Return False if it takes `casfs shutdown` after all."""
        with contextlib.suppress(Error, OSError):
            if processes and not self.user:
                self.call("shutdown", force=True)
                with (self.state / "daemon.lock").open() as lock:
                    fcntl.flock(lock, fcntl.LOCK_SH)  # Waits until the daemon has stopped.
                return True
        return False

    def close(self):
        for probe in self._probes:
            probe.process.kill()
        processes = self._daemon_processes()
        try:
            if (self.state / "daemon.pid").exists() and not self._shut_down_directly(processes):
                self("shutdown", "--force", check=False, timeout=30)
        finally:
            for process in [*processes, *(self.workers() if self.user else [])]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            for started in [*self._started, *(probe.process for probe in self._probes)]:
                started.kill()
                # Leaving the block closes its pipes and waits for it.
                with contextlib.suppress(BrokenPipeError), started:
                    pass
            print(self.log[-10_000:], end="")  # pytest shows it when the test has failed
