"""What counts as read from a volume, and as changed. The test's own process stands in for the container."""

import mmap
import os
import shutil
import subprocess
import time

import pytest

from cache_tiers.errors import Error
from casfs.checkpoints import volume_reads
from casfs.checkpoints.inputs import VolumeFiles
from casfs.checkpoints.volume_reads import VolumeReads
from casfs.containers.request import Volume


def files_of(source, read_only=False):
    return VolumeFiles(str(source.parent / "root"), [Volume(str(source), "/w", read_only)], {})


def inputs_of(source, boot, read_only=False):
    with VolumeReads(files_of(source, read_only)) as reads:
        boot()
        return reads.inputs()


def relink(link, target):
    link.unlink()
    link.symlink_to(target)


def rewrite_keeping_times(path):
    before = path.stat()
    time.sleep(0.02)
    path.write_text(path.read_text().upper())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def volume(tmp_path):
    """`current/model` leads through two links to `blobs/v1`, as in a Hugging Face cache."""
    for version in ("v1", "v2"):
        (tmp_path / "w" / version).mkdir(parents=True)
        (tmp_path / "w/blobs").mkdir(exist_ok=True)
        (tmp_path / "w/blobs" / version).write_text(version)
        (tmp_path / "w" / version / "model").symlink_to(f"../blobs/{version}")
    (tmp_path / "w/current").symlink_to("v1")
    (tmp_path / "w/program").symlink_to("/opt/one")
    return tmp_path / "w"


@pytest.mark.parametrize(
    ("change", "changed"),
    [
        (lambda volume: (volume / "blobs/v2").write_text("other"), None),
        (lambda volume: (volume / "blobs/v3").touch(), "/w/blobs"),
        (lambda volume: (volume / "v2/output").touch(), None),
        (lambda volume: (volume / "blobs/v1").write_text("v1"), None),
        (lambda volume: relink(volume / "v2/model", "elsewhere"), None),
        (lambda volume: rewrite_keeping_times(volume / "blobs/v1"), "/w/blobs/v1"),
        (lambda volume: (volume / "blobs/v1").unlink(), "/w/blobs/v1"),
        (lambda volume: relink(volume / "current", "v2"), "/w/current"),
        (lambda volume: relink(volume / "v1/model", "../blobs/v2"), "/w/v1/model"),
        (lambda volume: relink(volume / "program", "/opt/two"), "/w/program"),
    ],
)
def test_only_what_was_read_must_stay_the_same(volume, change, changed):
    inputs = inputs_of(volume, (volume / "current/model").read_text)
    change(volume)
    assert files_of(volume).first_changed(inputs) == changed


def test_a_file_that_was_looked_for_counts_on_a_read_only_volume_and_an_output_folder_does_not(volume):
    inputs = inputs_of(volume, (volume / "v2/override").exists, read_only=True)
    assert files_of(volume).first_changed(inputs) is None
    (volume / "v2/override").touch()
    assert files_of(volume).first_changed(inputs) == "/w/v2"

    inputs = inputs_of(volume, lambda: (volume / "blobs/log").write_text((volume / "blobs/v1").read_text()))
    (volume / "blobs/result").touch()
    assert files_of(volume).first_changed(inputs) is None


def test_mapped_files_listings_and_new_folders_count_but_logs_do_not(volume):
    def boot():
        with (volume / "blobs/v2").open() as file:
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ).close()
        os.listdir(volume / "blobs")
        (volume / "log").write_text("up")
        (volume / "lock").touch()
        (volume / "fetched").mkdir()
        (volume / os.fsdecode(b"fetched/\xff")).write_text("weights")

    inputs = inputs_of(volume, boot)
    assert [each.path for each in inputs] == [
        b"/w/blobs",
        b"/w/blobs/v2",
        b"/w/fetched/\xff",
        b"/w/program",
        b"/w/v2/model",
    ]
    (volume / "blobs/v3").touch()
    assert files_of(volume).first_changed(inputs) == "/w/blobs"


def test_a_folder_that_is_replaced_during_the_boot_counts_whole(volume):
    def boot():
        (volume / "blobs").rename(volume / "before")
        (volume / "blobs").mkdir()
        (volume / "blobs/v2").write_text("new")

    assert b"/w/blobs/v2" in [each.path for each in inputs_of(volume, boot)]


def test_a_volume_may_be_one_file(volume):
    inputs = inputs_of(volume / "blobs/v1", (volume / "blobs/v1").read_text)
    assert files_of(shutil.copy(volume / "blobs/v1", volume / "copy")).first_changed(inputs) is None
    assert files_of(volume / "blobs/v2").first_changed(inputs) == "/w"


def test_a_secret_matches_in_another_pod_until_a_key_that_was_read_changes(tmp_path):
    def secret(number, **keys):
        (folder := tmp_path / f"pod{number}/..2026_01_02_03_04_05.{number}").mkdir(parents=True)
        (folder.parent / "..data").symlink_to(folder.name)
        for key, value in keys.items():
            (folder / key).write_text(value)
            (folder.parent / key).symlink_to(f"..data/{key}")
        return folder.parent

    first = secret(1, used="a", unused="b")
    inputs = inputs_of(first, lambda: (os.listdir(first), (first / "used").read_text()), read_only=True)
    assert files_of(secret(2, used="a", unused="c")).first_changed(inputs) is None
    assert files_of(secret(3, used="c", unused="b")).first_changed(inputs) == "/w/used"


