"""The node, the `casfs` command, and the Python API. Only the names in `__all__` are public: see docs/python.md."""

import importlib
from typing import TYPE_CHECKING

from cache_tiers.errors import Damaged, Denied, Error, NotFound, Unavailable, Unsupported

__version__ = "0.2.0"
__all__ = [
    "Damaged",
    "Denied",
    "Error",
    "FileSystem",
    "Node",
    "NotFound",
    "Store",
    "Unavailable",
    "Unsupported",
    "__version__",
]

if TYPE_CHECKING:
    from casfs.api.filesystem import FileSystem
    from casfs.api.node import Node
    from casfs.api.store import Store
else:

    def __getattr__(name: str) -> object:
        """Every command imports this package, so a class is loaded only when it is used."""
        if name not in __all__:
            raise AttributeError(f"module 'casfs' has no attribute {name!r}")
        return getattr(importlib.import_module(f"casfs.api.{name.lower()}"), name)

    def __dir__() -> list[str]:
        return __all__
