"""Saved images: OCI layouts, and what `docker save` writes, before and since it began to write a layout too."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable
from typing import NoReturn

import msgspec

from cache_tiers.errors import Error, NotFound
from indexer.format import limits
from indexer.sources import compression
from indexer.sources.base import Source, SourceOptions
from indexer.sources.blob_layer import BlobLayer, check_digest
from indexer.sources.blocks import Blocks
from indexer.sources.files import Files
from indexer.sources.images import Blobs, LayerBlob, ManifestWalk, Offer, assemble, select
from indexer.sources.manifests import Descriptor, Manifest, parse
from indexer.sources.reference import familiar_name, same_name

LAYOUT_LIST = "index.json"
DOCKER_LIST = "manifest.json"
_TAG = "org.opencontainers.image.ref.name"
_FULL_NAME = "io.containerd.image.name"


class _LayoutBlobs(Blobs):
    def __init__(self, files: Files) -> None:
        self.label = files.label
        self._files = files

    def read_blob(self, digest: str, size: int, compressed: bool = False) -> Blocks:
        return self._files.read(f"blobs/{digest.replace(':', '/')}")

    def lacks(self, digest: str) -> bool:
        return not self._files.has(f"blobs/{digest.replace(':', '/')}")


class _Saved(msgspec.Struct, rename="pascal"):
    config: str
    layers: list[str] | None = None
    repo_tags: list[str] | None = None


def layout_source(files: Files, tag: str | None, stem: str | None, options: SourceOptions) -> Source:
    """`stem` is the name to give an image of which the layout knows only the tag."""
    listed = parse(files.document(LAYOUT_LIST, limits.MANIFEST_BYTES), Manifest, f"{LAYOUT_LIST} in {files.label}")
    candidates = filter(Descriptor.may_be_image, listed.manifests or []) if tag else listed.children()
    found = [(_names(each), each) for each in candidates]
    if tag:
        found = [each for each in found if tag == each[1].digest or _is_named(each[0], tag)] or _missing(
            files.label, tag, [names for names, _ in found]
        )
    blobs = _LayoutBlobs(files)
    if 1 < len(found) <= limits.MANIFESTS.most:
        found = [each for each in found if ManifestWalk(blobs, options).holds_image(each[1])] or found
    # Several unnamed images are one image if each is for its own platform.
    platforms = {each.platform.spelled() for _, each in found if each.platform}
    digests = {each.digest for _, each in found}
    if len(digests) > 1 and (len(platforms) < len(digests) or len({tuple(names) for names, _ in found}) > 1):
        raise _ambiguous(files.label, [names or [each.digest] for names, each in found])
    images = ManifestWalk(blobs, options).images(Manifest(manifests=[each for _, each in found]))
    name = next(iter(found[0][0]), None)
    if name and re.search(r"[/:]", name):
        return Source(familiar_name(name), images)
    return Source(f"{stem}:{name}" if stem and name else stem, images)


def docker_source(files: Files, tag: str | None, stem: str | None, options: SourceOptions) -> Source:
    listed = parse(files.document(DOCKER_LIST, limits.MANIFEST_BYTES), list[_Saved], f"{DOCKER_LIST} in {files.label}")
    found = [each for each in listed if not tag or _is_named(each.repo_tags or [], tag)]
    if tag and not found:
        _missing(files.label, tag, [each.repo_tags or [] for each in listed])
    if len({each.config for each in found}) > 1 and len({tuple(each.repo_tags or []) for each in found}) > 1:
        raise _ambiguous(files.label, [each.repo_tags or [] for each in found])
    limits.MANIFESTS.check(len(found), files.label)
    offers = [_offer(files, each, options) for each in found]
    if len({offer.platform for offer in offers}) < len({each.config for each in found}):
        raise _ambiguous(files.label, [])
    images = select(offers, files.label, options)
    names = [name for name in found[0].repo_tags or [] if not tag or same_name(name, tag)]
    return Source(familiar_name(names[0]) if names else stem, images)


def _offer(files: Files, saved: _Saved, options: SourceOptions) -> Offer:
    config = files.document(saved.config, limits.CONFIG_BYTES)
    stated = re.search(r"([0-9a-f]{64})(?:\.json)?$", saved.config)
    check_digest(hashlib.sha256(config).hexdigest(), stated and f"sha256:{stated[1]}", f"the config of {files.label}")
    image = assemble(config, [_blob(files, name) for name in saved.layers or []], files.label)
    for layer in image.layers:
        # A plain tar's digest is its diff ID, and knowing it lets the indexer skip a layer that the store has.
        if layer.blob_digest is None and isinstance(layer, BlobLayer) and not compression.sniff(_start(layer.read)):
            layer.blob_digest = layer.diff_id
    return Offer(image.platform, lambda: image)


def _digest_in(name: str) -> str | None:
    """Return the digest in a path, if any. In the older layout a folder's name only looks like a digest."""
    match = re.fullmatch(r"blobs/sha256/([0-9a-f]{64})", name)
    return f"sha256:{match[1]}" if match else None


def _blob(files: Files, name: str) -> LayerBlob:
    """This list states no media types. A JSON document, such as an SBOM, lacks the zeros of a tar's header."""
    size, digest, read = files.size(name) or 0, _digest_in(name), functools.partial(files.read, name)
    start = _start(read) if size and digest else b""
    is_json = start.lstrip().startswith(b"{") and b"\0" not in start
    return LayerBlob(size, digest, read, "application/json" if is_json else None)


def _start(read: Callable[[], Blocks]) -> bytes:
    with contextlib.closing(read()) as blocks:
        return next(compression.peek(blocks)[1])[:512]


def _names(descriptor: Descriptor) -> list[str]:
    return [name for key in (_FULL_NAME, _TAG) if (name := descriptor.annotation(key))]


def _is_named(names: list[str], tag: str) -> bool:
    return any(same_name(name, tag) or name.endswith(f":{tag}") for name in names)


def _missing(label: str, tag: str, names: list[list[str]]) -> NoReturn:
    raise NotFound(f"{label} has no image named {tag!r}: it holds {_listing(names) or 'no named image'}")


def _ambiguous(label: str, names: list[list[str]]) -> Error:
    if listing := _listing(names):
        return Error(f"{label} holds several images: add :NAME to the source, with one of {listing}")
    return Error(f"{label} holds several images that no name tells apart: save them one at a time")


def _listing(names: list[list[str]]) -> str:
    firsts = sorted({each[0][:200] for each in names if each})
    return ", ".join(firsts[:20]) + (", ..." if len(firsts) > 20 else "")
