"""What the snapshotter needs from the daemon."""

from collections.abc import Sequence, Set
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from cache_tiers.errors import Error
from casfs.id_maps import IdMap
from casfs.snapshotter.origins import Served

Outcome = Literal["lazy", "unindexed", "not_allowed", "untrusted", "store_unreachable", "disabled"]
"""What became of a layer that containerd was about to pull."""


class NotAllowed(Error):
    """The store has the layers, but nothing shows that the pod's registry would have given them."""


class Layer(NamedTuple):
    """A layer of a pull, which stands for the prefix of the image that ends with it."""

    chain_id: str
    proof: Served | None
    """If set, the layer is lazy only if this repository is known to hold the prefix."""
    name: str | None
    """What the prefix is called, for display."""


class LazyImages(Protocol):
    """Prefixes of indexed images, by chain ID (`sha256:<hex>`). Methods block, and many threads call them at once."""

    def find(self, layer: Layer, above: Sequence[Layer] | None) -> bool:
        """Say whether the store or the node has this prefix.

        `above` lists the rest of the pull, if that is known. Those layers are looked up at the same time, and the
        prefetch of the highest whole image that will be lazy begins.

        Raises `NotAllowed` if the layer's proof does not hold, `Untrusted` for a record without a trusted signature,
        and another `Error` within seconds when the store cannot be reached.
        """

    def mount(self, chain_id: str, owner: str, ids: IdMap | None, name: str | None) -> Path:
        """Return a read-only tree of this prefix that is the owner's alone, and can be the lower layer of an overlay.

        Asked again, it returns the same tree, which it mounts anew if it has gone. Raises `NotFound` if the store has
        lost the prefix. With `ids`, the tree's owners are mapped to the host's.
        """

    def release(self, owner: str) -> None:
        """Detach the owner's tree, if it has one."""

    def owners(self) -> list[str]:
        """List the owners that have not been released, those from before a restart or reboot too."""

    def keep(self, chain_ids: Set[str]) -> None:
        """Spare the documents of exactly these prefixes from eviction. Asks nothing of the store."""

    def usage(self, chain_id: str) -> tuple[int, int]:
        """Return the bytes and inodes that the whole prefix takes on this node. Asks nothing of the store."""

    def count(self, outcome: Outcome) -> None:
        """Count one layer."""
