"""What stands in the way of FUSE on this machine, with the fix. Commands import this, so it stays light."""

import importlib.util
import os
import shlex
import shutil
import sys


def fuse_obstacle() -> str | None:
    if importlib.util.find_spec("pyfuse3") is None:
        return (
            "mounting needs pyfuse3: `sudo apt-get install -y fuse3 libfuse3-dev pkg-config gcc python3-dev && "
            f"{shlex.quote(sys.executable)} -m pip install 'pyfuse3>=3.5'`"
        )
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except FileNotFoundError:
        return "there is no /dev/fuse: run `sudo modprobe fuse`, or start this container with `--device /dev/fuse`"
    except OSError as error:
        return f"cannot open /dev/fuse ({error.strerror}): it should be a character device 10,229 with mode 0666"
    if os.geteuid() != 0 and not shutil.which("fusermount3"):
        return "mounting without root needs fusermount3: `sudo apt-get install -y fuse3`"
    return None
