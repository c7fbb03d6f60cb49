"""Which files of an image go together, as far as their names tell. No I/O happens here."""

import itertools
import re
import stat
from collections import deque
from collections.abc import Iterable, Iterator

from indexer.format.index import FIRST, MODE, ROOT, Index
from indexer.format.large_files import content_at

_LIBRARY = re.compile(rb".*\.so(\.\w+)*")
_NOT_IMPORTED = {b"test", b"tests", b"site-packages", b"dist-packages"}
_SYSTEM_LIBRARIES = (b"/usr/lib/x86_64-linux-gnu", b"/usr/lib/aarch64-linux-gnu", b"/usr/lib64", b"/usr/lib")
_MORE_LIBRARIES = (b"/lib/x86_64-linux-gnu", b"/lib/aarch64-linux-gnu", b"/lib", b"/usr/local/lib")
_READ_BY_LIBC = (
    b"/etc/ld.so.cache",
    b"/etc/localtime",
    b"/usr/lib/locale/C.utf8/LC_CTYPE",
    *(place + b"/gconv/gconv-modules.cache" for place in _SYSTEM_LIBRARIES),
)
_PYTHON = re.compile(rb"python\d\.\d+")
_EXTENSION_MODULE = re.compile(rb".*\.(cpython-[^.]*|abi3)\.so")
_USUAL_EXTENSIONS = re.compile(rb"_(bz2|ctypes|hashlib|lzma|uuid)\..*so")
"""Those of Python's own that most programs import, if only through `random` or `shutil`, and that need a library."""
_MOST_FILES = 20_000
_MOST_NEIGHBOURS = 500
_MOST_GUESSES = 32


