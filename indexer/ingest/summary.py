"""What the indexer tells its caller, while it runs and at the end."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass

from indexer.sources.base import Advance, Layer


@dataclass
class Summary:
    bytes_read: int = 0
    """The bytes read from the source, compressed as they are there."""
    bytes_new: int = 0
    """File bytes, before compression, that the store lacked."""
    bytes_shared: int = 0
    """File bytes that the store held, or that the image repeats."""
    bytes_added: int = 0
    """What the store grew by: packs, layer records, the index and the rest."""
    layers_read: int = 0
    layers_skipped: int = 0
    images_mended: int = 0
    """Other images that a repair has pointed at new copies of their chunks."""

    def __add__(self, other: "Summary") -> "Summary":
        return Summary(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class Progress:
    """This base class shows nothing. The indexing thread calls it, though a source may advance it from another."""

    def skipped(self, layer: Layer) -> None:
        """The store has this layer."""

    @contextmanager
    def reading(self, layer: Layer) -> Iterator[Advance]:
        yield lambda count: None
