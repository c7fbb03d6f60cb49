"""A file's extended attributes. A file system that has none gives none."""

import errno
import os
from pathlib import Path


def read_xattrs(location: bytes | Path) -> dict[bytes, bytes]:
    try:
        names = os.listxattr(location, follow_symlinks=False)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}
    return {os.fsencode(name): os.getxattr(location, name, follow_symlinks=False) for name in names}
