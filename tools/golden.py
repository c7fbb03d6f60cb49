"""Makes golden stores: one with every kind of object and its source, or small ones with byte planes or a checkpoint.

    python -m tools.golden tests/golden/vN
    python -m tools.golden tests/golden/planes-vN
    python -m tools.golden tests/golden/checkpoint-vN

Make one for each new format version. Never make an old one again: it stands for the stores that users have.
"""

import base64
import gzip
import hashlib
import io
import json
import random
import struct
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from cache_tiers.digest import Digest, format_digest
from cache_tiers.stores.base import Store
from cache_tiers.stores.opener import open_store
from casfs.checkpoints.publish import Publisher
from indexer.format import checkpoints, names
from indexer.format.checkpoint_keys import read_keys
from indexer.format.metadata import image_key, load_index, load_locations
from indexer.format.profile_reads import Read
from indexer.gc import marks
from indexer.gc.collect import collect
from indexer.ingest.pipeline import index_source
from indexer.profiles.publish import add_reads, set_lineage
from indexer.sources.opener import SourceOptions, open_source

Member = tuple[str, bytes, dict[str, Any]]
"""A name, its data, and TarInfo's attributes."""

_LARGE = "".join(f"{number * number:x} {'casfs ' * (number % 97)}\n" for number in range(5000)).encode()
_LOWER: list[Member] = [
    ("etc", b"", {"type": tarfile.DIRTYPE, "mode": 0o750, "gid": 4}),
    ("etc/motd", b"hidden by the upper layer\n", {}),
    ("old/file", b"under an opaque directory\n", {}),
    ("deleted", b"under a whiteout\n", {}),
    ("lib/large", _LARGE, {}),
    ("lib/module.pyc", b"\xa7\r\r\n" + bytes(4) + b"timesize\xe3" + b"bytecode" * 20, {}),
    ("bin/tool", b"#!/bin/sh\n", {"mode": 0o4755, "uid": 70000, "pax_headers": {"SCHILY.xattr.user.note": "kept"}}),
    ("bin/same", b"", {"type": tarfile.LNKTYPE, "linkname": "bin/tool", "mode": 0o4755, "uid": 70000}),
    ("bin/link", b"", {"type": tarfile.SYMTYPE, "linkname": "tool"}),
    ("dev/null", b"", {"type": tarfile.CHRTYPE, "devmajor": 1, "devminor": 3}),
    ("dev/disk", b"", {"type": tarfile.BLKTYPE, "devmajor": 259, "devminor": 70000}),
    ("dev/pipe", b"", {"type": tarfile.FIFOTYPE}),
]
_UPPER: list[Member] = [
    ("etc/motd", b"hello\n", {"mtime": 1_700_000_000.5}),
    ("old/.wh..wh..opq", b"", {}),
    (".wh.deleted", b"", {}),
    ("empty", b"", {}),
    ("not-utf8-\udcff", b"bytes in, bytes out\n", {}),
]


