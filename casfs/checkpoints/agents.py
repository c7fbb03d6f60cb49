"""Puts an agent into a container's Python and Node processes, and leads the Python ones through a save.

A restored process is like a fork that no fork handler saw, so without this every replica would draw the same random
values. The agents are in the package `guest`. A Python agent shows its state by keeping a file of that name open.
"""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from cache_tiers.errors import Error
from casfs.checkpoints.processes import ProcessInfo, Running, describe_processes, parse_variables
from casfs.containers.container import NOTICES
from casfs.containers.spec import Spec

_NAME = ".agents"
_INSIDE = f"{NOTICES}/{_NAME}"
_NODE_OPTION = f"--require={_INSIDE}/casfs_guest/node.cjs"
_STATES = ("preparing", "prepared", "parked", "failed")
_NOTICE_SECONDS = 2
_ANSWER_SECONDS = 10
_PREPARATION_SECONDS = 600


def install_agents(notices: Path) -> None:
    """`notices` is the container's /run/casfs. A restored one needs them too, for the processes that it starts."""
    folder = notices / _NAME
    guest = Path(__file__).with_name("guest")
    shutil.copytree(guest, folder / "casfs_guest", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "casfs_guest/sitecustomize.py").rename(folder / "sitecustomize.py")
    for state in _STATES:
        (folder / state).touch()
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o755 if path.is_dir() else 0o644)


def load_agents(spec: Spec) -> None:
    """Change the variables of a container that is to be saved, so that its interpreters load the agents."""
    env = parse_variables(spec["process"].get("env", []))
    for name, ours, separator in [("PYTHONPATH", _INSIDE, ":"), ("NODE_OPTIONS", _NODE_OPTION, " ")]:
        env[name] = separator.join(filter(None, [ours, env.get(name)]))
    spec["process"]["env"] = [f"{name}={value}" for name, value in env.items()]


def lacks_agent(process: ProcessInfo) -> str | None:
    """Say why, if this is an interpreter that casfs has not entered. Python's agents must be prepared."""
    if process.is_python and not _states(process):
        return (
            "Python did not load casfs's agent, which needs 3.8 or later with ctypes and the GIL:"
            " keep what PYTHONPATH already holds, and do not use -E, -I or -S"
        )
    if process.is_node and _NODE_OPTION not in process.env.get("NODE_OPTIONS", ""):
        return "Node did not load casfs's agent: keep what NODE_OPTIONS already holds"
    return None


class Agents:
    def __init__(self, container: Running, notices: Path) -> None:
        self._container = container
        self._folder = notices / _NAME

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        """Run the functions that programs have registered: `before` now, and `after` at the end of the block."""
        with self._request("prepare"):
            # A process that never answers has no agent. Whether that prevents the save is for the caller to say.
            self._wait(lambda process: process.is_python and not _states(process), _NOTICE_SECONDS)
            if late := self._wait(lambda process: "preparing" in _states(process), _PREPARATION_SECONDS):
                raise Error(f"{late} has not finished its functions for os.register_at_checkpoint")
            yield

    @contextlib.contextmanager
    def parked(self) -> Iterator[None]:
        """No Python code runs during the block. A copy that is saved in it reseeds before it runs any."""
        self._wait(lambda process: "parked" in _states(process), _ANSWER_SECONDS)
        with self._request("park"):
            if late := self._wait(is_unparked, _ANSWER_SECONDS):
                raise Error(f"{late} did not stop for the save: one of its threads keeps Python's global lock")
            yield

    @contextlib.contextmanager
    def _request(self, name: str) -> Iterator[None]:
        (self._folder / name).touch()
        try:
            yield
        finally:
            (self._folder / name).unlink(missing_ok=True)

    def _wait(self, awaited: Callable[[ProcessInfo], bool], seconds: float) -> ProcessInfo | None:
        """Return a process that is still awaited when the time is up."""
        deadline = time.monotonic() + seconds
        while True:
            processes = describe_processes(self._container)
            if failed := next((each for each in processes if "failed" in _states(each)), None):
                raise Error(f"{failed} raised an exception while it prepared for the save: see the container's output")
            if not (late := next(filter(awaited, processes), None)) or time.monotonic() > deadline:
                return late
            time.sleep(0.03)


def is_unparked(process: ProcessInfo) -> bool:
    return bool(states := _states(process)) and "parked" not in states


def _states(process: ProcessInfo) -> set[str]:
    return {path.name for path in map(PurePosixPath, process.open_paths) if str(path.parent) == _INSIDE}
