"""The casfs command as a user runs it, and a node: one cache directory with its daemon."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

COMMAND = [sys.executable, "-m", "casfs"]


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


class Node:
    """Calling a node runs casfs on it: `node("index", source, "app")`. Its `env` may be changed at any time."""

    def __init__(self, directory, store=None, env=None):
        self.directory = Path(directory)
        self.cache = self.directory / "cache"
        self.store = str(store or self.directory / "store")
        self.config = self.directory / "config.toml"
        self.config.touch()
        self.env = {"CASFS_CACHE_DIR": str(self.cache), "CASFS_STORE": self.store, "CASFS_CONFIG": str(self.config)}
        self.env.update(env or {})
        self._started = []

    def __call__(self, *args, env=None, **options):
        return casfs(*args, env={**self.env, **(env or {})}, **options)

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)

    def stats(self):
        return self.json("stats")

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
        """Mount an image on a new directory and return that."""
        target = self.directory / f"mnt{sum(name.startswith('mnt') for name in os.listdir(self.directory))}"
        target.mkdir()
        self("mount", image, target, *options)
        return target

    @property
    def holder_pid(self):
        return int((self.cache / "daemon.pid").read_text())

    @property
    def log(self):
        path = self.cache / "daemon.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def _daemon_processes(self):
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            holder = psutil.Process(self.holder_pid)
            # A test may have killed the daemon, and its pid may be another process's by now.
            if str(self.cache) in (holder.environ().get("CASFS_CACHE_DIR"), *holder.cmdline()):
                return [holder, *holder.children(recursive=True)]
        return []

    def close(self):
        processes = self._daemon_processes()
        try:
            if (self.cache / "daemon.pid").exists():
                self("shutdown", "--force", check=False, timeout=30)
        finally:
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            for started in self._started:
                started.kill()
                started.wait()
            print(self.log[-10_000:], end="")  # pytest shows it when the test has failed
