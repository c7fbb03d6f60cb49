import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import casfs
from cache_tiers.stores.directory import DirectoryStore
from casfs.api.downloads import folder as folders
from casfs.api.downloads import transfer
from tests.support.indexing import MIB, noise
from tests.support.layers import device, directory, file, layer, oci_image, symlink
from tests.support.node import COMMAND
from tests.support.node import casfs as command
from tests.support.weights import weights
from tools import servers
from tools.faults import Fault, faulty_proxy

WEIGHTS = weights(24 * MIB)
MODEL = {"model.safetensors": WEIGHTS, "config.json": b"{}", "onnx/model.onnx": noise(MIB), "empty": b""}


def add(store, tmp_path, name, files, *more):
    entries = [*(file(path, data) for path, data in files.items()), *more]
    store.index(oci_image(tmp_path / "source", layer(*entries), compression=None), name)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stored(store):
    return store.inspect("model")["stored_bytes"]


def end_process():
    """Let go of the folders, as the end of this process would."""
    while folders._held:
        os.close(folders._held.popitem()[1])


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    home = tmp_path_factory.mktemp("model")
    add(store := casfs.Store(home / "store"), home, "model", MODEL)
    return store


@pytest.fixture
def small_store(tmp_path):
    return casfs.Store(tmp_path / "small")


def test_a_second_call_fetches_no_chunk(store, pack_reads, capfd):
    folder = store.download("model")
    assert files_in(folder) == MODEL
    assert stored(store) <= sum(pack_reads) <= stored(store) * 1.02
    assert [bool(text) for text in capfd.readouterr()] == [False, True]
    pack_reads.clear()
    assert (store.download("model"), pack_reads) == (folder, [])
    assert list(folder.parent.glob("*.incoming*")) == []


def test_patterns_choose_files_and_whole_directories(store, pack_reads):
    assert set(files_in(store.download("model", ["*.json", "./onnx/"]))) == {"config.json", "onnx/model.onnx"}
    assert sum(pack_reads) < 2 * MIB
    assert files_in(store.download("model", "config.json")) == {"config.json": b"{}"}
    with pytest.raises(casfs.NotFound, match=r"'\*\.bin' matches no file of model"):
        store.download("model", ["*.json", "*.bin"])


def test_no_link_leads_out_of_the_folder(small_store, tmp_path, caplog):
    links = [symlink("w", "/blobs/a"), symlink("d/up", "../../../blobs"), symlink("host", "/etc/passwd")]
    add(small_store, tmp_path, "app", {"blobs/a": b"a", "\udcff": b"odd"}, *links, device("null", 1, 3), directory("e"))
    folder = small_store.download("app")
    assert sorted(os.listdir(folder)) == ["blobs", "d", "e", "w", "\udcff"]
    assert ((folder / "w").read_text(), (folder / "d/up").resolve()) == ("a", folder / "blobs")
    assert "left out 2 devices, pipes or links" in caplog.text
    assert files_in(small_store.download("app", "w")) == {"w": b"a"}


def test_models_share_a_file_by_its_digest(small_store, tmp_path, pack_reads):
    add(small_store, tmp_path, "base", {"w": noise(MIB)})
    add(small_store, tmp_path, "tuned", {"base/w": noise(MIB), "adapter": b"new"})
    base = small_store.download("base")
    pack_reads.clear()
    assert (small_store.download("tuned") / "base/w").samefile(base / "w")
    assert sum(pack_reads) < 100


@pytest.mark.parametrize("upset", ["write", "cut", "delete", "replace", "lose in a power cut"])
def test_a_file_that_has_changed_is_put_right(small_store, tmp_path, upset):
    add(small_store, tmp_path, "app", files := {"w": noise(5000)})
    path = small_store.download("app") / "w"
    before = path.stat()
    path.chmod(0o644)
    if upset in ("delete", "replace"):
        path.unlink()
    if upset != "delete":
        path.write_bytes(bytes(10 if upset == "cut" else 5000))
    if upset == "lose in a power cut":
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        Path(f"{path.parent}.lock").write_text("an earlier boot\n")
    assert files_in(small_store.download("app")) == files


def test_a_damaged_store_gives_an_error_and_no_folder(small_store, tmp_path):
    add(small_store, tmp_path, "app", {"w": noise(5000)})
    [pack] = Path(small_store.url).glob("packs/*/*")
    pack.write_bytes(pack.read_bytes()[:-1] + b"?")
    with pytest.raises(casfs.Damaged):
        small_store.download("app")
    assert list(Path(os.environ["CASFS_DOWNLOAD_DIR"]).rglob("w")) == []


