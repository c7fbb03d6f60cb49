"""What containerd's labels say about the image that a layer is pulled for.

containerd asks the registry for the manifest with the pod's credentials before it offers us a layer. So these labels
prove that the pod may pull from the repository. A chain ID proves nothing, as anyone can write a config that lists it.

containerd sets the labels only with `disable_snapshot_annotations = false`. It then overwrites any that the image's own
annotations carry, which it would otherwise pass on. The installer's trial pull checks this.
"""

from collections.abc import Mapping
from typing import NamedTuple

from indexer.sources.reference import match_reference

REFERENCE, MANIFEST, BLOB, REMAINING_BLOBS = (
    f"containerd.io/snapshot/cri.{name}" for name in ("image-ref", "manifest-digest", "layer-digest", "image-layers")
)


class Served(NamedTuple):
    """A repository has served this manifest, which has this blob for the layer. A missing label gives None."""

    repository: str | None
    manifest: str | None
    blob: str | None


def served(labels: Mapping[str, str]) -> Served:
    reference = match_reference(labels.get(REFERENCE, ""))
    repository = f"{reference.host}/{reference.repository}" if reference else None
    return Served(repository, labels.get(MANIFEST), labels.get(BLOB))


def display_name(labels: Mapping[str, str]) -> str | None:
    """Name the tree that ends with this layer after the image that brought it, as a pod's spec usually spells that."""
    if not (reference := match_reference(labels.get(REFERENCE, ""))):
        return None
    name = reference._replace(digest=None).familiar() + (f"@{reference.digest}" if reference.digest else "")
    return f"base of {name}" if "," in labels.get(REMAINING_BLOBS, "") else name
