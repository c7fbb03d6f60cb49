"""From manifests to images: follow lists, choose platforms, and pair each layer with its diff ID."""

import functools
import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from cache_tiers.errors import Damaged, NotFound, Unsupported
from indexer.format import limits, platforms
from indexer.sources.artifact_paths import KITFILE
from indexer.sources.artifacts import model_image
from indexer.sources.base import Layer, SourceImage, SourceOptions
from indexer.sources.blob_layer import BlobLayer, check_digest
from indexer.sources.blocks import Blocks
from indexer.sources.manifests import (
    Config,
    Descriptor,
    Manifest,
    is_document,
    is_file_system,
    is_layer,
    may_be_layer,
    parse,
    read_whole,
    valid_digest,
)

# A platform becomes part of a key in the store, and is printed.
_LINUX = re.compile(r"linux(?:/[a-z0-9_.-]{1,40}){1,2}")


class Blobs(ABC):
    """Where a registry or a layout keeps what digests name. Its callers check the bytes."""

    label: str
    repository: str | None = None
    """`HOST/PATH`, for a registry."""

    @abstractmethod
    def read_blob(self, digest: str, size: int, compressed: bool = False) -> Blocks:
        """`compressed` says that the blob's media type is not that of a document or a plain tar."""

    def read_manifest(self, digest: str, size: int) -> Blocks:
        return self.read_blob(digest, size)

    def holds(self, digest: str) -> bool:
        return not self.lacks(digest)

    def lacks(self, digest: str) -> bool:
        """`docker save` lists every platform of an image, but holds only those that were pulled."""
        return False


class LayerBlob(NamedTuple):
    size: int
    digest: str | None
    read: Callable[[], Blocks]
    media_type: str | None


class Offer(NamedTuple):
    platform: str
    load: Callable[[], SourceImage]


def assemble(config: bytes, blobs: list[LayerBlob], label: str) -> SourceImage:
    limits.LAYERS.check(len(blobs), label)
    parsed = parse(config, Config, f"the config of {label}")
    diff_ids = (parsed.rootfs and parsed.rootfs.diff_ids) or []
    layers: list[Layer] = []
    for place, (blob, diff_id) in enumerate(_paired(blobs, diff_ids, label), 1):
        valid_digest(diff_id, f"the config of {label}")
        name = f"layer {place} ({(blob.digest or diff_id)[:19]})"
        layers.append(BlobLayer(name, blob.size, blob.digest, diff_id, blob.read))
    return SourceImage(parsed.spelled(), config, layers)


def _paired(blobs: list[LayerBlob], diff_ids: list[str], label: str) -> list[tuple[LayerBlob, str]]:
    """Pair layers with diff IDs. Documents, and blobs to which the config gives no diff ID, are passed over."""
    for blob in blobs:
        if is_file_system(blob.media_type):
            raise _unreadable(blob, label)
    listed = blobs
    for counts in (may_be_layer, is_layer):
        if len(listed) != len(diff_ids):
            listed = [blob for blob in blobs if counts(blob.media_type) or blob.digest in diff_ids]
    if len(listed) != len(diff_ids):
        raise Damaged(f"{label} has {len(listed)} layers but its config lists {len(diff_ids)}: build the image again")
    for blob in listed:
        if not may_be_layer(blob.media_type) and not is_document(blob.media_type):
            raise _unreadable(blob, label)
    return [pair for pair in zip(listed, diff_ids, strict=True) if may_be_layer(pair[0].media_type)]


def _unreadable(blob: LayerBlob, label: str) -> Unsupported:
    return Unsupported(
        f"{label} has a layer of the type {str(blob.media_type)[:200]!r}, which casfs cannot read: "
        "build the image with tar layers"
    )


def select(offers: Iterable[Offer], label: str, options: SourceOptions) -> list[SourceImage]:
    """Load the images that the options ask for. Of several for one platform the first counts, as in containerd."""
    linux: dict[str, Offer] = {}
    others: set[str] = set()
    for offer in offers:
        if offer.platform == platforms.ANY or _LINUX.fullmatch(offer.platform):
            linux.setdefault(offer.platform, offer)
        else:
            others.add(offer.platform[:80])
    if not linux:
        held = f"is for {', '.join(sorted(others))}" if others else "holds no container image"
        raise Unsupported(f"{label} {held}: name a Linux container image")
    if options.all_platforms:
        if len(linux) > 1:  # A name cannot have an image for any platform beside others.
            linux.pop(platforms.ANY, None)
        if others:
            options.warn(f"skipping {', '.join(sorted(others))} in {label}: only Linux images can be mounted")
        return [offer.load() for offer in linux.values()]
    wanted = platforms.normalise(options.platform or platforms.this_platform())
    if chosen := platforms.at_most(wanted, linux):
        return [linux[chosen].load()]
    # With no baseline, taking only this processor's best variant would leave older nodes with nothing to run.
    if not options.platform and (variants := platforms.runnable_here(linux)):
        return [linux[variant].load() for variant in variants]
    if options.platform or len(linux) > 1:
        raise NotFound(f"{label} has no image for {wanted}: give --platform one of {', '.join(linux)}")
    (only,) = linux.values()
    options.warn(f"{label} is for {only.platform}, and this machine is {wanted}")
    return [only.load()]


