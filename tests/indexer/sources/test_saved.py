import gzip
import io
import json
import re
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from cache_tiers.errors import Damaged, Error, NotFound, Unsupported
from indexer.format.entries import Kind
from indexer.format.platforms import this_platform
from tests.indexer.sources.reading import (
    SourceOptions,
    describe,
    open_source,
    read_source,
    read_tar,
    run,
    skopeo_copy,
    with_data,
)
from tests.support.layers import (
    ARCHITECTURE,
    directory,
    file,
    layer,
    oci_image,
    whiteout,
    write_blob,
    write_manifest,
    write_tag,
)
from tools import servers

LOWER = layer(directory("etc"), file("etc/motd", "hello" * 1000))
UPPER = layer(whiteout("etc/motd"), file("new", "new"))
LAYERS = [LOWER, UPPER, LOWER]
EXPECTED = list(map(read_tar, LAYERS))
INDEX = "application/vnd.oci.image.index.v1+json"


@pytest.fixture
def layout(tmp_path):
    return tmp_path / "img"


@pytest.fixture
def image(layout):
    return oci_image(layout, *LAYERS, tag="v1")


def blob_path(layout, descriptor):
    return layout / "blobs" / descriptor["digest"].replace(":", "/")


def edit_manifest(layout, edit):
    descriptor = write_manifest(layout, LOWER)
    manifest = json.loads(blob_path(layout, descriptor).read_text())
    edit(manifest)
    return write_tag(layout, "edited", write_blob(layout, descriptor["mediaType"], manifest))


@pytest.mark.parametrize(
    ("options", "target", "name"),
    [
        ([], "oci-archive:{}/a.tar:v2", "a:v2"),
        ([], "docker-archive:{}/a.tar:docker.io/library/app:v2", "app:v2"),
        (["--dest-compress-format=zstd"], "oci:{}/z:r.example:5000/a/b:v2", "r.example:5000/a/b:v2"),
    ],
)
def test_what_skopeo_writes(image, tmp_path, options, target, name):
    target = target.format(tmp_path)
    skopeo_copy(*options, image, target)
    assert read_source(target) == EXPECTED
    assert describe(target) == describe(":".join(target.split(":")[:2])) == (name, [this_platform()])


def test_what_umoci_writes(tmp_path, layout):
    (tmp_path / "f").write_text("odd length")
    run("umoci", "init", "--layout", layout)
    run("umoci", "new", "--image", f"{layout}:a")
    assert read_source(f"oci:{layout}") == []
    run("umoci", "insert", "--image", f"{layout}:a", tmp_path / "f", "/d/f")
    run("umoci", "insert", "--image", f"{layout}:a", "--whiteout", "/d/f")
    assert [[(entry.kind, entry.path, data) for entry, data in found] for found in read_source(f"oci:{layout}")] == [
        [(Kind.FILE, b"d/f", b"odd length")],
        [(Kind.WHITEOUT, b"d/f", b"")],
    ]


@pytest.mark.root
def test_what_buildah_writes(tmp_path):
    buildah = ["buildah", "--root", tmp_path / "root", "--runroot", tmp_path / "run", "--storage-driver", "vfs"]
    (tmp_path / "f").write_text("built")
    container = run(*buildah, "from", "scratch").decode().strip()
    run(*buildah, "copy", "-q", "--chown", "7:8", container, tmp_path / "f", "/f")
    for format, target in [("oci", f"oci-archive:{tmp_path}/o.tar"), ("docker", f"docker-archive:{tmp_path}/d.tar")]:
        run(*buildah, "commit", "-q", "--format", format, container, target)
        (((entry, data),),) = read_source(target)
        assert (entry.path, entry.uid, entry.gid, data) == (b"f", 7, 8, b"built")


def test_estargz_as_ctr_remote_writes_it(layout, short_path):
    oci_image(layout, LOWER, tag="localhost/app:1")
    run("tar", "-cf", short_path / "a.tar", "-C", layout, ".")
    with servers.containerd(short_path / "containerd") as containerd:
        containerd.ctr("image", "import", "--no-unpack", short_path / "a.tar")
        containerd.ctr(
            "image", "convert", "--estargz", "--oci", "localhost/app:1", "localhost/app:2", program="ctr-remote"
        )
        containerd.ctr("image", "export", short_path / "b.tar", "localhost/app:2")
    for scheme in ("oci-archive", "docker-archive"):
        ((landmark, *files, contents),) = read_source(f"{scheme}:{short_path}/b.tar")
        assert (landmark[0].path, files, contents[0].path) == (
            b".no.prefetch.landmark",
            EXPECTED[0],
            b"stargz.index.json",
        )
        assert describe(f"{scheme}:{short_path}/b.tar")[0] == "localhost/app:2"


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("piped", [False, True])
def test_archives_compressed_or_piped(image, tmp_path, monkeypatch, compress, piped):
    path = tmp_path / "a.tar"
    skopeo_copy(image, f"docker-archive:{path}")
    path.write_bytes(compress(path.read_bytes()))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    with (
        open_source(f"docker-archive:{'-' if piped else path}", SourceOptions()) as source,
        ThreadPoolExecutor() as pool,
    ):
        layers = source.images[0].layers
        assert list(pool.map(lambda each: with_data(each.entries(lambda count: None)), layers)) == EXPECTED
        assert [each.blob_digest for each in layers] == [each.diff_id for each in layers]
        assert source.default_name == (None if piped else "a")


