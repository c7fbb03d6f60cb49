import pytest

from cache_tiers.errors import NotFound
from cache_tiers.stores.directory import DirectoryStore
from tests.support.indexing import files_of, index_into
from tests.support.layers import file, layer, oci_image


@pytest.fixture
def foreign(tmp_path):
    def index(*entries, config=None):
        source = oci_image(tmp_path / "img", layer(*entries), architecture="s390x", config=config)
        index_into(store := DirectoryStore(tmp_path / "store"), source)
        return store

    return index


@pytest.mark.parametrize(("mode", "config"), [(0o755, None), (0o644, {"Cmd": ["none"]})])
def test_weights_serve_this_machine_whatever_built_them(foreign, mode, config):
    store = foreign(file("model.bin", "weights", mode=mode), config=config)
    assert files_of(store) == {"model.bin": b"weights"}
    with pytest.raises(NotFound, match="not for linux/riscv64"):
        files_of(store, platform="linux/riscv64")


@pytest.mark.parametrize(
    ("path", "mode", "config"),
    [("usr/bin/tool", 0o755, None), ("libz.so.1", 0o644, None), ("app", 0o755, {"Entrypoint": ["/app"]})],
)
def test_programs_for_another_platform_are_refused(foreign, path, mode, config):
    with pytest.raises(NotFound, match="is indexed for linux/s390x"):
        files_of(foreign(file(path, "code", mode=mode), config=config))


def test_such_weights_mount(foreign, make_node):
    root = make_node(foreign(file("model.bin", "weights")).url).mount("app")
    assert (root / "model.bin").read_text() == "weights"
