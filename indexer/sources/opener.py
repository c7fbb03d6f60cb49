"""From what the user typed to a source. docs/sources.md lists the spellings."""

import contextlib
import os
import re
from collections.abc import Iterator

from cache_tiers.errors import Error, NotFound
from indexer.sources.base import Source
from indexer.sources.files import STANDARD_INPUT, Directory, Files, open_archive
from indexer.sources.folder import folder_source
from indexer.sources.options import SourceOptions
from indexer.sources.reference import match_reference, parse_reference
from indexer.sources.saved import DOCKER_LIST, LAYOUT_LIST, docker_source, layout_source

__all__ = ["SourceOptions", "open_source"]

_OTHER_TRANSPORTS = ("docker-daemon", "containers-storage")


@contextlib.contextmanager
def open_source(text: str, options: SourceOptions) -> Iterator[Source]:
    """Read a source's manifests and configs. Its layers can be read until the block ends, from any thread."""
    if options.platform and options.all_platforms:
        raise Error("--platform and --all-platforms exclude each other: give one of them")
    scheme, colon, rest = text.strip().partition(":")
    if not colon or scheme not in ("path", "oci", "oci-archive", "docker-archive"):
        with _open_registry(text.strip(), options) as source:
            yield source
    elif not rest:
        raise Error(f"{scheme}: needs a path after the colon")
    elif scheme == "path":
        yield folder_source(os.path.expanduser(rest), options.warn)
    else:
        path, tag = _split_tag(os.path.expanduser(rest))
        if scheme == "oci":
            yield _saved_source(_layout_directory(path), scheme, path, tag, options)
        else:
            with open_archive(path) as archive:
                yield _saved_source(archive, scheme, path, tag, options)


def _split_tag(text: str) -> tuple[str, str | None]:
    """Both a path and a name may have colons, so the path is the longest start that exists."""
    parts = text.split(":")
    lengths = range(len(parts), 1, -1)
    length = next((length for length in lengths if os.path.exists(":".join(parts[:length]))), 1)
    return ":".join(parts[:length]), ":".join(parts[length:]) or None


def _layout_directory(path: str) -> Directory:
    if os.path.isfile(path):
        raise Error(f"{path} is a file, not an OCI layout: for an archive, use oci-archive:{path}")
    if not os.path.isdir(path):
        raise NotFound(f"there is no folder {path}: give oci: the folder of an OCI layout")
    return Directory(path)


def _saved_source(files: Files, scheme: str, path: str, tag: str | None, options: SourceOptions) -> Source:
    stem = re.sub(r"\.(tar(\.gz|\.zst)?|tgz)$", "", os.path.basename(os.path.abspath(path)))
    name = None if path in STANDARD_INPUT or path.startswith("/dev/fd/") else stem or None
    # Where an archive has both lists, only the layout's covers every platform.
    prefers_docker = scheme == "docker-archive" and not (options.platform or options.all_platforms)
    if scheme != "oci" and files.has(DOCKER_LIST) and (prefers_docker or not files.has(LAYOUT_LIST)):
        return docker_source(files, tag, name, options)
    if files.has(LAYOUT_LIST):
        return layout_source(files, tag, name, options)
    if scheme == "oci":
        raise NotFound(f"{path} is not an OCI layout, as it has no {LAYOUT_LIST}: for a plain folder, use path:{path}")
    raise NotFound(
        f"{files.label} is not a saved image, as it has no {DOCKER_LIST} or {LAYOUT_LIST}: write it with `docker save`"
    )


def _open_registry(text: str, options: SourceOptions) -> contextlib.AbstractContextManager[Source]:
    from indexer.sources.registry import open_registry  # Importing requests takes a tenth of a second.

    if text.partition(":")[0] in _OTHER_TRANSPORTS:
        raise Error("casfs cannot read a local engine's images: use `docker save IMAGE | casfs index docker-archive:-`")
    if text.startswith(("http://", "https://")):
        raise Error("an image reference is not a URL: leave out http:// or https://, and for HTTP add --plain-http")
    if os.path.exists(text) and (match_reference(text) is None or text.endswith((".tar", ".tar.gz", ".tgz"))):
        schemes = f"oci:{text} or path:{text}" if os.path.isdir(text) else f"docker-archive:{text}"
        raise Error(f"{text} is a local path, not an image reference: use {schemes}")
    return open_registry(parse_reference(text.removeprefix("docker://")), options)
