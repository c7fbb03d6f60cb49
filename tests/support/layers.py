"""Tar layers and OCI layouts from short descriptions.

    lower = layer(directory("etc"), file("etc/motd", "hello", mode=0o600), symlink("motd", "etc/motd"))
    source = oci_image(tmp_path / "img", lower, layer(whiteout("motd")))    # "oci:/.../img:latest"

Every entry takes TarInfo's attributes (mode, uid, gid, mtime) and `xattrs={"user.a": b"1"}`.
"""

import functools
import gzip
import hashlib
import io
import json
import platform
import posixpath
import shutil
import subprocess
import tarfile
from pathlib import Path

import zstandard
from isal import igzip

MTIME = 1_700_000_000
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
_REF_NAME = "org.opencontainers.image.ref.name"


def _entry(name, kind, data=b"", *, xattrs=None, **attributes):
    info = tarfile.TarInfo(name)
    for key, value in {"type": kind, "size": len(data), "mtime": MTIME, **attributes}.items():
        setattr(info, key, value)
    for key, value in (xattrs or {}).items():
        info.pax_headers[f"SCHILY.xattr.{key}"] = value.decode("utf-8", "surrogateescape")
    return info, data


def file(name, data=b"", **attributes):
    return _entry(name, tarfile.REGTYPE, data.encode() if isinstance(data, str) else data, **attributes)


def directory(name, mode=0o755, **attributes):
    return _entry(name, tarfile.DIRTYPE, mode=mode, **attributes)


def symlink(name, target, **attributes):
    return _entry(name, tarfile.SYMTYPE, linkname=target, mode=0o777, **attributes)


def hardlink(name, target, **attributes):
    return _entry(name, tarfile.LNKTYPE, linkname=target, **attributes)


def device(name, major, minor, block=False, **attributes):
    return _entry(name, tarfile.BLKTYPE if block else tarfile.CHRTYPE, devmajor=major, devminor=minor, **attributes)


def fifo(name, **attributes):
    return _entry(name, tarfile.FIFOTYPE, **attributes)


def whiteout(name):
    parent, base = posixpath.split(name)
    return file(posixpath.join(parent, f".wh.{base}"))


def opaque(name):
    return file(posixpath.join(name, ".wh..wh..opq"))


def layer(*entries, format=tarfile.PAX_FORMAT):
    """Return a plain tar of the entries, in the order given."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as tar:
        for info, data in entries:
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def _sha256(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def write_blob(layout, media_type, data):
    """Store bytes, or a JSON document, in an OCI layout and return its descriptor."""
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    digest = _sha256(data)
    path = Path(layout, "blobs", *digest.split(":"))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return {"mediaType": media_type, "digest": digest, "size": len(data)}


def _gzip(data):
    """zlib takes a second for the largest layers. Small ones keep it, as a check on the indexer, which uses ISA-L."""
    return (igzip if len(data) > 1 << 20 else gzip).compress(data, compresslevel=1, mtime=0)


def write_manifest(layout, *layers, config=None, compression="gzip", architecture=ARCHITECTURE):
    """Store an image without a tag. `config` holds Cmd, Env and so on; `compression` is gzip, zstd or None."""
    layer_type = "application/vnd.oci.image.layer.v1.tar" + (f"+{compression}" if compression else "")
    compress = {"gzip": _gzip, "zstd": zstandard.compress, None: bytes}[compression]
    document = {
        "architecture": architecture,
        "os": "linux",
        "config": config or {},
        "rootfs": {"type": "layers", "diff_ids": [_sha256(tar) for tar in layers]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": write_blob(layout, "application/vnd.oci.image.config.v1+json", document),
        "layers": [write_blob(layout, layer_type, compress(tar)) for tar in layers],
    }
    return write_blob(layout, manifest["mediaType"], manifest)


def write_tag(layout, tag, descriptor):
    """Point a tag at a descriptor, keeping the other tags, and return the source that `casfs index` takes."""
    index = Path(layout, "index.json")
    manifests = json.loads(index.read_text())["manifests"] if index.exists() else []
    manifests = [other for other in manifests if other["annotations"][_REF_NAME] != tag]
    manifests.append({**descriptor, "annotations": {_REF_NAME: tag}})
    index.write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
    Path(layout, "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{layout}:{tag}"


def oci_image(layout, *layers, tag="latest", **options):
    """Add an image to an OCI layout, new or not, and return its source. The options are `write_manifest`'s."""
    return write_tag(layout, tag, write_manifest(layout, *layers, **options))


@functools.cache
def busybox_layer():
    """A root file system that runs: Debian's static busybox, with the users root and app (1000)."""
    program = Path(shutil.which("busybox"))
    applets = subprocess.run([program, "--list"], capture_output=True, text=True, check=True).stdout.split()
    return layer(
        *map(directory, (".", "bin", "dev", "etc", "proc", "root", "sys")),
        directory("tmp", mode=0o1777),
        file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/tmp:/bin/sh\n"),
        file("etc/group", "root:x:0:\napp:x:1000:\n"),
        file("bin/busybox", program.read_bytes(), mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in applets if name != "busybox"),
    )


def busybox_image(layout, *layers, config=None, **options):
    """Like `oci_image`, with the layers on top of busybox."""
    config = {"Env": ["PATH=/bin"], "Cmd": ["sh"], **(config or {})}
    return oci_image(layout, busybox_layer(), *layers, config=config, **options)


def push(source, registry, name):
    """Copy an image into a plain-HTTP registry and return its reference there."""
    reference = f"{registry.address}/{name}"
    command = ["skopeo", "--insecure-policy", "copy", "-q", "--all", "--dest-tls-verify=false"]
    subprocess.run([*command, source, f"docker://{reference}"], check=True, timeout=60)
    return reference