def test_a_volume_behind_a_symlink_of_the_image_is_compared(volume):
    (volume.parent / "root").mkdir()
    (volume.parent / "root/w").symlink_to("/run/w")
    inputs = inputs_of(volume, (volume / "current/model").read_text)
    assert files_of(volume).first_changed(inputs) is None
    relink(volume / "current", "v2")
    assert files_of(volume).first_changed(inputs) == "/run/w/current"


def test_a_file_that_is_opened_for_update_and_mapped_counts(volume):
    def boot():
        with (volume / "blobs/v1").open("r+b") as file:
            mmap.mmap(file.fileno(), 0).close()

    assert b"/w/blobs/v1" in [each.path for each in inputs_of(volume, boot)]


def test_a_file_that_was_written_counts_if_it_is_still_mapped(volume):
    with VolumeReads(files_of(volume)) as reads:
        (volume / "table").write_text("rows")
        assert b"/w/table" not in [each.path for each in reads.inputs()]
        assert b"/w/table" in [each.path for each in reads.inputs(mapped=["/w/table", "/lib/libc.so"])]


@pytest.mark.parametrize("read_lately", [False, True])
@pytest.mark.parametrize("mode", ["r+b", "a+b"])
def test_a_file_that_is_mapped_written_and_unmapped_is_refused(volume, mode, read_lately):
    def boot():
        time.sleep(0.02)
        with (volume / "blobs/v1").open(mode, buffering=0) as file, mmap.mmap(file.fileno(), 0):
            file.write(b"x")

    if read_lately:  # The mapping then leaves the access time as it is.
        time.sleep(0.02)
        (volume / "blobs/v1").read_text()
    with pytest.raises(Error, match="/w/blobs/v1 changed during the boot, perhaps after the container had mapped it"):
        inputs_of(volume, boot)


@pytest.mark.root
@pytest.mark.parametrize("option", ["relatime", "strictatime", "noatime"])
def test_an_earlier_boots_log_is_no_input_where_access_times_show_that(short_path, option):
    def boot():
        with (short_path / "log").open("a") as log:
            log.write("up")
        (short_path / "pid").write_text("1")

    subprocess.run(["mount", "-t", "tmpfs", "-o", option, "tmpfs", short_path], check=True)
    assert inputs_of(short_path, boot) == []
    if option == "noatime":
        with pytest.raises(Error, match=r"/w/log .* keeps no access times"):
            inputs_of(short_path, boot)
    else:
        assert inputs_of(short_path, boot) == []


def swap(folder):
    folder.rename(old := folder.with_name("old"))
    shutil.copytree(old, folder, symlinks=True)


@pytest.mark.parametrize("read_only", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda volume: (volume / "blobs/v1").write_text("x"),
        lambda volume: (volume / "blobs/v2").replace(volume / "blobs/v1"),
        lambda volume: relink(volume / "current", "v2"),
        lambda volume: swap(volume / "blobs"),
        swap,
    ],
)
def test_a_change_between_the_read_and_the_checkpoint_is_refused(volume, change, read_only):
    with pytest.raises(Error, match="changed after the container had read it"):
        inputs_of(volume, lambda: ((volume / "current/model").read_text(), change(volume)), read_only)


def test_a_change_that_raises_no_event_in_the_volume_is_refused(volume):
    """One through another name stands in for one from another machine, on NFS."""
    (other := volume.parent / "other").hardlink_to(volume / "blobs/v1")
    time.sleep(0.02)
    with pytest.raises(Error, match="/w/blobs/v1 changed after"):
        inputs_of(volume, lambda: ((volume / "blobs/v1").read_text(), other.write_text("v3")))
    time.sleep(0.02)
    assert inputs_of(volume, lambda: ((volume / "blobs/v1").read_text(), os.utime(volume / "blobs/v1")))


def test_a_read_only_folder_must_keep_the_names_that_were_listed(volume):
    blobs = volume / "blobs"

    def list_then(change):
        return inputs_of(volume, lambda: (os.listdir(blobs), change()), read_only=True)

    list_then(lambda: ((blobs / "staged").touch(), (blobs / "staged").replace(blobs / "v2")))
    list_then((blobs / "..2026_01_02_03_04_05.6").mkdir)  # The kubelet's own.
    for change in (blobs / "v3").touch, (blobs / "v2").unlink:
        with pytest.raises(Error, match="/w/blobs changed after"):
            list_then(change)


def test_a_volume_of_one_file_that_is_replaced_is_refused(volume):
    model = volume / "blobs/v1"
    with pytest.raises(Error, match="/w changed after"):
        inputs_of(model, lambda: (model.read_text(), (volume / "blobs/v2").replace(model)))


def test_the_container_may_change_a_file_that_it_made_itself(volume):
    state = volume / "state"
    inputs = inputs_of(volume, lambda: (state.write_text("1"), state.read_text(), state.write_text("2")))
    assert b"/w/state" in [each.path for each in inputs]


def test_volumes_with_too_many_files_are_refused(volume, monkeypatch):
    monkeypatch.setattr(volume_reads, "MAX_ENTRIES", 5)
    with pytest.raises(Error, match="too many to watch"):
        inputs_of(volume, lambda: None)


def test_without_a_record_any_newer_file_counts(volume):
    time.sleep(0.02)
    made = time.time()
    assert files_of(volume).first_newer(made) is None
    rewrite_keeping_times(volume / "blobs/v2")
    assert files_of(volume).first_newer(made) == "/w/blobs/v2"
