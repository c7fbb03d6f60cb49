"""A thread in each Python process that prepares it for the save, and reseeds it before the program goes on.

casfs asks by creating files in `_FOLDER`. That folder is read-only here, so the agent answers by keeping a file open
whose name is its state. `casfs.checkpoints.agents` is the other side.
"""

from __future__ import annotations

import _thread
import collections
import contextlib
import gc
import importlib.util
import operator
import os
import sys
from collections.abc import Callable
from functools import partial
from time import sleep
from typing import Any

from .generators import Generators

_FOLDER = "/run/casfs/.agents/"
_CHECKPOINTING = "/run/casfs/checkpointing"
_POLL_SECONDS = 0.02
_MAIN_THREAD_WAITS_SECONDS = 30
# Taken now, because gevent replaces them with versions that only run while its own loop does.
_start_thread, _new_lock = _thread.start_new_thread, _thread.allocate_lock


class _Agent:
    def __init__(self) -> None:
        self._generators = Generators()
        self._before: list[Callable[[], object]] = []
        self._after: list[Callable[[], object]] = []
        self._environment: dict[bytes, bytes] | None = None
        """The container's variables at the save. None until casfs has asked for the preparation."""
        self._state_file: int | None = None
        self._callbacks: list[object] = []
        """The interpreter has only the addresses of these, so they must stay alive."""

    def register(
        self, *, before: Callable[[], object] | None = None, after: Callable[[], object] | None = None
    ) -> None:
        """Call `before` ahead of the save, and `after` once the process goes on, whether restored or not."""
        if before:
            self._before.insert(0, before)
        if after:
            self._after.append(after)

    def start(self) -> None:
        if not os.path.exists(_CHECKPOINTING) or not _can_park():
            return
        # The new thread inherits this mask, so that signals still interrupt the program's own threads.
        signal = __import__("_signal")
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _start_thread(self._run, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self) -> None:
        main_thread_gate = _new_lock()
        try:
            if self._prepare():
                self._park_when_asked(main_thread_gate)
        except BaseException:
            _print_failure()
            self._show("failed")
            while _asked("prepare"):
                sleep(_POLL_SECONDS)
        try:
            self._finish()
        finally:
            if main_thread_gate.locked():
                main_thread_gate.release()

    def _prepare(self) -> bool:
        """Return False if the container will not be saved after all."""
        while not _asked("prepare"):
            if not os.path.exists(_CHECKPOINTING):
                return False
            sleep(_POLL_SECONDS)
        if self._environment is None:  # Otherwise this is a fork of a process that was already prepared.
            self._environment = _container_environment() or {}
            self._show("preparing")
            for function in self._before:
                function()
        self._show("prepared")
        return True

    def _park_when_asked(self, main_thread_gate: _thread.LockType) -> None:
        while _asked("prepare"):
            if main_thread_gate.locked():
                main_thread_gate.release()
            if _asked("park"):
                main_thread_gate.acquire()
                self._park(main_thread_gate)
            else:
                sleep(_POLL_SECONDS)

    def _park(self, main_thread_gate: _thread.LockType) -> None:
        """Hold the GIL from before the save until the generators are reseeded, so that no other thread can draw.

        Python hands the GIL over only between bytecodes. Each step is a C function, and C code calls them in turn.
        """
        import ctypes

        libc = ctypes.PyDLL(None)  # Unlike CDLL, it keeps the GIL during a call.

        def hold_main_thread(_: object) -> int:
            if main_thread_gate.acquire(timeout=_MAIN_THREAD_WAITS_SECONDS):
                main_thread_gate.release()
            return 0

        self._callbacks.append(callback := ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(hold_main_thread))
        # Each of these yields for as long as its file exists.
        requests = [iter(partial(libc.access, path.encode(), 0), -1) for path in (_FOLDER + "park", _CHECKPOINTING)]
        pauses = iter(partial(libc.usleep, 1000), None)
        marker = ctypes.c_int()
        open_marker = map(libc.open, [(_FOLDER + "parked").encode()], [os.O_RDONLY | os.O_CLOEXEC])
        steps: list[Callable[[], Any]] = [
            partial(next, map(setattr, [marker], ["value"], open_marker)),
            partial(collections.deque, zip(*requests, pauses), 0),  # noqa: B905
            *self._generators.reseeding_steps(libc),
            # The main thread runs this callback before its next bytecode.
            partial(ctypes.pythonapi.Py_AddPendingCall, callback, None),
            partial(libc.close, marker),
        ]
        collecting = gc.isenabled()
        gc.disable()  # A finalizer would be bytecode.
        try:
            collections.deque(map(operator.methodcaller("__call__"), steps), 0)
        finally:
            if collecting:
                gc.enable()

    def _finish(self) -> None:
        self._show(None)
        self._generators.stop_tracking()
        if self._environment is None:
            return
        if (new := _container_environment()) is not None:
            _update_environment(self._environment, new)
        for function in self._after:
            try:
                function()
            except Exception:
                _print_failure()

    def _show(self, state: str | None) -> None:
        previous, self._state_file = self._state_file, os.open(_FOLDER + state, os.O_RDONLY) if state else None
        if previous is not None:
            with contextlib.suppress(OSError):  # A forked child may have closed all that it inherited.
                if os.readlink(f"/proc/self/fd/{previous}").startswith(_FOLDER) and previous != self._state_file:
                    os.close(previous)


def _can_park() -> bool:
    """If not, the agent stays silent, and casfs treats the process as one that it cannot reseed."""
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    return has_gil and importlib.util.find_spec("_ctypes") is not None


def _asked(request: str) -> bool:
    return os.path.exists(_FOLDER + request) and os.path.exists(_CHECKPOINTING)


def _container_environment() -> dict[bytes, bytes] | None:
    """Return None in a process that has changed to another user, since only the container's own may read it."""
    with contextlib.suppress(OSError), open("/run/casfs/environ", "rb") as file:
        return dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0")[:-1])
    return None


def _update_environment(old: dict[bytes, bytes], new: dict[bytes, bytes]) -> None:
    """A variable that the program, or a script that started it, has set to a value of its own keeps that value."""
    for name in old.keys() | new.keys():
        if os.environb.get(name) == old.get(name):
            if name in new:
                os.environb[name] = new[name]
            else:
                del os.environb[name]


def _print_failure() -> None:
    sys.excepthook(*sys.exc_info())


def start() -> None:
    agent = _Agent()
    os.register_at_checkpoint = agent.register  # type: ignore[attr-defined]
    os.register_at_fork(after_in_child=agent.start)
    agent.start()
