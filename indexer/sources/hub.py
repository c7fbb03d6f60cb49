"""A model on the Hugging Face Hub as a source: the chosen files of one commit."""

import contextlib
import functools
import re
from collections.abc import Iterator

from huggingface_hub.utils import HFValidationError, filter_repo_objects, validate_repo_id

from cache_tiers.errors import Damaged, Error, NotFound
from indexer.format import platforms
from indexer.sources.base import Source, SourceImage, SourceOptions
from indexer.sources.file_list import FileListLayer, ListedFile
from indexer.sources.folder import CONFIG
from indexer.sources.hub_api import HubModel

_SPELLING = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?:@([^\s\0]{1,250}))?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_FILE_NAME = re.compile(r"^[^:]*\.[A-Za-z][A-Za-z0-9_]*$")


@contextlib.contextmanager
def open_hub(text: str, options: SourceOptions) -> Iterator[Source]:
    """`text` is `ORG/NAME[@REVISION]`."""
    if not (match := _SPELLING.fullmatch(text)):
        raise Error(f"{text[:200]!r} does not name a model: write hf:ORG/NAME or hf:ORG/NAME@REVISION")
    name, revision = match.groups()
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise Error(f"{name!r} is not a valid name on the hub: check it") from None
    with contextlib.closing(HubModel(name, revision, options)) as model:
        # Everything is asked of one commit, so that a push meanwhile cannot mix two.
        commit = model.commit()
        if not _COMMIT.fullmatch(commit.sha):
            raise Damaged(f"{model.host} names no commit for {name}: check HF_ENDPOINT")
        label, files = f"hf:{name}@{commit.sha[:12]}", model.files(commit)
        if options.name_after_pattern:
            _check_name(options.name_after_pattern, files, label)
        read = functools.partial(model.read, commit.sha)
        layer = FileListLayer(label, _select(files, options, label), read, "leave that out with --exclude")
        image = SourceImage(platforms.ANY, CONFIG, [layer], source=f"hf:{name}@{commit.sha}")
        yield Source(_default_name(name, revision), [image])


def _default_name(name: str, revision: str | None) -> str:
    """A revision that was asked for must not take the place of `latest`."""
    if revision is None:
        return name
    return f"{name}:{revision[:12] if _COMMIT.fullmatch(revision) else re.sub(r'[^A-Za-z0-9_.-]', '-', revision)}"


def _select(files: list[ListedFile], options: SourceOptions, label: str) -> list[ListedFile]:
    def matching(include: list[str] | None, exclude: list[str] | None = None) -> list[ListedFile]:
        return list(filter_repo_objects(files, allow_patterns=include, ignore_patterns=exclude, key=lambda f: f.path))

    if not files:
        raise NotFound(f"{label} has no files: check the name and the revision")
    for pattern in options.include:
        if not matching([pattern]):
            raise NotFound(f"--include {pattern!r} matches no file of {label}: a pattern must match the whole path")
    for pattern in options.exclude:
        if not matching([pattern]):
            options.warn(f"--exclude {pattern!r} matches no file of {label}")
    if not (chosen := matching(list(options.include) or None, list(options.exclude))):
        raise NotFound(f"--exclude leaves no file of {label}: exclude less")
    return chosen


def _check_name(name: str, files: list[ListedFile], label: str) -> None:
    """Refuse an image's name that looks like one more pattern, as in `--include config.json model.safetensors`."""
    in_model = any(f"/{name}/" in f"/{file.path}/" for file in files)
    if in_model or _FILE_NAME.search(name):
        raise Error(
            f"{name!r} would be the image's name, but looks like a file of {label}: repeat the option for each "
            "pattern and quote it, or else put the name before the option"
        )
