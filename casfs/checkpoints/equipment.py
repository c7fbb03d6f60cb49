"""What casfs adds to a container that it will save or restore."""

from pathlib import Path

from casfs.checkpoints import criu
from casfs.checkpoints.agents import install_agents, load_agents
from casfs.containers.gpus import drop_unsavable_hooks
from casfs.containers.spec import Spec


def equip(spec: Spec, bundle: Path, notices: Path, sandboxed: bool = False) -> None:
    """Edit the specification, and fill the folder `notices`, which is the container's /run/casfs."""
    install_agents(notices)
    load_agents(spec)
    if not sandboxed:
        criu.name_options_file(spec, bundle)
        criu.forbid_io_uring(spec)
        drop_unsavable_hooks(spec)
