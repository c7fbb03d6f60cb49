"""The manifests follow each format's specification, and where that is silent, what its own tool writes."""

import gzip
import json
import stat
from pathlib import Path

import pytest
import requests
import zstandard

import casfs
from tests.support.hub import MODEL, mock_hub
from tests.support.indexing import MIB, noise
from tests.support.layers import file, hardlink, layer, write_blob, write_tag

OCI = "application/vnd.oci.image.manifest.v1+json"
DOCKER = "application/vnd.docker.distribution.manifest.v2+json"
MODELPACK = "cncf.model.config.v1+json"
KIT = "kitops.modelkit.config.v1+json"
OLLAMA = "docker.container.image.v1+json"
WEIGHTS = noise(MIB)
TAR = layer(file("inner", "stays packed"))


def blob(kind, data, path=None, **fields):
    return kind, data, ({"annotations": {"org.cncf.model.filepath": path}} if path else {}) | fields


def artifact(layout, config_type, *blobs, config=None):
    """Return the manifest's descriptor."""
    manifest = {
        "schemaVersion": 2,
        "mediaType": DOCKER if config_type == OLLAMA else OCI,
        "config": write_blob(layout, f"application/vnd.{config_type}", config or {}),
        "layers": [write_blob(layout, f"application/vnd.{kind}", data) | fields for kind, data, fields in blobs],
    }
    marked = {"artifactType": "application/vnd.cncf.model.manifest.v1+json"} if config_type == MODELPACK else {}
    return write_blob(layout, manifest["mediaType"], manifest | marked) | marked


def indexed(tmp_path, *parts, **options):
    store = casfs.Store(tmp_path / "store")
    return store.index(write_tag(tmp_path / "layout", "1", artifact(tmp_path / "layout", *parts, **options)), "model")


def files_of(tmp_path, image="model"):
    files = casfs.FileSystem(tmp_path / "store", cache=False)
    return {path.removeprefix(f"{image}:/"): files.cat_file(path) for path in files.find(f"{image}:/")}


FORMATS = {
    "ModelPack": (
        MODELPACK,
        {"modelfs": {"type": "layers", "diffIds": []}},
        [
            blob("cncf.model.weight.v1.raw", WEIGHTS, "unet/model.safetensors"),
            blob("cncf.model.weight.config.v1.raw", b"{}", "./config.json"),
            blob("cncf.model.dataset.v1.raw", TAR, "data.tar"),
            blob("cncf.model.dataset.v1.raw", gzip.compress(TAR, mtime=0), "data.tar.gz"),
            blob("cncf.model.code.v1.raw", b"", "__init__.py"),
            blob("cncf.model.code.v1.tar", layer(file("src/run.py", "run")), "src/run.py"),
            blob("cncf.model.doc.v1.tar+gzip", gzip.compress(layer(file("README.md", "read")))),
            blob("cncf.model.weight.v1.tar+zstd", zstandard.compress(layer(file("unet/more", "more")))),
            blob(KIT, b"{}"),
        ],
        {
            "unet/model.safetensors": WEIGHTS,
            "config.json": b"{}",
            "data.tar": TAR,
            "data.tar.gz": gzip.compress(TAR, mtime=0),
            "__init__.py": b"",
            "src/run.py": b"run",
            "README.md": b"read",
            "unet/more": b"more",
        },
    ),
    "ModelPack under its first name": (
        "cnai.model.config.v1+json",
        {},
        [blob("cnai.model.weight.v1", WEIGHTS, annotations={"org.cnai.model.filepath": "w.bin"})],
        {"w.bin": WEIGHTS},
    ),
    "KitOps": (
        KIT,
        {"model": {"path": "models/w.bin", "digest": "sha256:1"}, "code": [{"path": "a/src", "digest": "sha256:2"}]},
        [
            blob("kitops.modelkit.model.v1.tar", layer(file("models/w.bin", WEIGHTS))),
            blob("kitops.modelkit.code.v1.tar+gzip", gzip.compress(layer(file("a/src/run.py", "run")))),
        ],
        {"models/w.bin": WEIGHTS, "a/src/run.py": b"run"},
    ),
    "KitOps before 0.5": (
        KIT,
        {"model": {"path": "./models/w.bin"}, "code": [{"path": "a/src/"}, {"path": "b/src"}]},
        [
            blob("kitops.modelkit.model.v1.tar+gzip", gzip.compress(layer(file("w.bin", WEIGHTS)))),
            *[blob("kitops.modelkit.code.v1.tar", layer(file("src/x", "x"), hardlink("src/y", "src/x")))] * 2,
        ],
        {"models/w.bin": WEIGHTS, **dict.fromkeys(["a/src/x", "a/src/y", "b/src/x", "b/src/y"], b"x")},
    ),
    "Docker, with no paths": (
        "docker.ai.model.config.v0.1+json",
        {"config": {"format": "safetensors"}},
        [
            blob("docker.ai.safetensors", WEIGHTS),
            blob("docker.ai.safetensors", b"second"),
            blob("docker.ai.vllm.config.tar", layer(file("config.json", "{}"))),
            blob("docker.ai.license", b"MIT"),
            blob("docker.ai.license", b"BSD"),
        ],
        {
            "model-00001-of-00002.safetensors": WEIGHTS,
            "model-00002-of-00002.safetensors": b"second",
            "config.json": b"{}",
            "LICENSE": b"MIT",
            "LICENSE-2": b"BSD",
        },
    ),
    "Docker, with paths": (
        "docker.ai.model.config.v0.2+json",
        {},
        [blob("docker.ai.gguf.v3", WEIGHTS, "q4.gguf"), blob("docker.ai.model.file", b"{}", "vae/config.json")],
        {"q4.gguf": WEIGHTS, "vae/config.json": b"{}"},
    ),
    "Ollama": (
        OLLAMA,
        {"model_format": "gguf", "architecture": "amd64", "os": "linux", "rootfs": {"diff_ids": []}},
        [
            blob("ollama.image.model", WEIGHTS),
            blob("ollama.image.template", b"{{ .Prompt }}"),
            blob("ollama.image.params", b"{}"),
            blob("ollama.image.tensor", b"tensor", name="vae/norm.weight"),
        ],
        {"model.gguf": WEIGHTS, "template": b"{{ .Prompt }}", "params.json": b"{}", "vae/norm.weight": b"tensor"},
    ),
}


