"""What is decided from a container's specification, and who of many nodes saves."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cache_tiers.errors import Error
from cache_tiers.stores.directory import DirectoryStore
from casfs.checkpoints.cards import Card
from casfs.containers.namespaces import confined
from casfs.pods.bundle import Bundle
from casfs.pods.election import Taken, won_in_store
from casfs.pods.launch import shared_env
from casfs.pods.node_runtime import check_gpus_can_be_given
from casfs.pods.volumes import of_kind, pod_volumes
from deploy.installer.runtime import NODE_RUNTIME
from tests.deploy.conftest import REPOSITORY, write_script


def write_bundle(folder, annotations):
    (folder / "config.json").write_text(json.dumps({"root": {"path": "rootfs"}, "annotations": annotations}))
    return ["--root", str(folder), "--log", "start", "create", "--bundle", str(folder), "--pid-file", "pid", "id"]


@pytest.mark.parametrize(
    ("annotations", "words"),
    [
        ({"casfs/restore": "no"}, "write auto or never"),
        ({"casfs/ready_file": "/ready"}, "no annotation casfs/ready_file"),
        ({"casfs/ready-file": "ready"}, "write an absolute path"),
        ({"casfs/ready-port": "http"}, "write a port's number"),
        ({"casfs/ready-port": "9" * 5000}, "write a port's number"),
        ({"casfs/ready-path": "/health"}, "needs casfs/ready-port"),
        ({"casfs/ready-port": "80", "casfs/ready-path": "/a HTTP/1.1\r\nX: y"}, "a URL's path"),
        ({"casfs/ready-port": "80", "casfs/ready-file": "/ready"}, "leave one out"),
    ],
)
def test_a_wrong_annotation_is_named(tmp_path, annotations, words):
    with pytest.raises(Error, match=re.escape(words)):
        Bundle(write_bundle(tmp_path, annotations)).pod_options()


def test_what_a_device_other_than_nvidias_mounts_is_compared_as_a_volume(tmp_path):
    bundle = Bundle(write_bundle(tmp_path, {"io.kubernetes.cri.sandbox-id": "sandbox"}))
    library = {"source": "/opt/libdevice.so", "destination": "/lib/libdevice.so", "options": ["ro", "rbind"]}
    bundle.spec["mounts"] = [library, {"type": "proc", "source": "proc", "destination": "/proc"}]
    assert of_kind(pod_volumes(bundle, {}, []), "data") == [("/opt/libdevice.so", "/lib/libdevice.so", True)]
    assert pod_volumes(bundle, {}, [Card("GPU-0", "H100")]) == []


def test_only_kubelets_variables_for_services_are_left_out():
    own = {"DB_SERVICE_HOST": "db", "DB_PORT": "5432", "WEB_TOKEN": "x", "_PORT": "1", "PORT": "80"}
    links = {"WEB_SERVICE_HOST": "10.0.0.1", "WEB_SERVICE_PORT_HTTP": "80", "WEB_PORT": "tcp://10.0.0.1:80"}
    assert shared_env(own | links | {"WEB_PORT_80_TCP_ADDR": "10.0.0.1", "HOSTNAME": "web-1"}) == own
    assert shared_env(own) == own


@pytest.mark.slow
def test_one_of_twenty_nodes_saves_and_leaves_no_lease(tmp_path):
    store = DirectoryStore(tmp_path)
    store.put("format", b"")

    def saves(node):
        with contextlib.suppress(Taken), won_in_store(store, bytes(32), "0" * 12):
            time.sleep(1)
            return True
        return False

    with ThreadPoolExecutor(20) as pool:
        assert sum(pool.map(saves, range(20))) == 1
    assert not list(store.list("checkpoints/"))


@pytest.mark.root
def test_no_symlink_leads_out_of_a_pods_volume(tmp_path):
    (volume := tmp_path / "volume").mkdir()
    (volume / "link").symlink_to(tmp_path)
    with pytest.raises(OSError, match="symbolic links"):
        confined(volume, (volume / "link/outside").touch)
    assert confined(volume, (volume / "link").readlink) == tmp_path
    assert not os.path.ismount(volume)


@pytest.mark.parametrize(
    ("verb", "kind", "python", "calls"),
    [
        ("state", "container", "", ["runc"]),
        ("start", "container", "", ["runc"]),
        ("create", "sandbox", "", ["runc"]),
        ("create", "container", "mkdir casfs; touch casfs/checkpointing; exit 1", ["python3", "runc"]),
        ("create", "container", "mkdir id; touch id/casfs-restored", ["python3"]),
    ],
)
def test_only_creating_a_container_starts_python_and_its_crash_means_a_boot(tmp_path, verb, kind, python, calls):
    write_script(tmp_path / "runc", "#!/bin/sh\necho runc")
    write_script(tmp_path / "python3", f"#!/bin/sh\necho python3; {python}")
    launcher = Path(shutil.copy(REPOSITORY / "casfs/pods/casfs-runc", tmp_path))
    words = write_bundle(tmp_path, {"io.kubernetes.cri.container-type": kind})
    command = [launcher, *(verb if word == "create" else word for word in words)]
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.check_output(command, cwd=tmp_path, env=env, text=True).split() == calls
    assert not (tmp_path / "casfs/checkpointing").exists()


def test_a_pod_whose_gpu_plain_runc_cannot_give_is_told(tmp_path, monkeypatch):
    monkeypatch.setenv("CASFS_NODE_RUNTIME", "runc")
    bundle = Bundle(write_bundle(tmp_path, {}))
    bundle.spec |= {"process": {"env": ["NVIDIA_VISIBLE_DEVICES=GPU-1"]}, "linux": {}}
    with pytest.raises(Error, match="/etc/casfs/node-runtime"):
        check_gpus_can_be_given(bundle)
    bundle.spec["linux"]["devices"] = [{"path": "/dev/nvidia0"}]  # as with CDI
    check_gpus_can_be_given(bundle)


@pytest.mark.parametrize(("named", "called"), [("wrapper", "wrapper"), ("uninstalled", "runc")])
def test_the_launcher_calls_the_runtime_that_the_node_names(tmp_path, named, called):
    for name in ("runc", "wrapper"):
        write_script(tmp_path / name, f"#!/bin/sh\necho {name} $*")
    (setting := tmp_path / "node-runtime").write_text(f"\ufeff {tmp_path / named}\r\n")
    script = (REPOSITORY / "casfs/pods/casfs-runc").read_text().replace(NODE_RUNTIME, str(setting))
    write_script(launcher := tmp_path / "casfs-runc", script)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.check_output([launcher, "state", "id"], env=env, text=True) == f"{called} state id\n"
