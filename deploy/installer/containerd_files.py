"""The files of containerd's configuration that casfs edits, and the copies from before the edits.

A drop-in of our own would not do everywhere. containerd 1.x lets an imported file replace a plugin's whole section, and
with it the node's runtimes and cgroup driver. So the main file is edited, and so is each imported file that would
override it, such as the copy of CRI's section that NVIDIA's toolkit writes. Only k3s and RKE2, which own their main
file, get a drop-in.
"""

import glob
import posixpath
from collections.abc import Mapping
from pathlib import PurePosixPath
from urllib.parse import quote

from cache_tiers.errors import Error
from deploy.installer import containerd_config as config
from deploy.installer.distributions import Distribution
from deploy.installer.host import Host
from deploy.installer.runtime import kept_table

# A backup cannot lie beside an imported file, where a pattern such as `conf.d/*` would import it too.
_IMPORT_BACKUPS = "/etc/casfs/before-casfs"

Files = dict[str, bytes | None]
"""Contents by the host's path. None stands for no file."""


class ContainerdFiles:
    def __init__(self, host: Host, distribution: Distribution, socket: str, root: str) -> None:
        """`socket` and `root` are the snapshotter's."""
        self._host, self._distribution, self._socket, self._root = host, distribution, socket, root
        self.drop_ins = str(PurePosixPath(distribution.config).with_name("config-v3.toml.d"))
        self.main = f"{self.drop_ins}/casfs.toml" if distribution.embedded else distribution.config

    def present(self) -> Files:
        """Return the main file, and every file that containerd imports, directly or not."""
        files: Files = {}
        pending = [self._distribution.config]
        for name in pending:
            if name not in files:
                files[name] = self._host.read(name)
                for pattern in config.imports(files[name], name):
                    pending += self._matches(posixpath.normpath(posixpath.join(posixpath.dirname(name), pattern)))
        del files[self._distribution.config]
        return {self.main: self._host.read(self.main)} | files

    def _matches(self, pattern: str) -> list[str]:
        if "*" not in pattern:
            return [pattern]
        names = ["/"]
        for part in pattern.split("/")[1:]:  # Match one part at a time, so that links are followed as on the host.
            names = [
                posixpath.join(folder, name)
                for folder in names
                for name in sorted(glob.glob(part, root_dir=self._host.path(folder), include_hidden=True))
            ]
        return [name for name in names if self._host.path(name).is_file()]

    def with_casfs(self, files: Files) -> Files:
        table = kept_table(self._host)
        blank = b"version = 3\n" if self._distribution.embedded else None
        main = config.with_runtime(config.with_casfs(files[self.main] or blank, self._socket, self._root), table)
        imported = {name: text for name, text in files.items() if name != self.main and text}
        whole = bool(imported) and self._distribution.effective(self._host).imports_replace_sections
        edited = {name: config.import_with_casfs(text, table, whole) for name, text in imported.items()}
        return files | edited | {self.main: main}

    def _backup(self, name: str) -> str:
        return f"{name}.before-casfs" if name == self.main else f"{_IMPORT_BACKUPS}/{quote(name, safe='')}"

    def back_up(self, before: Files, after: Files) -> None:
        for name, text in before.items():
            unsaved = name == self.main and self._host.read(self._backup(name)) is None
            if text != after[name] and (unsaved or not config.names_casfs(text)):
                self._host.write(self._backup(name), text or b"")

    def write(self, files: Mapping[str, bytes | None]) -> None:
        for name, text in files.items():
            if text != self._host.read(name):
                self._host.write(name, text, 0o644)

    def without_casfs(self) -> Files:
        """Return the files that name casfs, as they would be without it. What others have changed since stays."""
        present = self.present()
        backups = {name: self._host.read(self._backup(name)) for name in present}
        if backups[self.main] is None and config.names_casfs(present[self.main]):
            raise Error(f"the installer did not put casfs into {self.main}: take it out by hand, and try again")
        expected, tidied = self.with_casfs(backups), self.with_casfs(present)
        restored: Files = {}
        for name, text in present.items():
            if not config.names_casfs(text):
                continue
            backup = backups[name]
            # Edits by two releases in turn leave the same lines in another order.
            untouched = sorted((expected[name] or b"").split()) == sorted((tidied[name] or b"").split())
            if untouched and not config.names_casfs(backup):
                restored[name] = backup or None
            else:
                # A file with no backup has its settings from a copy of the main file.
                restored[name] = config.without_casfs(text, backups[self.main] if backup is None else backup)
        return restored

    def remove_backups(self) -> None:
        self._host.write(self._backup(self.main), None)
        for path in self._host.path(_IMPORT_BACKUPS).glob("*"):
            path.unlink()
