"""Real servers on free loopback ports, for the tests and the benchmark.

Each function is a context manager: it keeps the server's data and log under the directory that it is given, waits
until the server answers, and ends that one process on the way out.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import boto3
import botocore.config
import botocore.exceptions

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

ACCESS_KEY = "casfs-test"
SECRET_KEY = "casfs-test-secret"
BUCKET = "casfs"
MINIO_ENV = {
    "MINIO_ROOT_USER": ACCESS_KEY,
    "MINIO_ROOT_PASSWORD": SECRET_KEY,
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
    "MINIO_CALLHOME_ENABLE": "off",
}


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def free_port() -> int:
    return free_ports(1)[0]


def accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(ready: Callable[[], object], what: str, seconds: float = 60, *, longest_pause: float = 0.2) -> None:
    """Asking takes processor time from what is awaited, so the pause between attempts grows with the wait."""
    began = time.monotonic()
    while not ready():
        if (waited := time.monotonic() - began) > seconds:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(min(max(waited / 10, 0.02), longest_pause))


@contextlib.contextmanager
def running(
    command: Sequence[object],
    directory: Path,
    ready: Callable[[], object],
    env: Mapping[str, str] | None = None,
    grace: float = 0,
) -> Iterator[subprocess.Popen[bytes]]:
    """Run any server, logging to `directory`/server.log. It has `grace` seconds to stop before it is killed."""
    words = [str(word) for word in command]
    if not shutil.which(words[0]):
        raise FileNotFoundError(f"{words[0]} is not on PATH: tools/test installs it")
    directory.mkdir(parents=True, exist_ok=True)
    log = directory / "server.log"
    with log.open("ab") as out:
        process = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=out, stderr=out, cwd=directory, env={**os.environ, **(env or {})}
        )

    def alive_and_ready() -> object:
        if process.poll() is not None:
            raise RuntimeError(f"{words[0]} exited with {process.returncode}:\n{log.read_text()[-2000:]}")
        return ready()

    try:
        wait_until(alive_and_ready, f"{words[0]} (see {log})")
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(grace)
        process.kill()
        process.wait()


@dataclass(frozen=True)
class Server:
    port: int

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    @property
    def url(self) -> str:
        return f"http://{self.address}"


@dataclass(frozen=True)
class S3(Server):
    """An S3 server that has the bucket `BUCKET`. `S3(link.port)` is the same server through a link."""

    bucket: str = BUCKET

    @property
    def env(self) -> dict[str, str]:
        """What boto3 needs in its environment to reach this server and nothing else."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def client(self) -> "S3Client":
        return boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1").client(
            "s3",
            endpoint_url=self.url,
            config=botocore.config.Config(
                retries={"total_max_attempts": 1},
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            ),
        )

    def takes_writes(self) -> bool:
        """Make the bucket if it is missing. Servers listen some time before they can store an object."""
        if not accepts(self.port):
            return False
        with contextlib.closing(self.client()) as client:
            try:
                if self.bucket not in [bucket["Name"] for bucket in client.list_buckets()["Buckets"]]:
                    client.create_bucket(Bucket=self.bucket)
                client.put_object(Bucket=self.bucket, Key="ready", Body=b"ready")
                client.delete_object(Bucket=self.bucket, Key="ready")
            except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                time.sleep(0.1)
                return False
        return True


def _needs_stand_in(program: str) -> bool:
    if shutil.which(program) or shutil.which("micromamba") or os.environ.get("CI"):
        return False
    print(f"note: moto's S3 server stands in for {program}, which takes micromamba to install", file=sys.__stderr__)
    return True


@contextlib.contextmanager
def minio(directory: Path) -> Iterator[S3]:
    server = S3(free_port())
    command = ["minio", "server", "--quiet", "--address", server.address, "--certs-dir", "certs", "data"]
    if _needs_stand_in("minio"):
        command = _moto(server)
    with running(command, directory, server.takes_writes, MINIO_ENV):
        yield server


def _moto(server: S3) -> list[str]:
    return [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(server.port)]


