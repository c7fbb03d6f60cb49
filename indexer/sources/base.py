"""What every source takes, and what it gives the indexer: images, as a config and a list of layers to stream."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from indexer.format.entries import Content, Entry
from indexer.format.layers import READER

Warn = Callable[[str], None]
Advance = Callable[[int], None]
"""Is called with how many more of a layer's `size` bytes have been read."""


@dataclass(frozen=True)
class SourceOptions:
    """What the user can say about a source, besides its name."""

    platform: str | None = None
    all_platforms: bool = False
    plain_http: bool = False
    ca_file: Path | None = None
    auth_file: Path | None = None
    warn: Warn = lambda message: None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    dereference: bool | None = None
    """Whether to follow a folder's links. With None they are kept, unless that would lose data."""
    store: str | None = None
    """Where the image goes. A folder must not hold it, or lead to it."""
    name_after_pattern: str | None = None
    """The image's name, if on the command line it directly follows a pattern, and so may be meant as another."""


class Body(Protocol):
    def read(self, size: int, /) -> bytes:
        """Return `size` bytes, or fewer only at the end of the file."""


class Layer(ABC):
    label: str
    """Names the layer in messages."""
    size: int
    """Bytes to read from the source, or 0 when that is not known."""
    blob_digest: str | None
    """`sha256:<hex>` of the bytes as the source holds them, when that is known before reading."""
    diff_id: str | None
    """`sha256:<hex>` of the plain tar, as the config states it. A folder has none."""
    oldest_reader = READER
    """A stored record of this layer is used only if at least this revision of the tar reader made it."""

    @abstractmethod
    def entries(self, advance: Advance) -> Iterator[tuple[Entry, Body | None]]:
        """Stream the entries in the layer's order. A file that is not empty has a body, valid until the next entry.

        The iterator ends only once both digests have been checked against the bytes, and raises `Damaged` otherwise.
        """


class HashedFile(NamedTuple):
    hash: str
    size: int


class ListedLayer(Layer):
    """A layer whose source states each file's hash beforehand, and can send any file by itself."""

    oldest_reader = 1  # It is not a tar.
    files: Mapping[bytes, HashedFile]

    @abstractmethod
    def without(self, known: Mapping[HashedFile, Content]) -> "ListedLayer":
        """Return the same layer, in which the entries of these files have their content, and no body to read."""


@dataclass
class SourceImage:
    platform: str
    """`os/architecture[/variant]`, or `indexer.format.platforms.ANY` for a folder."""
    config: bytes
    """The image config's JSON, byte for byte."""
    layers: list[Layer]
    """Lowest first."""
    repository: str | None = None
    """`HOST/PATH`, if a registry served the image."""
    manifest: str | None = None
    """The digest of the manifest that the repository served."""
    source: str = ""
    """Where the image came from, pinned, for a name's history."""
    holds: Callable[[str], bool] = lambda blob_digest: False
    """Asks the repository whether it has a blob."""


@dataclass
class Source:
    default_name: str | None
    """`NAME[:TAG]` to use when the user gives none."""
    images: list[SourceImage]
