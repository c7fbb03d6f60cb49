"""Imports pyreqwest on a thread that never ends.

Its allocator, mimalloc, knows the thread that loaded it by an address. If that thread ends, as a pool's workers do, a
later thread is given the same address, and the process dies of SIGSEGV at that thread's first request.
"""

import importlib
import threading


def _import_and_stay(imported: threading.Event) -> None:
    try:
        importlib.import_module("pyreqwest.client")
    finally:
        imported.set()
    threading.Event().wait()


if threading.current_thread() is not threading.main_thread():
    _imported = threading.Event()
    threading.Thread(target=_import_and_stay, args=[_imported], name="pyreqwest", daemon=True).start()
    _imported.wait()

from pyreqwest.client import SyncClientBuilder  # noqa: E402
from pyreqwest.exceptions import PyreqwestError  # noqa: E402
from pyreqwest.proxy import ProxyBuilder  # noqa: E402
from pyreqwest.runtime import runtime_worker_threads  # noqa: E402

__all__ = ["ProxyBuilder", "PyreqwestError", "SyncClientBuilder", "runtime_worker_threads"]
