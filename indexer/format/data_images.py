"""Tells an image of data, such as a model's weights, from one whose platform matters."""

import re
import stat

import msgspec

from cache_tiers import go_json
from indexer.format.index import Index

_LIBRARY = re.compile(rb"\.so(\.\d+)*$")
_IN_BIN = re.compile(rb"/s?bin/")


class _Process(msgspec.Struct, rename="pascal"):
    entrypoint: list[str] | str | None = None
    cmd: list[str] | str | None = None


class _Config(msgspec.Struct):
    config: _Process | None = None


def holds_programs(index: Index) -> bool:
    """Some file systems mark every file executable, so that bit counts only under `bin`, or if there is a command."""
    try:
        process = go_json.decode(index.tables.config, _Config).config or _Process()
    except ValueError:
        return True
    has_command = process.entrypoint or process.cmd
    for path, number in index.walk():
        mode = index.inode(number).mode
        if stat.S_ISREG(mode) and (_LIBRARY.search(path) or (mode & 0o111 and (has_command or _IN_BIN.search(path)))):
            return True
    return False
