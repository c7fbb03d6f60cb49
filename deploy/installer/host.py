"""The machine being installed on, reached through its root directory. Nothing outside that root is read or run."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from cache_tiers.errors import Error

_ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/bin",
    "HOME": "/root",
    "SYSTEMD_IGNORE_CHROOT": "1",
}
_MAX_LINKS = 40


@dataclass(frozen=True)
class Host:
    root: Path

    def path(self, name: str) -> Path:
        """Where the host's `name` is for us. Links are followed as the host would: /opt is one on some systems."""
        resolved, parts, links = PurePosixPath("/"), name.split("/"), 0
        while parts:
            candidate = PurePosixPath(os.path.normpath(resolved / parts.pop(0)))
            local = self.root / candidate.relative_to("/")
            if candidate == resolved or not local.is_symlink():
                resolved = candidate
            elif (links := links + 1) > _MAX_LINKS:
                raise Error(f"{name} on the host is a loop of symbolic links")
            else:
                parts[:0] = str(resolved / os.readlink(local)).split("/")
                resolved = PurePosixPath("/")
        return self.root / resolved.relative_to("/")

    def read(self, name: str) -> bytes | None:
        try:
            return self.path(name).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes | None, mode: int = 0o600) -> None:
        """Replace the file whole and durably, or remove it for None. `mode` is for a file that is new."""
        path = self.path(name)
        if content is None:
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        staged = path.with_name(f".{path.name}.new")
        with staged.open("wb") as file:
            os.fchmod(file.fileno(), path.stat().st_mode if path.exists() else mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        staged.replace(path)

    def run(self, *command: str, timeout: float = 150) -> str:
        try:
            done = subprocess.run(
                ["chroot", self.root, *command],
                env=_ENVIRONMENT,
                capture_output=True,
                errors="replace",
                timeout=timeout,
            )
        except subprocess.TimeoutExpired as error:
            raise Error(f"`{' '.join(command)}` on the host did not end in {timeout:.0f} s") from error
        if done.returncode:
            reason = " ".join(done.stderr.split()[-60:]) or f"exit status {done.returncode}"
            raise Error(f"`{' '.join(command)}` failed on the host: {reason}")
        return done.stdout

    def _property(self, unit: str, name: str) -> str:
        """Raises on a host whose systemd is missing or out of reach."""
        return self.run("systemctl", "show", f"--property={name}", "--value", unit).strip()

    def is_active(self, unit: str, *, or_starting: bool = False) -> bool:
        return self._property(unit, "ActiveState") in ("active", "reloading", *["activating"] * or_starting)

    def is_enabled(self, unit: str) -> bool:
        return self._property(unit, "UnitFileState") == "enabled"

    def check_writable(self, name: str, *, programs: bool = False) -> None:
        """Refuse a place on a read-only file system or, if it is for `programs`, on a noexec one."""
        path = self.path(name)
        flags = os.statvfs(next(folder for folder in (path, *path.parents) if folder.exists())).f_flag
        if flags & os.ST_RDONLY:
            raise Error(f"this node cannot take casfs: {name} is on a read-only file system")
        if programs and flags & os.ST_NOEXEC:
            raise Error(f"this node cannot take casfs: {name} is on a noexec file system; is there another prefix?")
