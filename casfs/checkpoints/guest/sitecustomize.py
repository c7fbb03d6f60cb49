"""Python imports this at start-up, as its folder is first on PYTHONPATH. It starts the agent, and then steps aside."""

import os
import sys

if os.path.exists("/run/casfs/checkpointing"):
    __import__("casfs_guest.agent").agent.start()

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
# The image may have a module of this name too. If it has none, Python ignores the ImportError.
del sys.modules["sitecustomize"]
__import__("sitecustomize")