class ManifestWalk:
    """Finds the images under a manifest, reading no more documents than it must to learn their platforms."""

    def __init__(self, blobs: Blobs, options: SourceOptions) -> None:
        self._blobs = blobs
        self._label = blobs.label
        self._options = options
        self._listed = 0

    def images(self, top: Manifest, digest: str | None = None) -> list[SourceImage]:
        return select(self._offers(top, digest), self._label, self._options)

    def holds_image(self, descriptor: Descriptor) -> bool:
        """Read a manifest to tell it from a signature or an SBOM, which a layout may list just like an image."""
        self._count_manifest()
        if self._blobs.lacks(valid_digest(descriptor.digest, self._label)):
            return True
        manifest = self._manifest(descriptor)
        return not manifest.subject and (
            manifest.is_image() or manifest.is_model() or any(map(self.holds_image, manifest.children()))
        )

    def _count_manifest(self) -> None:
        self._listed += 1
        limits.MANIFESTS.check(self._listed, self._label)

    def _offers(self, manifest: Manifest, digest: str | None) -> Iterator[Offer]:
        if manifest.schema_version != 2:
            raise Unsupported(f"{self._label} has a schema 1 manifest: push it again with a current Docker or skopeo")
        if manifest.is_image() or manifest.is_model():
            image = self._image(manifest) if manifest.is_image() else self._model(manifest)
            if repository := self._blobs.repository:
                image.repository, image.manifest, image.source = repository, digest, f"{repository}@{digest}"
                image.holds = self._blobs.holds
            yield Offer(image.platform, lambda: image)
        for child in manifest.children():
            self._count_manifest()
            if child.platform is None or child.platform.spelled() == platforms.ANY:
                yield from self._offers(self._manifest(child), child.digest)
            elif not self._blobs.lacks(valid_digest(child.digest, self._label)):
                platform = child.platform.spelled()
                yield Offer(platform, functools.partial(self._listed_image, child, platform))
            elif self._options.all_platforms:
                self._options.warn(f"skipping {child.platform.spelled()}, which {self._label} lists but does not hold")

    def _listed_image(self, descriptor: Descriptor, platform: str) -> SourceImage:
        for offer in self._offers(self._manifest(descriptor), descriptor.digest):
            image = offer.load()
            image.platform = platform  # A config often leaves out the variant that the list states.
            return image
        raise Unsupported(f"{self._label} holds no container image for {platform}: name a Linux container image")

    def _manifest(self, descriptor: Descriptor) -> Manifest:
        data = self._document(descriptor, self._blobs.read_manifest, limits.MANIFEST_BYTES, "a manifest")
        return parse(data, Manifest, f"a manifest of {self._label}")

    def _image(self, manifest: Manifest) -> SourceImage:
        assert manifest.config
        config = self._document(manifest.config, self._blobs.read_blob, limits.CONFIG_BYTES, "the config")
        return assemble(config, list(map(self._layer, manifest.layers or [])), self._label)

    def _model(self, manifest: Manifest) -> SourceImage:
        assert manifest.config and manifest.layers
        read, kitfile = self._blobs.read_blob, None
        if manifest.config.media_type == KITFILE:
            kitfile = self._document(manifest.config, read, limits.CONFIG_BYTES, "the Kitfile")
        return model_image(manifest.layers, kitfile, read, self._label, self._options.warn)

    def _layer(self, layer: Descriptor) -> LayerBlob:
        compressed = not (layer.media_type or "").endswith("tar")
        read = functools.partial(self._blobs.read_blob, layer.digest, layer.size, compressed)
        if not may_be_layer(layer.media_type):
            return LayerBlob(layer.size, layer.digest, read, layer.media_type)  # It is never read.
        if (layer.media_type or "").endswith("+encrypted"):
            raise Unsupported(f"{self._label} has encrypted layers: decrypt it with `skopeo copy --decryption-key`")
        digest = valid_digest(layer.digest, self._label)
        limits.UNPACKED_BYTES.check(layer.size, f"a layer of {self._label}")
        return LayerBlob(layer.size, digest, read, layer.media_type)

    def _document(
        self, descriptor: Descriptor, read: Callable[[str, int], Blocks], limit: limits.Limit, kind: str
    ) -> bytes:
        what = f"{kind} of {self._label}"
        limit.check(descriptor.size, what)
        data = read_whole(read(valid_digest(descriptor.digest, self._label), descriptor.size), limit, what)
        check_digest(hashlib.sha256(data).hexdigest(), descriptor.digest, what)
        return data