def test_the_older_docker_layout_links_repeated_layers(image, tmp_path):
    skopeo_copy(image, f"docker-archive:{tmp_path}/a.tar")
    with tarfile.open(tmp_path / "a.tar") as old, tarfile.open(tmp_path / "b.tar", "w") as new:
        (saved,) = json.load(old.extractfile("manifest.json"))
        links = {member.linkname.removeprefix("../"): member.name for member in old if member.issym()}
        saved["Layers"] = [links[name] for name in saved["Layers"]]
        for member in old:
            new.addfile(member, old.extractfile(member) if member.isfile() else None)
        info, data = file("manifest.json", json.dumps([saved]))
        new.addfile(info, io.BytesIO(data))
    assert read_source(f"docker-archive:{tmp_path}/b.tar") == EXPECTED


def test_the_newer_docker_layout(layout, tmp_path):
    saved = []
    for tag, layers in [("app:1", LAYERS), ("app:2", [UPPER])]:
        descriptor = write_manifest(layout, *layers)
        write_tag(layout, tag, descriptor)
        manifest = json.loads(blob_path(layout, descriptor).read_text())
        config, *blobs = (
            str(blob_path(layout, d).relative_to(layout)) for d in [manifest["config"], *manifest["layers"]]
        )
        saved.append({"Config": config, "RepoTags": [tag], "Layers": blobs})
    (layout / "manifest.json").write_text(json.dumps(saved))
    run("tar", "-cf", tmp_path / "a.tar", "-C", layout, ".")
    source = f"docker-archive:{tmp_path}/a.tar"
    assert read_source(f"{source}:app:1") == read_source(f"{source}:app:1", all_platforms=True) == EXPECTED
    with pytest.raises(Error, match=r"several images.*app:1, app:2"):
        read_source(source)


def test_several_docker_images_without_names_are_refused(layout, tmp_path):
    saved = []
    for each in LOWER, UPPER:
        manifest = json.loads(blob_path(layout, write_manifest(layout, each)).read_text())
        config, blob = (
            str(blob_path(layout, d).relative_to(layout)) for d in [manifest["config"], *manifest["layers"]]
        )
        saved.append({"Config": config, "RepoTags": None, "Layers": [blob]})
    (layout / "manifest.json").write_text(json.dumps(saved))
    run("tar", "-cf", tmp_path / "a.tar", "-C", layout, ".")
    with pytest.raises(Error, match="several images that no name tells apart"):
        describe(f"docker-archive:{tmp_path}/a.tar")


def test_tags(image, layout):
    assert describe(image)[0] == describe(f"oci:{layout}/")[0] == "img:v1"
    oci_image(layout, UPPER, tag="v2")
    assert read_source(image) == EXPECTED
    with pytest.raises(Error, match=r"several images.*v1, v2"):
        describe(f"oci:{layout}")
    with pytest.raises(NotFound, match=r"no image named 'v3'.*v1, v2"):
        describe(f"oci:{layout}:v3")


def write_list(layout, *architectures):
    manifests = [
        write_manifest(layout, layer(file(name)), architecture=name)
        | {"platform": {"os": "linux", "architecture": name}}
        for name in architectures
    ]
    attestation = write_manifest(layout, b"{}") | {"platform": {"os": "unknown", "architecture": "unknown"}}
    listed = write_blob(layout, INDEX, {"schemaVersion": 2, "manifests": [attestation, *manifests]})
    return write_tag(layout, "multi", listed), manifests


def test_platforms(layout):
    source, manifests = write_list(layout, "s390x", ARCHITECTURE)
    assert describe(source)[1] == [this_platform()]
    assert describe(source, all_platforms=True)[1] == ["linux/s390x", this_platform()]
    assert read_source(source, platform="s390x")[0][0][0].path == b"s390x"
    with pytest.raises(NotFound, match="no image for linux/riscv64: give --platform one of linux/s390x, linux/"):
        describe(source, platform="linux/riscv64")
    blob_path(layout, manifests[0]).unlink()
    warnings = []
    assert describe(source, all_platforms=True, warn=warnings.append)[1] == [this_platform()]
    assert "skipping linux/s390x" in warnings[0]


