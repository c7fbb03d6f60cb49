"""CDI, with /dev/zero standing where a GPU's device would."""

import os
from unittest import mock

import pytest

from cache_tiers.errors import Error
from casfs.containers.confinement import Confinement
from casfs.containers.gpu_choice import choose_devices
from casfs.containers.gpus import add_gpus, drop_unsavable_hooks
from casfs.containers.process import Identity, Process
from casfs.containers.runtimes import Runtime
from casfs.containers.spec import build_spec

DEVICES = ["management.nvidia.com/gpu=all", *(f"nvidia.com/gpu={name}" for name in (0, 1, 2, "0:0", "GPU-a", "all"))]


@pytest.fixture
def cdi(tmp_path):
    (tmp_path / "libcuda.so").write_text("library\n")
    (tmp_path / "vendor.yaml").write_text(f"""\ufeff
cdiVersion: 0.5.0
kind: example.com/gpu
containerEdits:
  env: [DRIVER=yes]
  mounts: [{{hostPath: {tmp_path}/libcuda.so, containerPath: /usr/lib/libcuda.so, options: [ro, bind]}}]
  hooks: [{{hookName: createRuntime, path: /bin/sh, args: [sh, -c, "echo ran >>{tmp_path}/hook"]}}]
devices:
- name: "0"
  containerEdits: {{deviceNodes: [{{path: /dev/gpu0, hostPath: /dev/zero}}]}}
- name: "1"
  containerEdits: {{deviceNodes: [{{path: /dev/gpu1, hostPath: /dev/zero}}]}}
""")
    return {"CASFS_CDI_DIRS": str(tmp_path)}


@pytest.mark.parametrize(("wanted", "devices"), [("all", "/dev/gpu0 /dev/gpu1"), ("example.com/gpu=1", "/dev/gpu1")])
def test_a_specifications_edits_reach_the_container(node, cdi, tmp_path, wanted, devices):
    script = "echo $DRIVER $(cat /usr/lib/libcuda.so) /dev/gpu* $(head -c3 /dev/gpu1 | wc -c)"
    assert node("run", "--gpus", wanted, "box", "sh", "-c", script, env=cdi).stdout == f"yes library {devices} 3\n"
    assert (tmp_path / "hook").read_text() == "ran\n"


def test_a_checkpoint_leaves_out_the_hook_whose_mount_criu_cannot_save(cdi, tmp_path):
    hook = "{hookName: createRuntime, path: /bin/true, args: [hook, disable-device-node-modification]}"
    text = (tmp_path / "vendor.yaml").read_text().replace("hooks: [{", f"hooks: [{hook}, {{")
    (tmp_path / "vendor.yaml").write_text(text)
    process, root = Process(["sh"], {}, "/", ""), Identity(0, 0, [])
    spec = build_spec(Runtime("runc", "runc"), "box", "/", process, root, Confinement(), [], terminal=False)
    with mock.patch.dict(os.environ, cdi):
        add_gpus(spec, "all")
    assert len(spec["hooks"]["createRuntime"]) == 2
    drop_unsavable_hooks(spec)
    assert [hook["path"] for hook in spec["hooks"]["createRuntime"]] == ["/bin/sh"]


@pytest.mark.parametrize(
    ("wanted", "names"),
    [
        ("all", "all"),
        ("1", "0"),
        ("count=3", "0 1 2"),
        ('"device=0,2"', "0 2"),
        ("device=1", "1"),
        ("device=GPU-a", "GPU-a"),
        ("0,1", "0 1"),
        ('all,"capabilities=compute,utility"', "all"),
    ],
)
def test_gpus_are_chosen_as_in_docker(wanted, names):
    assert choose_devices(wanted, DEVICES) == [f"nvidia.com/gpu={name}" for name in names.split()]


@pytest.mark.parametrize(
    ("wanted", "words"),
    [("0", "--gpus device=0"), ("4", "this node has 3"), ('"device=0', "badly quoted"), ("device=", "does not name")],
)
def test_a_wrong_choice_of_gpus_is_explained(wanted, words):
    with pytest.raises(Error, match=words):
        choose_devices(wanted, DEVICES)


def test_one_bad_specification_does_not_stop_the_others(node, cdi, tmp_path):
    (tmp_path / "bad.json").write_text("{")
    done = node("run", "--gpus", "1", "box", "sh", "-c", "echo /dev/gpu*", env=cdi)
    assert (done.stdout, "bad.json is not a CDI specification" in done.stderr) == ("/dev/gpu0\n", True)


def test_what_is_missing_is_named(node, cdi, tmp_path):
    assert "Debian's runsc cannot" in node.refused("run", "--runtime", "runsc", "--gpus", "all", "box", env=cdi)
    assert "example.com/gpu=0" in node.refused("run", "--gpus", "device=7", "box", env=cdi)
    (tmp_path / "vendor.yaml").write_text("devices: [")
    assert "vendor.yaml is not a CDI specification" in node.refused("run", "--gpus", "all", "box", env=cdi)
    (tmp_path / "vendor.yaml").unlink()
    assert "nvidia-ctk cdi generate" in node.refused("run", "--gpus", "all", "box", env=cdi)