def push(layout, descriptor, registry, name):
    """skopeo would change Ollama's manifest, so this speaks the protocol itself."""
    base = f"http://{registry.address}/v2/{name}"
    for path in Path(layout, "blobs/sha256").iterdir():
        upload = requests.post(f"{base}/blobs/uploads/").headers["Location"]
        requests.put(f"{upload}&digest=sha256:{path.name}", path.read_bytes()).raise_for_status()
    manifest = Path(layout, "blobs", *descriptor["digest"].split(":")).read_bytes()
    requests.put(f"{base}/manifests/1", manifest, headers={"Content-Type": descriptor["mediaType"]}).raise_for_status()
    return f"{registry.address}/{name}:1"


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_indexes_as_a_model_from_a_registry_and_a_layout(name, registry, tmp_path):
    config_type, config, blobs, files = FORMATS[name]
    descriptor = artifact(tmp_path / "layout", config_type, *blobs, config=config)
    reference = push(tmp_path / "layout", descriptor, registry, f"models/{list(FORMATS).index(name)}")
    first = casfs.Store(tmp_path / "store").index(reference, "model")
    assert files_of(tmp_path) == files
    assert list(first["platforms"]) == ["any"]
    again = indexed(tmp_path, config_type, *blobs, config=config)
    assert (again["digest"], again["bytes_read"]) == (first["digest"], 0)


def test_a_file_that_the_store_has_is_not_read_again_under_any_path(tmp_path, monkeypatch):
    with mock_hub({"model.safetensors": WEIGHTS}) as hub:
        hub.become_default(monkeypatch, tmp_path)
        casfs.Store(tmp_path / "store").index(f"hf:{MODEL}", "from-hub")
    for version in b"1", b"2":
        readme = layer(file("README.md", version))
        blobs = [blob("cncf.model.doc.v1.tar", readme), blob("cncf.model.weight.v1.raw", WEIGHTS, f"v{version[0]}")]
        assert indexed(tmp_path, MODELPACK, *blobs)["bytes_read"] == len(readme)
        assert files_of(tmp_path) == {"README.md": version, f"v{version[0]}": WEIGHTS}


def test_anyone_may_read_a_plain_file_and_run_one_that_its_owner_may(tmp_path):
    def with_mode(path, mode):
        annotations = {"org.cncf.model.filepath": path, "org.cncf.model.file.metadata+json": json.dumps({"mode": mode})}
        return blob("cncf.model.code.v1.raw", b"#!", annotations=annotations)

    indexed(tmp_path, MODELPACK, with_mode("a", 0o600), with_mode("b", 0o4700))
    listed = casfs.FileSystem(tmp_path / "store").ls("model:/")
    assert [stat.S_IMODE(each["mode"]) for each in listed] == [0o644, 0o755]


@pytest.mark.parametrize(
    ("blobs", "message"),
    [
        ([blob("cncf.model.weight.v1.raw", b"a", "a/../../b")], "not a path inside it"),
        ([blob("cncf.model.weight.v1.raw", b"a")], "a file with no path"),
        ([blob("cncf.model.weight.v1.raw", b"a", "w"), blob("cncf.model.doc.v1.raw", b"b", "w")], "clashes"),
        ([blob("cncf.model.weight.v1.raw+zstd", b"a", "w")], "pack it as a file or a tar"),
        ([blob("cncf.model.weight.v1.raw", b"a", "w", size=2)], "does not match the size and hash"),
        ([blob("cncf.model.weight.v1.raw", b"a", "w", digest="sha256:../x")], "malformed digest"),
        ([blob("cncf.model.weight.v1.tar", noise(2000))], "the archive sha256:"),
    ],
)
def test_a_wrong_artifact_is_refused(tmp_path, blobs, message):
    with pytest.raises(casfs.Error, match=message):
        indexed(tmp_path, MODELPACK, *blobs)


@pytest.mark.parametrize("kind", ["raw", "tar"])
def test_a_blob_with_other_bytes_is_refused(tmp_path, kind):
    descriptor = artifact(tmp_path / "layout", MODELPACK, blob(f"cncf.model.weight.v1.{kind}", TAR, "w"))
    [path] = [each for each in tmp_path.glob("layout/blobs/*/*") if each.read_bytes() == TAR]
    path.write_bytes(TAR.replace(b"stays", b"other"))
    with pytest.raises(casfs.Damaged, match="does not match"):
        casfs.Store(tmp_path / "store").index(write_tag(tmp_path / "layout", "1", descriptor), "model")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"path": "registry.example/base:7b", "parts": [{"path": "lora"}]}, "takes its weights from the ModelKit"),
        ({"path": "w", "parts": [{"path": "../outside/lora"}]}, "not inside it"),
    ],
)
def test_a_kit_that_cannot_be_whole_is_refused(tmp_path, model, message):
    with pytest.raises(casfs.Error, match=message):
        indexed(tmp_path, KIT, blob("kitops.modelkit.modelpart.v1.tar", TAR), config={"model": model})