class Related:
    """Making one takes a pass over the index. Files are named by their file id, and directories by their inode."""

    def __init__(self, index: Index) -> None:
        self._index = index
        # A file's `first` is its content.
        inodes = enumerate(zip(index.inode_column(MODE), index.inode_column(FIRST), strict=True))
        self._inodes = {
            first: number
            for number, (mode, first) in inodes
            if stat.S_ISREG(mode) and (first or index.inode(number).size)
        }
        self._names: dict[int, dict[int, bytes]] = {}
        self._libraries: dict[bytes, int | None] = {}

    def describe(self, file_id: int) -> tuple[bytes, int, int]:
        """Return a file's name, mode and directory."""
        number = self._inodes.get(file_id, ROOT)
        inode = self._index.inode(number)
        return self._name(number), inode.mode, inode.parent

    def package_of(self, directory: int) -> int | None:
        """Return the top of the Python package, or of the standard library, that a directory belongs to."""
        if self._name(directory) == b"__pycache__":
            directory = self._index.inode(directory).parent
        top = None
        while directory != ROOT and self._name(directory) not in _NOT_IMPORTED:
            if self.has(directory, b"__init__.py") or self.has(directory, b"os.py"):
                top = directory
            directory = self._index.inode(directory).parent
        return top

    def modules(self, package: int, suffix: bytes) -> Iterator[int]:
        """Yield a package's files with this suffix and its extension modules, those nearest its top first."""
        index, pending, count = self._index, deque([package]), 0
        while pending and count < _MOST_FILES:
            for name, number in index.children(index.inode(pending.popleft())):
                count += 1
                if b"." not in name:
                    if name not in _NOT_IMPORTED and stat.S_ISDIR(index.inode(number).mode):
                        (pending.appendleft if name == b"__pycache__" else pending.append)(number)
                elif name.endswith((suffix, b".so")) and b".opt-" not in name:
                    file_id = index.content_of(index.inode(number))
                    if file_id is not None:
                        yield file_id

    def core_extensions(self, package: int) -> Iterator[int]:
        """Yield the extension modules that a package most likely loads at once: at its top, or in a private folder."""
        index = self._index
        if (own := index.lookup(index.inode(package), b"lib-dynload")) is not None:
            return self._files(number for name, number in self._entries(own) if _USUAL_EXTENSIONS.fullmatch(name))
        children = index.children(index.inode(package))
        private = [number for name, number in children if name.startswith(b"_") and not name.startswith(b"__")]
        entries = itertools.chain.from_iterable(map(self._entries, [package, *private]))
        return self._files(number for name, number in entries if _EXTENSION_MODULE.fullmatch(name))

    def bundled_libraries(self, package: int) -> Iterator[int]:
        """Yield the libraries that a wheel has brought for its extension modules, which need nearly all of them."""
        folder = self._index.find(self._path(package) + b".libs")
        return self._files(number for _, number in (() if folder is None else self._entries(folder)))

    def namesakes(self, name: bytes, above: int) -> Iterator[int]:
        """Yield the files of this name in the folders of `above`."""
        index = self._index
        folders = (inode for _, number in self._entries(above) if stat.S_ISDIR((inode := index.inode(number)).mode))
        return self._files(number for folder in folders if (number := index.lookup(folder, name)) is not None)

    def read_by_libc(self) -> Iterator[int]:
        """Yield the settings that almost any program reads as it starts."""
        return (file_id for path in _READ_BY_LIBC if (file_id := content_at(self._index, path)) is not None)

    def standard_library(self, name: bytes, directory: int) -> tuple[int, bytes] | None:
        """If this program is Python, return its library, and the suffix of the files that it will read there."""
        path = b"%s/lib/%s" % (self._path(self._index.inode(directory).parent), name)
        if not _PYTHON.fullmatch(name) or self._index.find(path + b"/os.py") is None:
            return None
        library = self._index.find(path) or ROOT
        return library, b".pyc" if self.has(library, b"__pycache__") else b".py"

    def read_by_site(self, library: int) -> Iterator[int]:
        """Yield the `.pth` files that a Python with this standard library runs, and the lone modules beside them."""
        own, version = self._path(library), self._name(library)
        for path in own + b"/site-packages", b"/usr/local/lib/%s/dist-packages" % version:
            if (site := self._index.find(path)) is not None:
                yield from self._files(number for name, number in self._entries(site) if name.endswith(b".pth"))
            if (modules := self._index.find(path + b"/__pycache__")) is not None:
                yield from self._files(number for _, number in self._entries(modules))

    def library(self, name: bytes, directory: int) -> int | None:
        """Return the library that a file in this directory most likely means by a name."""
        if not _LIBRARY.fullmatch(name):
            return None
        own = self._path(directory)
        places = [own, own + b"/lib", own.rpartition(b"/")[0] + b"/lib"]
        if package := self.package_of(directory):
            places += [self._path(package) + b".libs", self._path(package) + b"/lib"]  # Where wheels keep theirs.
        for place in (*places, *_SYSTEM_LIBRARIES, *_MORE_LIBRARIES):
            # A package's extension modules all name the same few libraries.
            if (path := b"%s/%s" % (place, name)) not in self._libraries:
                self._libraries[path] = content_at(self._index, path)
            if self._libraries[path] is not None:
                return self._libraries[path]
        return None

    def has(self, directory: int, name: bytes) -> bool:
        return self._index.lookup(self._index.inode(directory), name) is not None

    def _entries(self, number: int) -> Iterable[tuple[bytes, int]]:
        """Return the first entries of a directory. Anything else has none."""
        inode = self._index.inode(number)
        return itertools.islice(self._index.children(inode), _MOST_NEIGHBOURS) if stat.S_ISDIR(inode.mode) else ()

    def _files(self, numbers: Iterator[int]) -> Iterator[int]:
        found = (self._index.content_of(self._index.inode(number)) for number in numbers)
        return itertools.islice((file_id for file_id in found if file_id is not None), _MOST_GUESSES)

    def _name(self, number: int) -> bytes:
        parent = self._index.inode(number).parent
        if parent not in self._names:
            self._names[parent] = {child: name for name, child in self._index.children(self._index.inode(parent))}
        return self._names[parent].get(number, b"")

    def _path(self, number: int) -> bytes:
        names = []
        while number != ROOT:
            names.append(b"/" + self._name(number))
            number = self._index.inode(number).parent
        return b"".join(reversed(names))
