"""Where each blob of a model artifact belongs: in ModelPack, KitOps, Docker's model format and Ollama's. No I/O."""

import collections
import posixpath
import re

import msgspec

from cache_tiers.errors import Damaged, Unsupported
from indexer.sources.base import Warn
from indexer.sources.manifests import Descriptor, is_document, parse

KITFILE = "application/vnd.kitops.modelkit.config.v1+json"

_PATH_KEYS = ("org.cncf.model.filepath", "org.cnai.model.filepath", "org.opencontainers.image.title")
_METADATA_KEYS = ("org.cncf.model.file.metadata+json", "org.cnai.model.file.metadata+json")
_SHARDED = ("model.gguf", "model.safetensors")
_DEFAULT_PATHS = {
    "cncf.model.weight.v1.gguf": "model.gguf",
    "cncf.model.weight.v1.safetensors": "model.safetensors",
    "docker.ai.chat.template.jinja": "template.jinja",
    "docker.ai.dduf": "model.dduf",
    "docker.ai.gguf.v3": "model.gguf",
    "docker.ai.gguf.v3.lora": "adapter.gguf",
    "docker.ai.gguf.v3.mmproj": "model.mmproj",
    "docker.ai.license": "LICENSE",
    "docker.ai.mmproj": "model.mmproj",
    "docker.ai.safetensors": "model.safetensors",
    "ollama.image.adapter": "adapter.gguf",
    "ollama.image.license": "LICENSE",
    "ollama.image.messages": "messages.json",
    "ollama.image.model": "model.gguf",
    "ollama.image.params": "params.json",
    "ollama.image.projector": "model.mmproj",
}
"""For a blob that states no path, by its media type. The weights are named as Docker Model Runner names them."""


class _Metadata(msgspec.Struct):
    mode: int | None = None


class _KitEntry(msgspec.Struct, rename="camel"):
    path: str | None = None
    digest: str | None = None
    remote_path: str | None = None
    parts: "list[_KitEntry] | None" = None


class _Kitfile(msgspec.Struct):
    model: _KitEntry | None = None
    code: list[_KitEntry] | None = None
    datasets: list[_KitEntry] | None = None
    docs: list[_KitEntry] | None = None


def is_archive(blob: Descriptor) -> bool:
    return bool(re.search(r"[./+]tar([.+](gzip|zstd))?$", blob.media_type or ""))


def is_executable(blob: Descriptor, label: str) -> bool:
    texts = filter(None, map(blob.annotation, _METADATA_KEYS))
    return any((parse(text.encode(), _Metadata, f"a file's metadata in {label}").mode or 0) & 0o100 for text in texts)


def file_paths(blobs: list[Descriptor], label: str) -> list[tuple[str, Descriptor]]:
    """Give a path to each blob that is a plain file."""
    found, unnamed = [], collections.defaultdict[str, list[Descriptor]](list)
    for blob in blobs:
        kind = (blob.media_type or "").removeprefix("application/vnd.")
        if is_archive(blob) or blob.media_type == KITFILE:
            continue
        if re.search(r"\+(gzip|zstd|encrypted)$", kind):
            raise Unsupported(f"{label} has a layer of the type {blob.media_type!r:.200}: pack it as a file or a tar")
        if path := next(filter(None, map(blob.annotation, _PATH_KEYS)), blob.name):
            found.append((_relative(path), blob))
        elif path := _DEFAULT_PATHS.get(kind) or kind.partition("ollama.image.")[2]:
            unnamed[path].append(blob)
        elif not is_document(blob.media_type):
            raise Damaged(f"{label} has a file with no path ({blob.digest:.19}): annotate it with {_PATH_KEYS[0]}")
    for path, group in unnamed.items():
        found += [(_numbered(path, number, len(group)), blob) for number, blob in enumerate(group, 1)]
    return found


def _relative(path: str) -> str:
    return posixpath.normpath(path).lstrip("/")


def _numbered(path: str, number: int, count: int) -> str:
    stem, suffix = posixpath.splitext(path)
    if path in _SHARDED and count > 1:
        return f"{stem}-{number:05}-of-{count:05}{suffix}"
    return path if number == 1 else f"{stem}-{number}{suffix}"


def kit_directories(config: bytes, archives: list[Descriptor], label: str, warn: Warn) -> list[str]:
    """Return the directory into which each archive of a ModelKit unpacks.

    That is the root, except in kits from before KitOps 0.5. Their Kitfile states no digests, and their archives hold
    only the last name of the path that it gives.
    """
    kit = parse(config, _Kitfile, f"the Kitfile of {label}")
    model = kit.model or _KitEntry()
    kinds = [(each.media_type or "").partition(".modelkit.")[2].partition(".")[0] for each in archives]
    if re.search(r":[\w.-]+$", model.path or "") and not model.digest and "model" not in kinds:
        raise Unsupported(
            f"{label} takes its weights from the ModelKit {model.path!r:.200}: `kit unpack` it, and index the folder"
        )
    for dataset in kit.datasets or []:
        if dataset.remote_path:
            warn(f"leaving out the data set {dataset.remote_path!r:.200}, which {label} lists but does not hold")
    datasets = [each for each in kit.datasets or [] if not each.remote_path]
    listed = {"model": [model], "modelpart": model.parts, "code": kit.code, "dataset": datasets, "docs": kit.docs}
    remaining = {kind: iter(entries or []) for kind, entries in listed.items()}
    entries = [next(remaining.get(kind, iter(())), _KitEntry()) for kind in kinds]
    directories = ["" if entry.digest else posixpath.dirname(_relative(entry.path or "")) for entry in entries]
    if any(".." in directory.split("/") or "\0" in directory for directory in directories):
        raise Damaged(f"the Kitfile of {label} has a path that is not inside it: pack it again")
    return directories
