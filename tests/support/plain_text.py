"""What a reader of a store, or of a cache, can find in it without any key."""

import contextlib
import re

import zstandard

_ZSTD_FRAME = re.compile(re.escape(zstandard.FRAME_HEADER))


def shows(data, text):
    """Whether `text` is in these bytes as they are, or in any zstd frame among them."""
    for frame in _ZSTD_FRAME.finditer(data):
        with contextlib.suppress(zstandard.ZstdError):
            if text in zstandard.ZstdDecompressor().decompressobj().decompress(data[frame.start() :]):
                return True
    return text in data


def objects_showing(store, text):
    return {info.key for info in store.list("") if shows(store.get(info.key), text)}


def files_showing(folder, text):
    return {path for path in folder.rglob("*") if path.is_file() and shows(path.read_bytes(), text)}
