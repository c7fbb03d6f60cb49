"""What stands in the way of FUSE on this machine, with the fix. Commands import this, so it stays light."""

import os
import shutil


def fuse_obstacle() -> str | None:
    try:
        os.close(os.open("/dev/fuse", os.O_RDWR))
    except FileNotFoundError:
        return "there is no /dev/fuse: run `sudo modprobe fuse`, or start this container with `--device /dev/fuse`"
    except OSError as error:
        return f"cannot open /dev/fuse ({error.strerror}): it should be a character device 10,229 with mode 0666"
    if os.geteuid() != 0 and not shutil.which("fusermount3"):
        return "mounting without root needs fusermount3: `sudo apt-get install -y fuse3`"
    return None
