"""The JSON documents of an image, in their OCI and Docker forms, with only the fields that indexing needs."""

import contextlib
import re
from typing import TypeVar

import msgspec

from cache_tiers import go_json
from cache_tiers.errors import Damaged, Unsupported
from indexer.format import platforms
from indexer.format.limits import Limit
from indexer.sources.blocks import Blocks

T = TypeVar("T")

MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
CONFIG_TYPES = (
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
    "application/octet-stream",
)
_MODEL_TYPE = re.compile(r"application/vnd\.(cncf\.model|cnai\.model|kitops\.modelkit|docker\.ai|ollama\.image)\.")
_LAYER_TYPES = ("application/vnd.oci.image.layer.", "application/vnd.docker.image.rootfs.")


def is_layer(media_type: str | None) -> bool:
    return not media_type or media_type.startswith(_LAYER_TYPES)


def may_be_layer(media_type: str | None) -> bool:
    """Some tools give a layer a type of their own, or a general one."""
    return is_layer(media_type) or bool(re.search(r"\b(tar|gzip|zstd|octet-stream)\b", media_type or ""))


def is_file_system(media_type: str | None) -> bool:
    """These layers are mounted as they are. Their types often look like a tar layer's."""
    return bool(re.search(r"erofs|squashfs|nydus|overlaybd", media_type or ""))


def is_document(media_type: str | None) -> bool:
    """An SBOM, a signature or an attestation, which adds no file to the image even if the config lists it."""
    return bool(re.search(r"^text/|[/+.-](json|xml|yaml|spdx)\b", media_type or ""))


def _is_model_type(media_type: str | None) -> bool:
    return bool(_MODEL_TYPE.match(media_type or ""))


class Platform(msgspec.Struct):
    os: str | None = None
    architecture: str | None = None
    variant: str | None = None

    def spelled(self) -> str:
        """Images of data alone are built with no architecture, or as `unknown/unknown`."""
        if self.architecture in (None, "", "unknown"):
            return platforms.ANY
        system = "linux" if self.os in (None, "", "unknown") else self.os
        return platforms.normalise(f"{system}/{self.architecture}/{self.variant or ''}")


class Descriptor(msgspec.Struct, rename="camel"):
    digest: str
    size: int
    media_type: str | None = None
    artifact_type: str | None = None
    platform: Platform | None = None
    annotations: dict[str, str] | None = None
    name: str | None = None
    """Ollama's name for a tensor or a file."""

    def annotation(self, key: str) -> str | None:
        return (self.annotations or {}).get(key)

    def may_be_image(self) -> bool:
        """Tell images and lists of them from the attestations and signatures that are listed beside them."""
        return (
            (not self.media_type or self.media_type in MANIFEST_TYPES)
            and (not self.artifact_type or self.artifact_type in CONFIG_TYPES or _is_model_type(self.artifact_type))
            and self.annotation("vnd.docker.reference.type") is None
        )

    def is_for_no_platform(self) -> bool:
        return self.platform is not None and self.platform.os == "unknown"


class Manifest(msgspec.Struct, rename="camel"):
    """An image's manifest, which has a config, or a list of manifests."""

    schema_version: int = 2
    artifact_type: str | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None
    manifests: list[Descriptor] | None = None
    subject: Descriptor | None = None
    """The image that this manifest signs or describes."""

    def children(self) -> list[Descriptor]:
        """Return those that may be images. Beside others, one for the platform `unknown` is an attestation."""
        children = list(filter(Descriptor.may_be_image, self.manifests or []))
        return [child for child in children if not child.is_for_no_platform()] or children

    def is_image(self) -> bool:
        """Signatures and Wasm modules can have an image's config too, but none of their blobs is a layer."""
        if not self.config or (self.config.media_type or CONFIG_TYPES[0]) not in CONFIG_TYPES:
            return False
        types = [blob.media_type for blob in self.layers or []]
        return not types or any(may_be_layer(each) or is_file_system(each) for each in types)

    def is_model(self) -> bool:
        """Ollama marks only its layers, and `oras push` can leave all but the artifact's own type general."""
        if self.is_image() or not (self.config and self.layers):
            return False
        types = (self.artifact_type, self.config.media_type, *(blob.media_type for blob in self.layers))
        return any(map(_is_model_type, types))


class RootFS(msgspec.Struct):
    diff_ids: list[str] | None = None


class Config(Platform):
    rootfs: RootFS | None = None


def parse(data: bytes, shape: type[T], what: str, advice: str = "build or copy the image again") -> T:
    try:
        return go_json.decode(data, shape)
    except ValueError as error:
        raise Damaged(f"{what} is not valid ({error}): {advice}") from error


def read_whole(blocks: Blocks, limit: Limit, what: str) -> bytes:
    data = b""
    with contextlib.closing(blocks):
        for block in blocks:
            data += block
            limit.check(len(data), what)
    return data


def valid_digest(digest: str, where: str) -> str:
    """Digests become paths and URLs, so none is used before it has passed here."""
    if re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
        return digest
    if re.fullmatch(r"(?!sha256:)[a-z0-9]{1,20}:[0-9a-f]{32,}", digest):
        raise Unsupported(f"{where} uses {digest.partition(':')[0]} digests: build the image with sha256")
    raise Damaged(f"{where} has the malformed digest {digest[:80]!r}: expected sha256: and 64 hex digits")
