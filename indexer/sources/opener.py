"""Opens the source that the user typed. docs/sources.md lists the spellings."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path

from cache_tiers.errors import Error, NotFound, Unsupported
from indexer.sources.base import Source, SourceOptions
from indexer.sources.files import STANDARD_INPUT, Directory, Files, open_archive
from indexer.sources.folder import folder_source
from indexer.sources.links import CheckedLinks, FollowedLinks, Links
from indexer.sources.reference import match_reference, parse_reference
from indexer.sources.saved import DOCKER_LIST, LAYOUT_LIST, docker_source, layout_source

__all__ = ["SourceOptions", "open_source"]

_OTHER_TRANSPORTS = ("docker-daemon", "containers-storage")


@contextlib.contextmanager
def open_source(text: str, options: SourceOptions) -> Iterator[Source]:
    """Read a source's manifests and configs. Its layers can be read until the block ends, from any thread."""
    scheme, colon, rest = text.strip().partition(":")
    # `hf:latest` and `hf:5000/app` are references to an image and a registry that are named hf.
    on_hub = scheme == "hf" and match_reference(text.strip()) is None
    _check_options(options, on_hub, in_folder=scheme + colon == "path:")
    if on_hub:
        with _open_hub(rest.removeprefix("//"), options) as source:
            yield source
    elif not colon or scheme not in ("path", "oci", "oci-archive", "docker-archive"):
        with _open_registry(text.strip(), options) as source:
            yield source
    elif not rest:
        raise Error(f"{scheme}: needs a path after the colon")
    elif scheme == "path":
        yield _open_folder(os.path.expanduser(rest), options)
    else:
        path, tag = _split_tag(os.path.expanduser(rest))
        if scheme == "oci":
            yield _saved_source(_layout_directory(path), scheme, path, tag, options)
        else:
            with open_archive(path) as archive:
                yield _saved_source(archive, scheme, path, tag, options)


def _check_options(options: SourceOptions, on_hub: bool, in_folder: bool) -> None:
    if options.platform and options.all_platforms:
        raise Error("--platform and --all-platforms exclude each other: give one of them")
    if (options.include or options.exclude) and not on_hub:
        raise Error("--include and --exclude choose among the files of hf:ORG/NAME only: leave them out")
    if options.dereference and not in_folder:
        raise Error("--dereference follows the links of path:DIR only: leave it out")
    if on_hub and options.auth_file:
        raise Error("--auth-file is for registries: for a hub, set HF_TOKEN")


def _open_folder(path: str, options: SourceOptions) -> Source:
    if options.store and Path(options.store).is_relative_to(os.path.realpath(path)):
        raise Error(f"the store {options.store} lies inside {path}, and would index itself: give a --store outside it")
    if options.dereference is None:
        return folder_source(path, options.warn, CheckedLinks())
    return folder_source(path, options.warn, FollowedLinks(options.store) if options.dereference else Links())


def _open_hub(text: str, options: SourceOptions) -> contextlib.AbstractContextManager[Source]:
    if importlib.util.find_spec("huggingface_hub") is None:
        raise Unsupported("hf: needs the huggingface_hub package: install casfs with its `hf` extra")
    from indexer.sources.hub import open_hub

    return open_hub(text, options)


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
