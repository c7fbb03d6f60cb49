"""A process that keeps a file open and mapped, and reads from it when told: `read|mmap|direct|random OFFSET LENGTH`.

It answers each line with the SHA-256 of what it got, or the name of the error.
"""

import errno
import hashlib
import mmap
import os
import sys

plain = os.open(sys.argv[1], os.O_RDONLY)
mapping = mmap.mmap(plain, 0, prot=mmap.PROT_READ)
print("open", flush=True)
for line in sys.stdin:
    how, offset, length = line.split()[0], *map(int, line.split()[1:])
    try:
        if how == "read":
            data = os.pread(plain, length, offset)
        elif how == "direct":
            data = mmap.mmap(-1, length)
            os.preadv(os.open(sys.argv[1], os.O_RDONLY | os.O_DIRECT), [data], offset)
        else:
            mapping.madvise(mmap.MADV_RANDOM if how == "random" else mmap.MADV_NORMAL)
            data = mapping[offset : offset + length]
        print(hashlib.sha256(data).hexdigest(), flush=True)
    except OSError as error:
        print(errno.errorcode[error.errno], flush=True)