def test_the_only_platform_is_taken_with_a_warning(layout):
    warnings = []
    assert describe(write_list(layout, "s390x")[0], warn=warnings.append)[1] == ["linux/s390x"]
    assert "is for linux/s390x" in warnings[0]


def test_a_layer_is_not_opened_until_it_is_read(layout):
    source = edit_manifest(layout, lambda manifest: blob_path(layout, manifest["layers"][0]).unlink())
    assert describe(source)[0] == "img:edited"
    with pytest.raises(NotFound, match="lacks the file"):
        read_source(source)


@pytest.mark.parametrize(
    ("edit", "kind", "message"),
    [
        (lambda m: m["layers"][0].update(digest="sha256:../../x"), Damaged, "malformed digest"),
        (lambda m: m["layers"][0].update(digest="sha512:" + "0" * 128), Unsupported, "sha512"),
        (lambda m: m["layers"][0].update(mediaType="tar+gzip+encrypted"), Unsupported, "encrypted"),
        (lambda m: m["layers"][0].update(mediaType="application/wasm"), Unsupported, "no container"),
        (lambda m: m.update(layers=[]), Damaged, "0 layers but its config lists 1"),
        (lambda m: m.update(layers=m["layers"] * 1001), Unsupported, "1,000 layers"),
        (lambda m: m.update(layers="none"), Damaged, "not valid"),
        (lambda m: m.update(schemaVersion=1), Unsupported, "schema 1"),
        (lambda m: m.update(padding=" " * (4 << 20)), Unsupported, "bytes in a manifest"),
        (
            lambda m: m["config"].update(mediaType="application/vnd.cncf.helm.config.v1+json"),
            Unsupported,
            "no container",
        ),
    ],
)
def test_bad_manifests(layout, edit, kind, message):
    with pytest.raises(kind, match=message):
        describe(edit_manifest(layout, edit))


def test_every_document_is_read_as_go_reads_it(layout, tmp_path):
    tar = write_blob(layout, None, LOWER)
    rootfs = {"Type": "layers", "Diff_IDs": [tar["digest"]]}
    config = write_blob(layout, None, {"OS": "linux", "Architecture": "s390x", "Variant": None, "RootFS": rootfs})
    layers = [{"Digest": tar["digest"], "SIZE": tar["size"], "annotations": {"a": None}}]
    manifest = write_blob(layout, None, {"schemaVersion": None, "Config": config, "layers": [], "Layers": layers})
    (layout / "index.json").write_text(json.dumps({"Manifests": [manifest]}))
    paths = [str(blob_path(layout, each).relative_to(layout)) for each in (config, tar)]
    (layout / "manifest.json").write_text(json.dumps([{"config": paths[0], "layers": paths[1:], "repotags": ["a:1"]}]))
    run("tar", "-cf", tmp_path / "a.tar", "-C", layout, ".")
    for source, name in (f"oci:{layout}", "img"), (f"docker-archive:{tmp_path}/a.tar", "a:1"):
        assert describe(source) == (name, ["linux/s390x"])
        assert read_source(source) == [read_tar(LOWER)]


def with_other_blobs(layout, others):
    """`others` are a place among the layers, a media type, and whether the config has a diff ID for the blob."""
    descriptor = write_manifest(layout, *LAYERS)
    manifest = json.loads(blob_path(layout, descriptor).read_text())
    config = json.loads(blob_path(layout, manifest["config"]).read_text())
    pairs = list(zip(manifest["layers"], config["rootfs"]["diff_ids"], strict=True))
    for place, media_type, listed in others:
        blob = write_blob(layout, media_type, {"place": place})
        pairs.insert(place, (blob, listed and blob["digest"]))
    config["rootfs"]["diff_ids"] = [diff_id for _, diff_id in pairs if diff_id]
    manifest["config"] = write_blob(layout, manifest["config"]["mediaType"], config)
    manifest["layers"] = [blob for blob, _ in pairs]
    paths = [str(blob_path(layout, each).relative_to(layout)) for each in [manifest["config"], *manifest["layers"]]]
    (layout / "manifest.json").write_text(json.dumps([{"Config": paths[0], "Layers": paths[1:]}]))
    return write_tag(layout, "v1", write_blob(layout, descriptor["mediaType"], manifest))


