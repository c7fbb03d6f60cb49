"""A private mount namespace, so that a run that fails leaves no mount on the machine."""

import ctypes
import subprocess

_CLONE_NEWNS = 0x20000


def enter_private_mounts() -> None:
    """Move this thread, and every process that it starts from now on, into a new mount namespace."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS):  # os.unshare needs Python 3.12
        raise OSError(ctypes.get_errno(), "cannot make a mount namespace, which takes root")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
