"""`casfs.FileSystem`: the images of a store as a read-only fsspec file system, `casfs://IMAGE:/PATH`."""

import contextlib
import datetime
import errno
import os
import stat
from typing import Any, NoReturn

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem, make_instance
from fsspec.utils import stringify_path

from cache_tiers.digest import Digest, format_digest
from cache_tiers.errors import NotFound
from cache_tiers.stores.base import NoStore
from casfs.api.catalog import open_image
from casfs.api.chunk_cache import ChunkCache
from casfs.api.opened_file import OpenedFile
from casfs.api.paths import failure, find
from casfs.api.reader import ImageReader
from casfs.api.seen_names import resolve_forward
from casfs.api.store import Place, Store, address_of
from indexer.format.index import Inode

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "link"}


class _NoImage(NotFound, FileNotFoundError):
    """fsspec and its users take only `FileNotFoundError` for an absent path."""


def split_path(path: str) -> tuple[str, str]:
    """Return the image and the path in it. No image's name has `:/`; without that, the name ends at the first slash."""
    path = path.removeprefix("casfs://")
    image, separator, inside = f"{path}/".partition(":/")
    if not separator:
        image, _, inside = path.partition("/")
    return image, "/".join(["", *filter(None, inside.split("/"))])


class FileSystem(AbstractFileSystem):  # type: ignore[misc]  # fsspec has no types.
    """A tag is looked up once for an instance and its pickled copies, so that all their reads are of one image."""

    protocol = "casfs"
    cachable = False  # With a cached instance, a notebook would never see a tag move.

    def __init__(
        self, store: Store | Place | None = None, *, platform: str | None = None, cache: bool = True, **options: Any
    ) -> None:
        super().__init__(**options)
        self._source = Store(address_of(store))
        self._platform = platform
        self._cache = ChunkCache(cache)
        self._readers: dict[str, ImageReader] = {}
        self._digests: dict[str, Digest] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """fsspec would pickle the arguments as they were given, and another process may have another default store."""
        options = {**self.storage_options, "store": self._source, "platform": self._platform}
        return make_instance, (type(self), (), options), {"_digests": dict(self._digests)}

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        return ":".join(split_path(stringify_path(path)))

    def _locate(self, path: str, *, follow: bool = True) -> tuple[ImageReader, Inode]:
        image, inside = split_path(stringify_path(path))
        if image not in self._readers:
            known = self._digests.get(image)
            wanted = f"{image.partition('@')[0]}@{format_digest(known)}" if known else image
            try:
                index = open_image(self._source._store, wanted, self._platform, resolve_forward)
            except NoStore:
                raise
            except NotFound as error:
                raise _NoImage(str(error)) from error
            reader = self._readers.setdefault(image, ImageReader(lambda: self._source._store, index, self._cache))
            self._digests[image] = reader.index.digest
        try:
            return self._readers[image], find(self._readers[image].index, inside, follow=follow)
        except OSError as error:
            raise failure(error.errno or errno.EIO, f"{image}:{inside}") from None

    def _locate_file(self, path: str) -> tuple[ImageReader, Inode]:
        reader, inode = self._locate(path)
        if stat.S_ISDIR(inode.mode):
            raise failure(errno.EISDIR, path)
        if not stat.S_ISREG(inode.mode):
            raise OSError(errno.EINVAL, "Not a regular file", path)
        return reader, inode

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return self._describe(self._strip_protocol(path), *self._locate(path, follow=False), listed=False)

    def modified(self, path: str) -> datetime.datetime:
        return datetime.datetime.fromtimestamp(self.info(path)["mtime"], datetime.UTC)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        path = self._strip_protocol(path)
        reader, inode = self._locate(path)
        if stat.S_ISDIR(inode.mode):
            children = ((os.fsdecode(name), reader.index.inode(each)) for name, each in reader.index.children(inode))
            found = [self._describe(f"{path}/{name}", reader, child, listed=True) for name, child in children]
        else:
            found = [self.info(path)]
        return found if detail else [each["name"] for each in found]

    def _describe(self, path: str, reader: ImageReader, inode: Inode, *, listed: bool) -> dict[str, Any]:
        """Describe a link as its target. In a listing, a link to a directory stays a link, so that walks end."""
        found: dict[str, Any] = {"name": path, "islink": stat.S_ISLNK(inode.mode)}
        if found["islink"]:
            found["destination"] = os.fsdecode(reader.index.target(inode))
            with contextlib.suppress(OSError):
                target = self._locate(path)[1]
                inode = inode if listed and stat.S_ISDIR(target.mode) else target
        if (content := reader.index.content_of(inode)) is not None:
            found["digest"] = format_digest(reader.index.content_digest(content))
        found |= {key: getattr(inode, key) for key in ("size", "mode", "uid", "gid")}
        return found | {
            "type": _TYPES.get(stat.S_IFMT(inode.mode), "other"),
            "mtime": inode.mtime + inode.mtime_nsec / 1e9,
        }

    def _type(self, path: str) -> str | None:
        """fsspec's own `exists` and `isfile` would take a store that is down for a file that is absent."""
        try:
            return str(self.info(path)["type"])
        except OSError:
            return None

    def exists(self, path: str, **_: Any) -> bool:
        return self._type(path) is not None

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        reader, inode = self._locate_file(path)
        return reader.read(inode, *slice(start, end).indices(inode.size)[:2])

    def _open(self, path: str, mode: str = "rb", **options: Any) -> AbstractBufferedFile:
        if mode != "rb":
            self._refuse(path)
        return OpenedFile(*self._locate_file(path), self, path, mode, **options)

    def _refuse(self, path: str, *_: Any, **__: Any) -> NoReturn:
        raise failure(errno.EROFS, path)

    mkdir = makedirs = rmdir = rm = rm_file = cp_file = mv = put_file = _refuse
