"""A scratch root to install on: busybox, the real containerd program, and a systemctl that keeps a log."""

import contextlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from cache_tiers.errors import Error
from deploy.installer.__main__ import casfs_host

REPOSITORY = Path(__file__).parents[2]

# A release that holds a file named `broken` never comes up.
SYSTEMCTL = """#!/bin/sh
if [ "$1" = show ]; then test "$4" = casfs.service -a -e /active && echo active; exit 0; fi
echo "systemctl $*" >> /log
case "$1 $2" in
  "restart casfs.service" | "reload casfs.service") ! test -e /opt/casfs/current/broken && touch /active ;;
  "try-restart containerd.service") ! test -e /containerd-fails ;;
  disable*) rm -f /active ;;
esac
"""
CASFS = """#!/bin/sh
case "$1" in warm | shutdown) echo "casfs $*" >> /log ;; esac
if [ -e /refuse ] && echo "$*" | grep -qf /refuse; then echo "casfs: error: refused" >&2; exit 1; fi
"""


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def self_signed(directory):
    """Return a certificate for store.test, and its key."""
    certificate, key = directory / "ca.pem", directory / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=store.test"]
    command += ["-addext", "subjectAltName=DNS:store.test", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


class ScratchHost:
    def __init__(self, directory):
        self.directory = directory
        self.root = directory / "root"
        write_script(self.root / "bin/systemctl", SYSTEMCTL)
        shutil.copy(shutil.which("busybox"), self.root / "bin")
        subprocess.run(["chroot", self.root, "/bin/busybox", "--install", "-s", "/bin"], check=True)

    def __truediv__(self, name):
        return self.root / name

    def add_program(self, program, name):
        libraries = re.findall(r"/\S+", subprocess.run(["ldd", program], capture_output=True, text=True).stdout)
        subprocess.run(["cp", "--parents", "--dereference", *libraries, self.root], check=True)
        (self / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(program, self / name)

    def add_containerd(self, config, program="containerd", name="etc/containerd/config.toml"):
        self.add_program(shutil.which(program), "bin/containerd")
        path = self / name
        path.parent.mkdir(parents=True)
        path.write_bytes(config)
        return path

    def stub_release(self, name):
        release = self.directory / name
        write_script(release / "bin/casfs", CASFS)
        (release / "NAME").write_text(name)
        return release

    def casfs_host(self, *args, error=None):
        """Run the installer, which must succeed, or else fail with `error` in its message."""
        with pytest.raises(Error, match=re.escape(error)) if error else contextlib.nullcontext():
            casfs_host.main([*map(str, args), f"--root={self.root}"], standalone_mode=False)

    def install(self, release="1", *options, error=None, **plan):
        release = self.stub_release(release) if isinstance(release, str) else release
        plan = {"store": "/store", "containerd": {"configure": (self / "bin/containerd").exists()}, **plan}
        self.casfs_host("install", "--release", release, "--plan", json.dumps(plan), *options, error=error)

    def take_log(self):
        """The commands since the last call, but for the two that precede every start."""
        log = self.root / "log"
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return [line for line in lines if line not in ("systemctl daemon-reload", "systemctl enable casfs.service")]

    @property
    def current(self):
        return (self.root / "opt/casfs/current").readlink().name


@contextlib.contextmanager
def in_memory(directory):
    """The installer syncs the host's file system, which on a shared disk would wait for every other test."""
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", directory], check=True)
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


@pytest.fixture
def host(short_path):
    with in_memory(short_path):
        yield ScratchHost(short_path)
