"""What the jobs of one run share: the directory, the servers behind their links, and set-up kept between runs."""

import contextlib
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from indexer.format.checkpoint_keys import create_key_file
from tools import servers
from tools.bench.commands import run
from tools.bench.fingerprint import store_fingerprint
from tools.bench.links import FAST, REFERENCE, Certificates, StoreLink, make_certificates
from tools.bench.memory import backed_memory


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Rig(contextlib.ExitStack):
    """Servers start when a job first asks for them, and stop when the rig is closed."""

    def __init__(self, directory: Path, runs: int, baseline_runs: int, scale: float = 1) -> None:
        super().__init__()
        self.directory = directory
        self.runs = runs
        self.scale = scale
        """What the sizes of large files are multiplied by."""
        self.baseline_runs = baseline_runs
        """How many times containerd pulls. With none, the rows that need it are left out."""
        self.long_runs = max(baseline_runs, 1)
        """For measurements that take about as long as a pull."""
        shutil.rmtree(directory / "scratch", ignore_errors=True)
        shutil.rmtree(directory / "stores/data" / servers.BUCKET / "scratch", ignore_errors=True)
        (directory / "scratch").mkdir(parents=True)
        self._drop_outdated_stores()

    def _drop_outdated_stores(self) -> None:
        kept = self.directory / "stores/fingerprint"
        with self.scratch() as scratch:
            fingerprint = store_fingerprint(scratch)
        if kept.exists() and kept.read_text() == fingerprint:
            return
        if kept.parent.exists():
            note("the kept stores have another format or encoding than casfs now writes: dropping them")
            shutil.rmtree(kept.parent)
        self.buckets.mkdir(parents=True)
        (self.buckets / "files").symlink_to("../../files")
        kept.write_text(fingerprint)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        path = Path(tempfile.mkdtemp(prefix="", dir=self.directory / "scratch"))
        try:
            yield path
        finally:
            run("find", path, "-xdev", "-delete")
            os.sync()  # or the next measurement would pay for this one's writes

    def prepared(self, name: str, build: Callable[[Path], object]) -> Path:
        """Return the path `name` in the directory, after calling `build` on it unless an earlier run has."""
        path = self.directory / name
        marker = path.with_name(f"{path.name}.done")
        if not marker.exists():
            note(f"preparing {name}")
            run("rm", "-rf", path)
            path.parent.mkdir(parents=True, exist_ok=True)
            build(path)
            marker.touch()
            os.sync()
        return path

    @functools.cached_property
    def checkpoint_key(self) -> Path:
        """Every node has it. It is kept for as long as the stores are."""
        create_key_file(path := self.directory / "stores/checkpoint.key")
        return path

    @functools.cached_property
    def minio(self) -> servers.S3:
        return self.enter_context(servers.minio(self.directory / "stores"))

    @functools.cached_property
    def minio_link(self) -> servers.Link:
        """The reference link to MinIO, over plain HTTP, for the jobs that write a store."""
        return self.enter_context(servers.slowlink(self.directory / "links/store", self.minio.port))

    @property
    def buckets(self) -> Path:
        """What `link` serves: directory stores, and the bucket `files` of plain objects."""
        return self.directory / "stores/buckets"

    @functools.cached_property
    def certificates(self) -> Certificates:
        return make_certificates(self.directory / "scratch/certificates")

    @functools.cached_property
    def _backed_memory(self) -> None:
        self.enter_context(backed_memory())

    @contextlib.contextmanager
    def link(self, megabytes_per_second: int, *options: str, https: bool = True) -> Iterator[StoreLink]:
        """Serve `buckets` from tools/sendstore, with these options."""
        if megabytes_per_second >= REFERENCE and self.scale >= 1:
            _ = self._backed_memory
        options += (f"--total-mbs={megabytes_per_second}", *([f"--tls={self.certificates.server}"] if https else []))
        with self.scratch() as scratch, servers.sendstore(scratch, self.buckets, *options) as link:
            yield StoreLink(link.port, link.pid, link.counts, self.certificates.bundle if https else None)

    @functools.cached_property
    def fast_link(self) -> StoreLink:
        return self.enter_context(self.link(FAST))

    @functools.cached_property
    def reference_link(self) -> StoreLink:
        return self.enter_context(self.link(REFERENCE, "--writable"))

    def minio_env(self, *, linked: bool = True) -> dict[str, str]:
        return servers.S3(self.minio_link.port).env if linked else self.minio.env

    @functools.cached_property
    def registry(self) -> servers.Server:
        return self.enter_context(servers.registry(self.directory / "registry"))

    @functools.cached_property
    def registry_link(self) -> servers.Link:
        return self.enter_context(servers.slowlink(self.directory / "links/registry", self.registry.port))

    def image(self, tag: str) -> str:
        """Return a reference image as LAYOUT:TAG, for umoci; with `oci:` before it, for casfs and skopeo."""
        self.prepared(f"tags/{tag}", lambda _: run(Path(__file__).parents[1] / "make-images", self.directory, tag))
        return f"{self.directory / 'img'}:{tag}"

    def bundle(self, tag: str) -> Path:
        """Return a reference image as `umoci unpack` leaves it."""
        return self.prepared(f"unpacked/{tag}", lambda path: run("umoci", "unpack", "--image", self.image(tag), path))

    def pushed(self, tag: str) -> str:
        """Return a reference image's name in the registry, through the link."""
        copy = ["skopeo", "--insecure-policy", "copy", "--dest-tls-verify=false", f"oci:{self.image(tag)}"]
        self.prepared(f"registry/{tag}", lambda _: run(*copy, f"docker://{self.registry.address}/bench:{tag}"))
        return f"{self.registry_link.address}/bench:{tag}"
