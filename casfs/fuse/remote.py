"""Where a worker's holding process enters the serving half, by this name in every release."""

import sys
from typing import Any


def serve(*arguments: Any) -> None:
    # casfs may have been upgraded in place since the holding process loaded its modules, and the two must not mix.
    for name in [name for name in sys.modules if name.partition(".")[0] in ("casfs", "indexer", "cache_tiers")]:
        del sys.modules[name]
    from casfs.fuse import worker_server

    worker_server.serve(*arguments)
