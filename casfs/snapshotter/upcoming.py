"""Which layers a pull will ask for next, so that the store can be asked about all of them at once.

A Prepare names only its own layer's chain ID. The others follow from the image's manifest and config, which containerd
has saved in its content store by then. What is read there is a hint: each layer is still judged by its own labels.
"""

import re
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from indexer.format.chains import chain_ids

T = TypeVar("T")

_DIGEST = re.compile(r"sha256:([0-9a-f]{64})")
_LARGEST = 4 << 20
_MOST_LAYERS = 500
"""An overlay cannot have more, and a longer list would only cost time."""


class _Descriptor(msgspec.Struct):
    digest: str


class _Manifest(msgspec.Struct):
    config: _Descriptor
    layers: Annotated[list[_Descriptor], msgspec.Meta(max_length=_MOST_LAYERS)]


class _RootFs(msgspec.Struct):
    diff_ids: Annotated[list[str], msgspec.Meta(max_length=_MOST_LAYERS)]


class _Config(msgspec.Struct):
    rootfs: _RootFs


class ContentStore:
    def __init__(self, containerd_root: Path) -> None:
        self._blobs = containerd_root / "io.containerd.content.v1.content/blobs/sha256"

    def layers_above(self, chain_id: str, manifest_digest: str) -> list[tuple[str, str]] | None:
        """Return the chain ID and blob digest of each layer above this one, or None if they cannot be found out."""
        try:
            manifest = self._read(manifest_digest, _Manifest)
            chains = chain_ids(self._read(manifest.config.digest, _Config).rootfs.diff_ids)
            layers = list(zip(chains, (layer.digest for layer in manifest.layers), strict=True))
            return layers[chains.index(chain_id) + 1 :]
        except (OSError, ValueError, RecursionError, msgspec.DecodeError):
            return None

    def _read(self, digest: str, kind: type[T]) -> T:
        if not (match := _DIGEST.fullmatch(digest)):
            raise ValueError(f"{digest!r} is not a digest")
        with (self._blobs / match[1]).open("rb") as file:
            return msgspec.json.decode(file.read(_LARGEST), type=kind)