@pytest.mark.parametrize(
    "others",
    [
        [(3, "application/spdx+json", False)],
        [(0, "application/vnd.in-toto+json", True)],
        [(1, "application/vnd.cyclonedx+json", True), (3, "text/plain", False)],
        [(1, "application/octet-stream", False)],
    ],
)
def test_blobs_that_are_not_layers_are_passed_over(layout, tmp_path, others):
    assert read_source(with_other_blobs(layout, others)) == EXPECTED
    run("tar", "-cf", tmp_path / "a.tar", "-C", layout, ".")
    assert read_source(f"docker-archive:{tmp_path}/a.tar") == EXPECTED


@pytest.mark.parametrize(
    "media_type",
    [
        "application/vnd.erofs.layer.v1",
        "application/vnd.erofs.layer.v1+zstd",
        "application/vnd.oci.image.layer.v1.erofs",
        "application/vnd.stacker.image.layer.squashfs+zstd+verity",
        "application/x-some-later-format",
    ],
)
@pytest.mark.parametrize("sbom", [[], [(4, "application/spdx+json", False)]])
def test_a_layer_of_another_format_is_refused_by_name(layout, media_type, sbom):
    with pytest.raises(Unsupported, match=re.escape(f"a layer of the type '{media_type}'")):
        describe(with_other_blobs(layout, [(1, media_type, True), *sbom]))


def write_artifact(layout, media_type, **fields):
    descriptor = write_manifest(layout, b"{}", compression=None)
    manifest = json.loads(blob_path(layout, descriptor).read_text()) | fields
    manifest["layers"][0]["mediaType"] = media_type
    return write_blob(layout, descriptor["mediaType"], manifest)


@pytest.mark.parametrize("named", [True, False])
def test_what_is_attached_to_a_layouts_one_image_is_passed_over(layout, image, named):
    (own,) = json.loads((layout / "index.json").read_text())["manifests"]
    signature = write_artifact(layout, "application/vnd.dev.cosign.simplesigning.v1+json")
    referrer = write_artifact(layout, "application/octet-stream", subject=own)
    others = [signature, referrer, write_blob(layout, INDEX, {"manifests": [referrer]})]
    if named:
        others = [each | {"annotations": {"org.opencontainers.image.ref.name": "sha256-0.sig"}} for each in others]
    (layout / "index.json").write_text(json.dumps({"manifests": [*others, own]}))
    assert read_source(f"oci:{layout}") == EXPECTED
    assert describe(f"oci:{layout}")[0] == "img:v1"


def test_an_image_for_the_platform_unknown_serves_every_platform(layout):
    unknown = {"os": "unknown", "architecture": "unknown"}
    descriptor = write_manifest(layout, LOWER)
    manifest = json.loads(blob_path(layout, descriptor).read_text())
    config = json.loads(blob_path(layout, manifest["config"]).read_text()) | unknown
    manifest["config"] = write_blob(layout, manifest["config"]["mediaType"], config)
    plain = write_blob(layout, descriptor["mediaType"], manifest)
    labelled = plain | {"platform": unknown}
    attestation = write_artifact(layout, "application/vnd.in-toto+json") | {"platform": unknown}
    for top in plain, labelled, write_blob(layout, INDEX, {"manifests": [attestation, labelled]}):
        source = write_tag(layout, "v1", top)
        assert describe(source)[1] == describe(f"oci:{layout}")[1] == ["any"]
        assert read_source(source) == [read_tar(LOWER)]


@pytest.mark.parametrize("media_type", [None, "application/x-tar", "application/octet-stream"])
def test_a_layer_with_a_loose_type_is_kept(layout, media_type):
    source = edit_manifest(layout, lambda manifest: manifest["layers"][0].update(mediaType=media_type))
    assert read_source(source) == [read_tar(LOWER)]


def test_a_changed_config_is_noticed(layout):
    source = edit_manifest(layout, lambda manifest: blob_path(layout, manifest["config"]).write_text("{}"))
    with pytest.raises(Damaged, match=r"config .* does not match its digest"):
        describe(source)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("oci:", "needs a path"),
        ("oci:{}/missing:v1", "no folder"),
        ("oci:{}", "use path:"),
        ("oci:{}/layer.tar", "use oci-archive:"),
        ("docker-archive:{}/missing.tar", "No such file"),
        ("docker-archive:{}", "Is a directory"),
        ("docker-archive:{}/layer.tar", "not a saved image"),
        ("oci-archive:{}/text", "not a valid tar"),
        ("{}/layer.tar", "use docker-archive:"),
        ("docker-daemon:app:1", "docker save"),
        ("https://localhost/app", "not a URL"),
    ],
)
def test_mistaken_sources(tmp_path, text, message):
    (tmp_path / "layer.tar").write_bytes(LOWER)
    (tmp_path / "text").write_text("hello")
    with pytest.raises(Error, match=message):
        describe(text.format(tmp_path))


def test_standard_input_that_is_closed(monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(Error, match="nothing is piped in"):
        describe("docker-archive:-")
