"""The releases on a host: PREFIX/releases/NAME, and the link PREFIX/current that says which one runs."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from cache_tiers.errors import Error
from deploy.installer.host import Host


@dataclass(frozen=True)
class Releases:
    host: Host
    prefix: str

    def current(self) -> str | None:
        link = self.host.path(self.prefix) / "current"
        return link.readlink().name if link.is_symlink() else None

    def add(self, source: Path) -> str:
        """Copy a new release to the host, and return its name. The copy is put in place only if it runs."""
        if not (source / "NAME").is_file():
            raise Error(f"{source} is not a casfs release: build one with deploy/release.py")
        name = (source / "NAME").read_text().strip()
        target = self.host.path(f"{self.prefix}/releases/{name}")
        if not target.exists():
            staged = target.with_name(".new")
            shutil.rmtree(staged, ignore_errors=True)
            try:
                shutil.copytree(source, staged)
                self.host.run(f"{self.prefix}/releases/.new/bin/casfs", "--version")
                self.host.run("sync", "-f", self.prefix)
                staged.rename(target)
            finally:
                shutil.rmtree(staged, ignore_errors=True)
        return name

    def switch(self, name: str) -> None:
        staged = self.host.path(self.prefix) / ".current"
        staged.unlink(missing_ok=True)
        staged.symlink_to(f"releases/{name}")
        staged.replace(staged.with_name("current"))

    def prune(self, keep: set[str | None]) -> None:
        folder = self.host.path(f"{self.prefix}/releases")
        for name in set(os.listdir(folder)) - keep:
            # Renamed first, so that a half-removed release is never taken for a whole one.
            shutil.rmtree(folder / ".old", ignore_errors=True)
            if (folder / name).exists():
                shutil.rmtree((folder / name).rename(folder / ".old"))