@contextlib.contextmanager
def seaweedfs(directory: Path) -> Iterator[S3]:
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    server = S3(ports[0])
    command = ["weed", "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=64", "-volume.minFreeSpace=0", "-s3.port.iceberg=0"]
    command += ["-master.electionTimeout=100ms", "-master.heartbeatInterval=50ms"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    if _needs_stand_in("weed"):
        command = _moto(server)
    with running(command, directory, server.takes_writes, server.env):
        yield server


@contextlib.contextmanager
def registry(directory: Path, config: Mapping[str, Any] | None = None) -> Iterator[Server]:
    """Start docker-registry. `config` adds top-level sections, such as `auth`; its `http` is merged (for `tls`)."""
    server = Server(free_port())
    extra = dict(config or {})
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(directory / "data")}, "delete": {"enabled": True}},
        "http": {"addr": server.address, **extra.pop("http", {})},
        **extra,
    }
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.yml").write_text(json.dumps(settings))
    with running(["docker-registry", "serve", "config.yml"], directory, lambda: accepts(server.port)):
        yield server


@dataclass(frozen=True)
class Containerd:
    directory: Path

    @property
    def socket(self) -> Path:
        return self.directory / "c.sock"

    @property
    def root(self) -> Path:
        return self.directory / "root"

    def command(self, *args: object, program: str = "ctr") -> list[str]:
        return [program, "--address", str(self.socket), *map(str, args)]

    def ctr(self, *args: object, program: str = "ctr", timeout: float = 120) -> str:
        """Run ctr, or ctr-remote, against this containerd and return what it prints."""
        command = self.command(*args, program=program)
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout)
        if done.returncode:
            raise RuntimeError(f"{' '.join(command)} failed: {done.stderr}")
        return done.stdout


@contextlib.contextmanager
def containerd(directory: Path, config: str = "", *, cri: bool = False) -> Iterator[Containerd]:
    """Start containerd with its own root, state and socket. `config` is more TOML tables.

    Keep `directory` short: the path of a Unix socket has at most 107 bytes.
    """
    server = Containerd(directory)
    disabled = ["io.containerd.internal.v1.opt"] + ([] if cri else ["io.containerd.grpc.v1.cri"])
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.toml").write_text(
        f'version = 2\nroot = "{server.root}"\nstate = "{directory / "state"}"\n'
        f'disabled_plugins = {json.dumps(disabled)}\n[grpc]\naddress = "{server.socket}"\n{config}\n'
    )

    def answers() -> bool:
        return server.socket.exists() and not subprocess.run(server.command("version"), capture_output=True).returncode

    with running(["containerd", "--config", directory / "config.toml"], directory, answers, grace=5):
        yield server


@contextlib.contextmanager
def valkey(directory: Path, *options: str, port: int | None = None) -> Iterator[Server]:
    """Start Valkey, or Debian's Redis where Valkey is not installed. Give `port` to start one again."""
    server = Server(port or free_port())
    program = "valkey-server" if shutil.which("valkey-server") else "redis-server"
    command = [program, "--bind", "127.0.0.1", "--port", server.port, "--save", "", *options]
    with running(command, directory, lambda: accepts(server.port)):
        yield server


@dataclass(frozen=True)
class Traffic:
    requests: int
    bytes: int


@dataclass(frozen=True)
class Link(Server):
    pid: int
    counts: Path

    def take_counts(self) -> Traffic:
        """Return the requests, and the bytes of their replies, since the last call."""
        self.counts.unlink(missing_ok=True)
        os.kill(self.pid, signal.SIGUSR1)
        wait_until(self.counts.exists, "the link's counts")
        return Traffic(**json.loads(self.counts.read_text()))


@contextlib.contextmanager
def _link(program: str, directory: Path, *arguments: object) -> Iterator[Link]:
    port, counts = free_port(), directory / "counts.json"
    command = [sys.executable, Path(__file__).with_name(program), port, *arguments, "--counts", counts]
    with running(command, directory, lambda: accepts(port)) as process:
        yield Link(port, process.pid, counts)


def slowlink(directory: Path, server_port: int, *options: str) -> contextlib.AbstractContextManager[Link]:
    """Put a server behind the reference link, or behind the one that tools/slowlink's `options` describe."""
    return _link("slowlink", directory, server_port, *options)


def sendstore(directory: Path, buckets: Path, *options: str) -> contextlib.AbstractContextManager[Link]:
    """Serve the folders in `buckets` as read-only S3 buckets, behind the fast link or the one that `options` give."""
    return _link("sendstore", directory, buckets, *options)
