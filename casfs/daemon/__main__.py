"""Starts the serving process. After a kill, containers wait for as long as its imports take."""

import gc
import os
import sys

# structlog would import rich, for coloured tracebacks that we never print: a quarter of the time to start.
sys.modules["rich"] = None  # type: ignore[assignment]
# NumPy only copies bytes here. Its BLAS would start a thread for each core.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
gc.disable()  # The server turns it on again once it has taken over the mounts.

from casfs.daemon.server import main  # noqa: E402

main()
