"""Checks what the kubelet asks to have mounted. Most of a request is text that the pod's author wrote."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from casfs.csi.access import Access
from casfs.rpc.errors import Invalid
from indexer.format.names import ImageRef, parse_image

_FROM_KUBELET = "csi.storage.k8s.io/"
_EXAMPLE = 'write volumeAttributes: {image: "NAME:TAG"}'


class VolumeRequest(NamedTuple):
    target: Path
    pod_uid: str
    image: ImageRef
    granted: bool
    """Whether `--csi-allow` grants the name. If not, the name only begins with the pod's namespace."""


def real_target(kubelet_dir: Path, text: str) -> Path:
    """Spell a volume's path as the mount table does, without touching the mount."""
    target = Path(text).parent.resolve() / Path(text).name
    if target.name == ".." or not target.is_relative_to((kubelet_dir / "pods").resolve()):
        raise Invalid(f"{text!r} is not in a pod's folder under {kubelet_dir}: give --csi the kubelet's --root-dir")
    return target


def parse_request(target: Path, read_only: bool, attributes: Mapping[str, str], access: Access) -> VolumeRequest:
    namespace, pod_uid = (attributes.get(f"{_FROM_KUBELET}pod.{key}", "") for key in ("namespace", "uid"))
    # Without podInfoOnMount, the pod's author could write these attributes. But nobody knows a pod's UID before the
    # pod exists, and its volumes cannot change afterwards. The path ends in UID/volumes/kubernetes.io~csi/NAME/mount.
    if not namespace or target.parts[-5:-4] != (pod_uid,):
        raise Invalid("the kubelet did not say which pod this is: the CSIDriver casfs needs podInfoOnMount: true")
    if not read_only:
        raise Invalid("a casfs volume cannot be written: add readOnly: true beside driver: casfs")
    if unknown := sorted(key for key in attributes if key != "image" and not key.startswith(_FROM_KUBELET)):
        raise Invalid(f"a casfs volume has no attribute {unknown[0][:60]!r}: {_EXAMPLE}")
    if "image" not in attributes:
        raise Invalid(f"the volume names no image: {_EXAMPLE}")
    image = parse_image(attributes["image"])
    access.check(namespace, image.name)
    return VolumeRequest(target, pod_uid, image, access.is_granted(namespace, image.name))