def test_a_download_that_broke_off_resumes(store, pack_reads, monkeypatch):
    stream = DirectoryStore.stream

    def breaking(self, key, *args):
        for piece in stream(self, key, *args):
            if sum(pack_reads) > stored_bytes * 0.7:
                raise casfs.Denied("the login has expired")
            yield piece

    stored_bytes = stored(store)
    with monkeypatch.context() as patch, pytest.raises(casfs.Unavailable, match="the login has expired"):
        patch.setattr(DirectoryStore, "stream", breaking)
        patch.setattr(transfer, "_TIMEOUT", 0.2)
        store.download("model")
    [partial] = Path(os.environ["CASFS_DOWNLOAD_DIR"]).glob("*/*.incoming/partial/*")
    with partial.open("r+b") as damaged:
        damaged.seek(os.lseek(damaged.fileno(), 0, os.SEEK_DATA))
        damaged.write(b"wrong")
    pack_reads.clear()
    assert files_in(store.download("model")) == MODEL
    assert 0 < sum(pack_reads) < stored_bytes * 0.8


def test_the_oldest_folders_go_unless_a_process_has_them(small_store, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CASFS_DOWNLOAD_SIZE", "350K")
    for seed, name in enumerate("abcde"):
        add(small_store, tmp_path, name, {"w": noise(100_000, seed)})

    def download(name, hours_ago):
        folder = small_store.download(name)
        os.utime(f"{folder}.lock", (time.time() - hours_ago * 3600,) * 2)
        return folder

    a, b = download("a", 5), download("b", 9)
    end_process()
    c = download("c", 20)
    assert [each.exists() for each in (a, b, c)] == [True, False, True]
    d = download("d", 0)
    assert [each.exists() for each in (a, c, d)] == [False, True, True]
    assert len(list((d.parent / "files").iterdir())) == 2
    assert not caplog.text
    download("e", 0)
    assert "CASFS_DOWNLOAD_SIZE is 350 KB" in caplog.text


def test_bad_settings_and_a_full_disk_are_named(store, monkeypatch):
    monkeypatch.setenv("CASFS_DOWNLOAD_SIZE", "plenty")
    with pytest.raises(casfs.Error, match="CASFS_DOWNLOAD_SIZE: 'plenty' is not a size"):
        store.download("model")
    monkeypatch.setenv("CASFS_DOWNLOAD_SIZE", "5Gi\n")
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": MIB}))
    with pytest.raises(casfs.Error, match=r"needs .* more: free some disk"):
        store.download("model")


def test_threads_download_side_by_side(store, pack_reads):
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda include: store.download("model", include), [None, "*.safetensors", None]))
    assert [(each / "model.safetensors").read_bytes() == WEIGHTS for each in found] == [True] * 3
    assert sum(pack_reads) <= stored(store) * 1.02


@pytest.mark.slow
def test_a_forked_child_downloads_too(store, tmp_path):
    script = f"""
import casfs, os
store = casfs.Store({store.url!r})
store.download("model")
os.environ["CASFS_DOWNLOAD_DIR"] = {str(tmp_path)!r}
print(store.download("model"), flush=True) if os.fork() == 0 else os.wait()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60, check=True)
    assert files_in(Path(done.stdout.strip())) == MODEL


def test_four_commands_share_one_download_from_a_failing_store(store, minio, s3_store):
    store.copy("model", s3_store)
    with faulty_proxy(minio.port) as proxy:
        env = os.environ | servers.S3(proxy.port).env
        words = [*COMMAND, "download", "model", "--store", s3_store, "--json"]
        started = [subprocess.Popen(words, env=env, stdout=subprocess.PIPE) for _ in range(4)]
        results = [json.loads(each.communicate(timeout=90)[0]) for each in started]
        assert sorted(bool(each["fetched"]) for each in results) == [False, False, False, True]
        assert proxy.bytes_sent <= stored(store) * 1.02
        [path] = {each["path"] for each in results}
        assert files_in(Path(path)) == MODEL

        (Path(path) / "model.safetensors").write_bytes(b"")
        proxy.only = "/packs/"
        proxy.script.extend([Fault.CORRUPT, Fault.CUT, Fault.THROTTLE])
        assert command("download", "model", "--store", s3_store, env=env).stdout == f"{path}\n"
        assert files_in(Path(path)) == MODEL
