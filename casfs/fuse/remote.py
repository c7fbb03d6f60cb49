"""The entry point by which a worker's supervisor starts its serving process. No release may rename it."""

import sys
from typing import Any


def serve(*arguments: Any) -> None:
    # casfs may have been upgraded in place since the supervisor loaded its modules, and the two must not mix.
    for name in [name for name in sys.modules if name.partition(".")[0] in ("casfs", "indexer", "cache_tiers")]:
        del sys.modules[name]
    from casfs.fuse import worker_server

    worker_server.serve(*arguments)
