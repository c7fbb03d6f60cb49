"""A model artifact as an image for any platform. Its plain blobs make one layer, and each archive one more."""

import hashlib
from collections.abc import Callable, Iterator

from indexer.format import limits, platforms
from indexer.format.entries import Entry, Kind
from indexer.sources.artifact_paths import file_paths, is_archive, is_executable, kit_directories
from indexer.sources.base import Advance, Body, Layer, SourceImage, Warn
from indexer.sources.blob_layer import BlobLayer
from indexer.sources.blocks import Blocks
from indexer.sources.file_list import FileListLayer, ListedFile
from indexer.sources.folder import CONFIG
from indexer.sources.manifests import Descriptor, valid_digest

ReadBlob = Callable[[str, int, bool], Blocks]
"""Takes a digest, a size, and whether the blob is compressed."""


def model_image(blobs: list[Descriptor], kitfile: bytes | None, read: ReadBlob, label: str, warn: Warn) -> SourceImage:
    archives = list(filter(is_archive, blobs))
    limits.LAYERS.check(len(archives) + 1, label)
    directories = kit_directories(kitfile, archives, label, warn) if kitfile else [""] * len(archives)
    layers: list[Layer] = [_files(named, read, label)] if (named := file_paths(blobs, label)) else []
    layers += [_ArchiveLayer(blob, where, read, label) for blob, where in zip(archives, directories, strict=True)]
    return SourceImage(platforms.ANY, CONFIG, layers)


def _files(named: list[tuple[str, Descriptor]], read: ReadBlob, label: str) -> FileListLayer:
    def read_file(file: ListedFile) -> Blocks:
        if file.size:  # Some tools push no blob for an empty file.
            yield from read(f"sha256:{file.checksum}", file.size, file.path.endswith((".gz", ".tgz", ".zst")))

    files = {
        ListedFile(path, blob.size, valid_digest(blob.digest, label).removeprefix("sha256:"), True)
        for path, blob in named
    }
    executables = {path for path, blob in named if is_executable(blob, label)}
    return FileListLayer(label, list(files), read_file, "pack the model again", executables)


class _ArchiveLayer(Layer):
    """The formats disagree on where a tar's own digest is stated, if at all, so only the blob's is checked."""

    def __init__(self, blob: Descriptor, directory: str, read: ReadBlob, label: str) -> None:
        self.blob_digest = digest = valid_digest(blob.digest, label)
        self.label = f"the archive {digest[:19]}"
        self.size = blob.size
        limits.UNPACKED_BYTES.check(blob.size, f"a layer of {label}")
        # The hashed text is shorter than a tar header, so no layer of a container image can have the same diff ID.
        placed = hashlib.sha256(f"{digest} {directory}".encode()).digest()
        self.diff_id = "sha256:" + hashlib.sha256(b"casfs model-archive 1\n" + placed).hexdigest()
        compressed = not (blob.media_type or "").endswith("tar")
        self._tar = BlobLayer(self.label, blob.size, digest, None, lambda: read(digest, blob.size, compressed))
        self._directory = directory.encode()

    def entries(self, advance: Advance) -> Iterator[tuple[Entry, Body | None]]:
        for entry, body in self._tar.entries(advance):
            entry.path = self._placed(entry.path)
            if entry.kind is Kind.HARDLINK:
                entry.target = self._placed(entry.target)
            yield entry, body

    def _placed(self, path: bytes) -> bytes:
        placed = b"/".join(filter(None, (self._directory, path)))
        limits.check_path(placed, self.label)
        return placed
