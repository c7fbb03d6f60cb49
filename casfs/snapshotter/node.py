"""What the snapshotter needs from the daemon."""

from collections.abc import Set
from pathlib import Path
from typing import Literal, Protocol

from cache_tiers.errors import Error
from casfs.id_maps import IdMap
from casfs.snapshotter.origins import Served

Outcome = Literal["lazy", "unindexed", "not_allowed", "untrusted", "store_unreachable", "disabled"]
"""What became of a layer that containerd was about to pull."""


class NotAllowed(Error):
    """The store has the layers, but nothing shows that the pod's registry would have given them."""


class LazyImages(Protocol):
    """Prefixes of indexed images, by chain ID (`sha256:<hex>`). Methods block, and many threads call them at once."""

    def find(self, chain_id: str, proof: Served | None, name: str | None) -> bool:
        """Say whether the store or the node has this prefix, and start its prefetch if it is a whole image.

        With a `proof`, raises `NotAllowed` unless that repository is known to hold the prefix. `name` is for display.
        Raises `Untrusted` for a record without a trusted signature, and another `Error` within seconds when the store
        cannot be reached.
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
