"""The folder /run/casfs of a pod's container, which tells the program whether it is being saved or was restored."""

import copy
import json
import os
from pathlib import Path

from casfs.checkpoints.equipment import equip
from casfs.containers.container import CHECKPOINTING, NOTICES, RESTORED
from casfs.containers.spec import Spec
from casfs.pods.bundle import Bundle


def notices_of(bundle: Bundle) -> Path:
    return bundle.path / "casfs"


class Notices:
    def __init__(self, bundle: Bundle) -> None:
        """Add the folder to the container's specification. The program waits until `release` or `restored`."""
        self._bundle = bundle
        self.path = notices_of(bundle)
        self.path.mkdir()
        self.path.chmod(0o755)
        self._write("hostname", f"{bundle.env.get('HOSTNAME', bundle.pod)}\n")
        self._write("environ", "".join(f"{entry}\0" for entry in bundle.spec["process"].get("env", [])), 0o400)
        self._write(CHECKPOINTING, "")
        options = ["rbind", "rprivate", "ro"]
        mount = {"destination": NOTICES, "type": "bind", "source": str(self.path), "options": options}
        self.spec: Spec = copy.deepcopy(bundle.spec) | {"mounts": [*bundle.spec["mounts"], mount]}
        equip(self.spec, bundle.path, self.path)
        (staged := bundle.path / "config.json.new").write_text(json.dumps(self.spec))
        staged.replace(bundle.path / "config.json")

    def restored(self) -> None:
        self._write(RESTORED, f"{os.urandom(16).hex()}\n")
        self.release()

    def release(self) -> None:
        (self.path / CHECKPOINTING).unlink(missing_ok=True)

    def _write(self, name: str, text: str, mode: int = 0o444) -> None:
        path = self.path / name
        path.touch(mode)
        path.write_bytes(os.fsencode(text))
        path.chmod(mode)
        os.chown(path, self._bundle.spec["process"]["user"]["uid"], -1)
