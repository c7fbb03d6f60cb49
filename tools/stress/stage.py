"""A node at work, for upsets to happen to: readers in each mode that take their turns on cue, and a container."""

import contextlib
import hashlib
import os
import random
import select
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from blake3 import blake3

from tools.bench.commands import CASFS, run
from tools.bench.results import Result
from tools.stress.reader import expected
from tools.stress.readers import HANG_SECONDS, CuedReaders
from tools.stress.site import IMAGE, Site

_SHELL = "shell"
_SMALL = 1_000_000
_FEWEST_WHOLE = 6


class Container:
    """A shell under `casfs run`, with the noise image as its model. Its root has the small files too."""

    def __init__(self, site: Site, sizes: dict[str, int]) -> None:
        self._site = site
        self._sizes = {name: size for name, size in sizes.items() if size < _SMALL}
        self.checks = self.failures = 0
        (root := site.directory / _SHELL).mkdir()
        shutil.copy(shutil.which("busybox") or "busybox", root)
        for name, size in self._sizes.items():
            (root / name).write_bytes(expected(name, 0, size))
        run(*CASFS, "index", "--store", site.store, f"path:{root}", _SHELL, env=site.s3.env)
        self.start()

    def start(self) -> None:
        command = [*CASFS, "run", "--cache-dir", str(self._site.disk), "--store", self._site.store]
        command += ["--mount", f"type=image,src={IMAGE},dst=/model", _SHELL, "--", "/busybox", "sh"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._written = 0
        with self.checking(random.Random(0)):
            pass

    def stop(self) -> None:
        try:
            self._process.communicate(timeout=HANG_SECONDS)
        finally:
            self._process.kill()
        self.failures += bool(self._process.returncode)

    @contextlib.contextmanager
    def checking(self, dice: random.Random) -> Iterator[None]:
        """While the block runs, it adds a byte to a file of its own, and reads that and one of the model's."""
        assert self._process.stdin and self._process.stdout
        name = dice.choice(sorted(self._sizes))
        self._written += 1
        self._process.stdin.write(
            f"printf x >>/own; /busybox cat /own /model/{name} | /busybox md5sum || echo\n".encode()
        )
        yield
        if not select.select([self._process.stdout], [], [], HANG_SECONDS)[0]:
            raise TimeoutError("the container hangs")
        right = hashlib.md5(b"x" * self._written + expected(name, 0, self._sizes[name])).hexdigest()
        self.checks += 1
        self.failures += not self._process.stdout.readline().startswith(right.encode())


class Stage(contextlib.AbstractContextManager["Stage"]):
    def __init__(self, site: Site, seed: int) -> None:
        self.site = site
        self.dice = random.Random(seed)
        self._kernel_mount, *fuse_mounts = site.mount_in_both_modes()
        sizes = {path.name: path.stat().st_size for path in self._kernel_mount.iterdir()}
        self.files = {blake3(expected(name, 0, size)).hexdigest(): (name, size) for name, size in sizes.items()}
        """The name and size of each file of the image, by its digest."""
        self.errors: Counter[str] = Counter()
        """The sum of what the serving processes have counted."""
        with contextlib.ExitStack() as stack:
            self.fuse = stack.enter_context(CuedReaders(site.directory / "fuse-scores", fuse_mounts, seed))
            self.kernel = stack.enter_context(
                CuedReaders(site.directory / "kernel-scores", [self._kernel_mount] * 2, seed + 1)
            )
            self.container = Container(site, sizes)
            stack.callback(self.container.stop)
            self._stack = stack.pop_all()

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def reading(self, turns: int = 1, container: bool = False, name: str = "", offset: int = 0) -> Iterator[None]:
        """Have every reader at work while the block runs, and wait for them afterwards."""
        checking = self.container.checking(self.dice) if container else contextlib.nullcontext()
        with checking, self.fuse.reading(turns, name, offset), self.kernel.reading(turns, name, offset):
            yield

    def read(self, name: str = "", offset: int = 0, container: bool = False) -> None:
        """Have every reader read this place, or else one of its own choice."""
        with self.reading(1, container, name, offset):
            pass

    @contextlib.contextmanager
    def kernel_mount_renewed(self) -> Iterator[None]:
        """The new mount reads natively every file that is whole by then."""
        self.kernel.close_files()
        self.site.umount(self._kernel_mount)
        yield
        self.site.mount(self._kernel_mount.name, "kernel")

    def keep_stocked(self) -> None:
        """The daemon makes files whole only in quiet moments, of which there are none here."""
        if len(self.cached("files")) < _FEWEST_WHOLE:
            with self.kernel_mount_renewed():
                self.site.client.call("warm", store=self.site.store, image=_SHELL, everything=True, pin=False)

    def cached(self, folder: str) -> list[Path]:
        with contextlib.suppress(FileNotFoundError):
            return sorted(Path(entry) for entry in os.scandir(self.site.client.layout.data / folder))
        return []

    def count_errors(self) -> None:
        """Call before the serving process ends, as the next one counts from zero."""
        self.errors.update(self.site.stats()["errors"])

    @property
    def failed(self) -> bool:
        return bool(self.fuse.failed or self.kernel.failed or self.container.failures or self.errors["internal"])

    def finish(self, result: Result) -> None:
        self.count_errors()
        result.figure("damaged data that the daemon found", [self.errors["damaged"]])
        result.figure("internal errors of the daemon", [self.errors["internal"]], at_most=0)
        result.figure("crashes of the daemon", [self.site.crashes()], at_most=0)
        for readers, mode in (self.fuse, "FUSE"), (self.kernel, "kernel"):
            rows = len(result.rows)
            readers.finish(result)
            for row in result.rows[rows:]:
                row.label += f", {mode} mode"
        result.figure("checks in a container", [self.container.checks], at_least=1)
        result.figure("checks in a container that failed", [self.container.failures], at_most=0)
