"""zstd's decompression context, of which each thread needs its own."""

import threading

import zstandard


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.decompressor = zstandard.ZstdDecompressor()


contexts = _Contexts()