def _tar(members: list[Member]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as tar:
        for name, data, attributes in members:
            info = tarfile.TarInfo(name)
            for key, value in {"size": len(data), "mtime": 1_600_000_000, **attributes}.items():
                setattr(info, key, value)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def _write_layout(layout: Path, *layers: list[Member]) -> str:
    def blob(kind: str, data: bytes) -> dict[str, object]:
        digest = hashlib.sha256(data).hexdigest()
        (layout / "blobs/sha256" / digest).write_bytes(data)
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    (layout / "blobs/sha256").mkdir(parents=True)
    tars = list(map(_tar, layers))
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(tar).hexdigest()}" for tar in tars]}
    config = {"architecture": "amd64", "os": "linux", "config": {"Cmd": ["/bin/tool"]}, "rootfs": rootfs}
    manifest = {
        "schemaVersion": 2,
        "config": blob("config.v1+json", json.dumps(config).encode()),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(tar, mtime=0)) for tar in tars],
    }
    index = {"schemaVersion": 2, "manifests": [blob("manifest.v1+json", json.dumps(manifest).encode())]}
    (layout / "index.json").write_text(json.dumps(index))
    (layout / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{layout}"


def _index_as(store: Store, source: str, name: str) -> Digest:
    with open_source(source, SourceOptions(all_platforms=True)) as opened:
        [digest] = index_source(store, opened, names.parse_image(name), warn=print)[0].values()
    return digest


def _add_profile_and_checkpoint(store: Store, digest: Digest, key: Path) -> None:
    index = load_index(store, digest)
    reads = [Read(b"/lib/large", 700_000, 10), Read(b"/etc/motd", 0, 6)]
    add_reads(store, index, load_locations(store, index), reads, ["/bin/tool"])
    set_lineage(store, "host:5000/golden", index)
    _add_checkpoint(store, digest, key)


def _add_checkpoint(store: Store, digest: Digest, key: Path) -> None:
    launch = checkpoints.Launch("runsc", ["/bin/tool"], {"A": "1"}, "/", "0:0", [("/data", "/data", True)], "")
    machine = checkpoints.Machine("release-1", "x86_64", ["sse2"], [], "")
    draft = checkpoints.Checkpoint(digest, "host:5000/golden:1", launch, machine, b"", 0, 1.7e9)
    key.write_text(f"# For the tests only.\n{base64.b64encode(b'not a secret'.ljust(32)).decode()}\n")
    with tempfile.TemporaryDirectory() as saved, marks.writing(store) as writer:
        Path(saved, "pages").write_bytes(b"memory" * 100)
        Path(saved, "copy").write_bytes(b"hello\n")
        publisher = Publisher(store, writer, read_keys(key))
        publisher.publish(publisher.store_folder(draft, Path(saved), print), {digest: [Read(b"/etc/motd", 0, 6)]})


def make_checkpoint(directory: Path) -> Digest:
    directory.mkdir(parents=True)
    store = open_store(str(directory / "store"))
    with tempfile.TemporaryDirectory() as scratch:
        digest = _index_as(store, _write_layout(Path(scratch), [("etc/motd", b"hello\n", {})]), "host:5000/golden:1")
    _add_checkpoint(store, digest, directory / "checkpoint.key")
    return digest


def make(directory: Path) -> Digest:
    directory.mkdir(parents=True)
    store = open_store(str(directory / "store"))
    digest = _index_as(store, _write_layout(directory / "source", _LOWER, _UPPER), "host:5000/golden:1")
    with tempfile.TemporaryDirectory() as scratch:
        _add_profile_and_checkpoint(store, digest, directory / "checkpoint.key")
        _index_as(store, _write_layout(Path(scratch, "dead"), [("garbage", b"marked by gc", {})]), "dead")
    names.remove_name(store, names.ImageRef("dead"))
    collect(store, grace=0)
    # What a killed indexer and a killed gc leave behind.
    store.put(marks.WRITERS + "0" * 32, marks.WRITER.encode(marks.Claims(1, [digest], [image_key(digest, "index")])))
    store.put(marks.COLLECTORS + "0" * 32, marks.COLLECTOR.encode({"began": 1.7e9}))
    return digest


def make_planes(directory: Path) -> Digest:
    dice = random.Random(0)
    numbers = [struct.pack("<f", dice.gauss(0, 0.02)) for _ in range(17_000)]
    files: list[Member] = [
        ("bf16", b"odd" + b"".join(number[2:] for number in numbers), {}),
        ("fp32", b"".join(numbers[:8500])[1:], {}),
        ("raw", dice.randbytes(100), {}),
        ("zstd", b"text " * 100, {}),
    ]
    directory.mkdir(parents=True)
    store = open_store(str(directory / "store"))
    with tempfile.TemporaryDirectory() as scratch:
        digest = _index_as(store, _write_layout(Path(scratch), files), "weights")
    index = load_index(store, digest)
    add_reads(store, index, load_locations(store, index), [Read(b"/bf16", 0, 10)], ["/bin/tool"])
    return digest


if __name__ == "__main__":
    target = Path(sys.argv[1])
    makers = {"planes": make_planes, "checkpoint": make_checkpoint}
    print(format_digest(makers.get(target.name.partition("-")[0], make)(target)))
