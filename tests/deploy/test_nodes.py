"""The installer on the configurations that nodes have, under a running containerd and a real casfs daemon."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import tomlkit

from deploy.installer.containerd_api import connect
from deploy.installer.containerd_config import with_casfs
from deploy.installer.host import Host
from deploy.installer.plan import SOCKET
from tests.casfs.snapshotter.pushed import push_layers
from tests.deploy.conftest import REPOSITORY, write_script
from tests.support.layers import directory, file, layer, opaque, whiteout
from tools import cri, servers
from tools.namespace import private_network
from tools.tree import tree_differences, tree_dump

NODES = {path.stem: path.read_text() for path in Path(__file__).with_name("nodes").iterdir()}
CRI = 'plugins."io.containerd.grpc.v1.cri"'
NODES["aks-kata"] = NODES["aks"] + NODES["aks-kata"]
NODES["no-runtimes"] = f'version = 2\n[{CRI}.containerd]\nsnapshotter = "overlayfs"\n'
NODES["pinned"] = NODES["eks-2"] + 'snapshotter = "overlayfs"\n'
OURS = {"snapshotter", "disable_snapshot_annotations", "casfs"}
RELEASE = "9748d45"

# The unit named in /unit runs containerd. casfs's daemon runs outside, so its unit only has to seem active.
SYSTEMCTL = """#!/bin/sh
read -r unit config </unit
stop() { kill "$(cat /pid)"; while [ -e "/proc/$(cat /pid)/exe" ]; do sleep 0.01; done; rm /pid; }
start() { containerd --config "$config" >>/journal 2>&1 </dev/null & echo $! >/pid; }
case "$1 $2$4" in
  "show --property=UnitFileState$unit") echo enabled ;;
  "show "*casfs.service) ! test -e /active || echo active ;;
  "show "*"$unit") ! test -e /pid || echo active ;;
  "restart casfs.service") touch /active ;;
  "start $unit") start ;;
  "stop $unit") stop ;;
  *"restart $unit") test -e /pid || exit 0; echo restart >>/log; stop; start ;;
esac
"""


class Containerd(cri.Cri):
    @property
    def socket(self):
        return next(self.directory.glob("run/**/containerd.sock"), self.directory / "none")


class LiveNode:
    def __init__(self, host, unit, config):
        self.host, self.unit, self.config = host, unit, config

    def run(self, *command):
        return Host(self.host.root).run(*command)

    def systemctl(self, verb):
        self.run("systemctl", verb, self.unit)
        if verb == "start":
            servers.wait_until(self.cri("overlayfs").is_ready, "containerd", 10)

    def cri(self, snapshotter="casfs"):
        return Containerd(self.host.root, snapshotter)

    def dump(self):
        return tomllib.loads(
            self.run("containerd", "--config", f"/{self.config.relative_to(self.host.root)}", "config", "dump")
        )

    def install(self, **options):
        """Return how often containerd was restarted."""
        ready = self.host.directory / "ready"
        ready.unlink(missing_ok=True)
        self.host.install("1", "--ready-file", ready, **options)
        assert ready.exists() == ("error" not in options)
        return self.host.take_log().count("restart")

    def hook(self, name):
        """Run what systemd would, with this checkout's installer."""
        text = (self.host / f"etc/systemd/system/{self.unit}.d/casfs.conf").read_text()
        self.host.casfs_host(*shlex.split(re.search(rf"{name}=.*/casfs-host (.*)", text)[1]))


@pytest.fixture
def boot(host, make_node):
    def boot(config, program="containerd2", rancher=None, unit="containerd.service"):
        home = f"var/lib/rancher/{rancher}"
        name = f"{home}/agent/etc/containerd/config.toml" if rancher else "etc/containerd/config.toml"
        node = LiveNode(host, unit, host.add_containerd(config.encode(), program, name))
        host.add_program(shutil.which("cp"), "usr/bin/cp")
        write_script(host / "bin/systemctl", SYSTEMCTL)
        (host / "unit").write_text(f"{unit} /{name}\n")
        if rancher:
            programs = host / home / ("data/current/bin" if rancher == "k3s" else "bin")
            programs.mkdir(parents=True)
            (programs / "containerd").symlink_to("/bin/containerd")
        for folder in ("proc", "sys", "dev", "tmp", "run/casfs", host.directory.relative_to("/")):
            (host / folder).mkdir(parents=True, exist_ok=True)
        subprocess.run(["mount", "--bind", host.root, host.root], check=True)  # containerd looks for its mount
        for folder in ("proc", "sys", "dev"):
            subprocess.run(["mount", "--rbind", f"/{folder}", host / folder], check=True)
        # The daemon's paths and containerd's then name the same files on both sides of the chroot.
        (host / host.root.relative_to("/")).symlink_to("/")
        root = host / (f"{home}/agent" if rancher else "var/lib") / "containerd/io.containerd.snapshotter.v1.casfs"
        socket = host / SOCKET.lstrip("/")
        make_node().start("daemon", "--snapshotter", socket, "--snapshotter-root", root)
        stack.callback(lambda: print((host / "journal").read_text()[-3000:]))
        stack.callback(node.systemctl, "stop")
        node.systemctl("start")
        servers.wait_until(socket.exists, "the snapshotter")
        return node

    with private_network(), contextlib.ExitStack() as stack:
        yield boot


def without_ours(table):
    kept = {key: without_ours(value) if isinstance(value, dict) else value for key, value in table.items()}
    return {key: value for key, value in kept.items() if key not in OURS and value != {}}


def check_install_and_uninstall(node, **plan):
    text, settings = node.config.read_bytes(), node.dump()
    assert node.install(**plan) == 1
    if plan.get("podRestore"):
        plugin = "io.containerd.cri.v1.runtime" if settings["version"] >= 3 else "io.containerd.grpc.v1.cri"
        runtimes = node.dump()["plugins"][plugin]["containerd"]["runtimes"]
        options = {"BinaryName": "/opt/casfs/current/bin/casfs-runc", "SystemdCgroup": True}
        assert (runtimes["casfs"]["options"], runtimes["casfs"]["pod_annotations"]) == (options, ["casfs/*"])
    assert without_ours(node.dump()) == without_ours(settings)
    assert node.cri().images() == []
    if settings["version"] >= 3:
        assert "remap-ids" in node.cri().ctr("plugins", "list", "--detailed", "id==casfs")
    assert node.install(**plan) == 0
    node.host.casfs_host("uninstall")
    assert (node.config.read_bytes(), node.dump()) == (text, settings)


@pytest.mark.parametrize(
    ("name", "program"),
    [("gke", "containerd"), *((name, "containerd2") for name in ("aks-kata", "kind", "no-runtimes", "pinned"))],
)
def test_a_pull_goes_through_casfs_and_no_other_setting_changes(boot, name, program):
    """The test of pod restore's runtime checks the same for other nodes."""
    check_install_and_uninstall(boot(NODES[name], program))


@pytest.mark.parametrize("program", ["containerd", "containerd2"])
def test_kubeadm_which_takes_containerds_defaults_with_systemds_cgroups(boot, program):
    defaults = subprocess.run([program, "config", "default"], capture_output=True, text=True, check=True).stdout
    check_install_and_uninstall(boot(defaults.replace("SystemdCgroup = false", "SystemdCgroup = true"), program))


@pytest.mark.parametrize(
    ("name", "program"), [("eks-1", "containerd"), ("gke", "containerd2"), ("eks-2", "containerd2")]
)
def test_the_runtime_for_pod_restore_takes_the_nodes_cgroup_driver(boot, name, program):
    check_install_and_uninstall(boot(NODES[name], program), podRestore=True)


@pytest.mark.parametrize(("name", "unit"), [("k3s", "k3s.service"), ("rke2", "rke2-agent.service")])
def test_k3s_and_rke2_get_a_drop_in(boot, name, unit):
    node = boot(NODES["rancher"].format(name=name), rancher=name, unit=unit)
    check_install_and_uninstall(node)
    assert list((node.config.parent / "config-v3.toml.d").iterdir()) == []


def test_the_drop_in_is_removed_from_a_k3s_that_is_stopped(boot):
    node = boot(NODES["rancher"].format(name="k3s"), rancher="k3s", unit="k3s.service")
    node.install()
    node.systemctl("stop")
    node.host.casfs_host("uninstall")
    node.systemctl("start")
    assert list((node.config.parent / "config-v3.toml.d").iterdir()) == []


def test_an_older_k3s_is_ready_only_with_the_documented_template(boot):
    generated = re.sub("imports = .*", "", NODES["rancher"].format(name="k3s"))
    node = boot(generated, rancher="k3s", unit="k3s.service")
    by_hand = {"configure": False, "root": "/var/lib/rancher/k3s/agent/containerd"}
    assert node.install(error="has the lines for its template") == 0
    assert node.install(containerd=by_hand, error="snapshotter not loaded") == 0

    manual = (REPOSITORY / "docs/kubernetes.md").read_text()
    added = re.search(r"```toml\n(\[proxy_plugins.*?)```", manual, re.DOTALL)[1]
    node.config.write_text(generated + added)
    node.systemctl("restart")
    node.host.take_log()
    assert node.install(containerd=by_hand, error="did not go through casfs") == 0
    node.config.write_text(template := generated.replace('"overlayfs"', '"casfs"') + added)
    node.systemctl("restart")
    node.host.take_log()
    assert node.install(containerd=by_hand, error="pull secrets would not hold") == 0
    node.config.write_text(template.replace("annotations = true", "annotations = false"))
    node.systemctl("restart")
    node.host.take_log()
    assert node.install(containerd=by_hand) == 0


def test_a_containerd_whose_pulls_pass_casfs_by_is_put_back_and_not_restarted_again(boot):
    node = boot(NODES["eks-2"])
    (node.host / "etc/other.toml").write_bytes(with_casfs(b"version = 3", "/run/none.sock", "/none"))
    (node.host / "unit").write_text("containerd.service /etc/other.toml\n")
    assert node.install(error="containerd keeps its old configuration") == 2
    assert node.config.read_text() == NODES["eks-2"]
    assert node.install(error="less than an hour ago") == 0


def install_nvidias_toolkit(node):
    """An imitation of release 1.18: it copies CRI's section into a drop-in, and writes the main file anew."""
    dump, main = node.dump(), tomllib.loads(node.config.read_text())
    name = "io.containerd.cri.v1.runtime" if dump["version"] >= 3 else "io.containerd.grpc.v1.cri"
    section = dump["plugins"][name]
    runc = section["containerd"]["runtimes"]["runc"]
    section["containerd"]["runtimes"]["nvidia"] = runc | {"options": runc["options"] | {"BinaryName": "/nvidia"}}
    section["containerd"]["default_runtime_name"] = "nvidia"
    (drop_in := node.config.parent / "conf.d/99-nvidia.toml").parent.mkdir(exist_ok=True)
    drop_in.write_text(tomlkit.dumps({"version": dump["version"], "plugins": {name: section}}))
    node.config.write_text(tomlkit.dumps(main | {"imports": ["/etc/containerd/conf.d/*.toml"]}))
    node.systemctl("restart")
    node.host.take_log()
    return drop_in


def running(node):
    """What containerd itself says: its snapshotter, its default runtime, and the names of all."""
    servers.wait_until(node.cri().is_ready, "containerd")
    with connect(node.cri().socket) as api:
        default, runtimes = api.runtimes()
        return api.image_folder().rpartition(".")[2], default, sorted(runtimes)


def test_nvidias_toolkit_first(boot):
    node = boot(NODES["eks-1"], "containerd")
    text = (drop_in := install_nvidias_toolkit(node)).read_text()
    assert [node.install(podRestore=True), node.install(podRestore=True)] == [1, 0]
    assert (node.host / "etc/casfs/node-runtime").read_text() == "/nvidia\n"
    assert running(node) == ("casfs", "nvidia", ["casfs", "nvidia", "runc"])

    # The toolkit writes its file again. A restart with casfs's hook loses nothing; one without it is noticed.
    drop_in.write_text(text)
    node.hook("ExecStartPre")
    node.systemctl("restart")
    assert running(node) == ("casfs", "nvidia", ["casfs", "nvidia", "runc"])
    drop_in.write_text(text)
    node.systemctl("restart")
    assert running(node)[0] == "overlayfs"
    node.hook("ExecStartPre")  # Now the files are right, and only the running containerd is wrong.
    node.host.take_log()
    assert (node.install(podRestore=True), running(node)[0]) == (1, "casfs")

    node.host.casfs_host("uninstall")
    assert (running(node), drop_in.read_text()) == (("overlayfs", "nvidia", ["nvidia", "runc"]), text)


@pytest.mark.parametrize(("name", "program"), [("eks-1", "containerd"), ("eks-2", "containerd2")])
def test_nvidias_toolkit_after_casfs_and_pod_restore_after_both(boot, name, program):
    node = boot(NODES[name], program)
    node.install()
    install_nvidias_toolkit(node)
    assert node.install() == 0
    assert node.install(containerd={"configure": False}, podRestore=True, error="does not have the runtime casfs") == 0
    assert node.install(podRestore=True) == 1
    assert running(node) == ("casfs", "nvidia", ["casfs", "nvidia", "runc"])
    install_nvidias_toolkit(node)
    node.host.casfs_host("uninstall")
    assert running(node) == ("overlayfs", "nvidia", ["nvidia", "runc"])
    assert not any("casfs" in path.read_text() for path in node.config.parent.rglob("*.toml*"))


def test_a_configuration_that_is_written_anew_costs_no_restart(boot):
    node = boot(NODES["eks-2"])
    node.install()
    node.config.write_text(NODES["eks-2"])
    assert node.install() == 0

    node.systemctl("stop")
    node.config.write_text(at_boot := NODES["eks-2"] + "privileged_without_host_devices = true\n")
    node.hook("ExecStartPre")
    node.systemctl("start")
    node.hook("ExecStartPost")
    assert node.install() == 0
    node.host.casfs_host("uninstall")
    assert node.config.read_text() == at_boot


def test_a_node_that_the_first_release_configured_is_upgraded_with_one_restart(boot):
    show = ["git", "-c", "safe.directory=*", "-C", REPOSITORY, "show", f"{RELEASE}:deploy/installer/containerd.py"]
    exec(subprocess.run(show, capture_output=True, check=True).stdout, released := {})
    root = "/var/lib/containerd/io.containerd.snapshotter.v1.casfs"
    node = boot(released["with_casfs"](NODES["aks"].encode(), SOCKET, root).decode())
    node.config.with_name("config.toml.before-casfs").write_text(NODES["aks"])
    assert [node.install(), node.install()] == [1, 0]
    node.host.casfs_host("uninstall")
    assert node.config.read_text() == NODES["aks"]


@pytest.mark.parametrize(("version", "program"), [(2, "containerd"), (3, "containerd2")])
def test_the_documented_settings_are_enough_without_the_installer(boot, version, program):
    manual = (REPOSITORY / "docs/containerd.md").read_text()
    node = boot(re.search(rf"```toml\n(version = {version}\n.*?)```", manual, re.DOTALL)[1], program)
    assert node.install(containerd={"configure": False}) == 0


def tree_of(node, snapshotter, image):
    containerd = node.cri(snapshotter)
    containerd.snapshots("prepare", "look", image.chain_ids[-1])
    (node.host / "mnt").mkdir(exist_ok=True)
    node.run(*shlex.split(containerd.snapshots("mounts", "/mnt", "look")))
    try:
        return {path: replace(entry, nlink=0) for path, entry in tree_dump(node.host / "mnt").items() if path != "."}
    finally:
        node.run("umount", "/mnt")
        containerd.snapshots("rm", "look")


@pytest.mark.parametrize(("name", "program"), [("gke", "containerd"), ("eks-2", "containerd2")])
def test_images_without_their_layers_outlive_install_and_uninstall(boot, tmp_path, name, program):
    node = boot(NODES[name], program)
    lower = layer(file("gone"), directory("d"), file("d/old"), file("su", "x", mode=0o4755, xattrs={"user.a": b"1"}))
    with servers.registry(tmp_path / "registry") as registry:
        old = push_layers(
            tmp_path, registry, lower, layer(whiteout("gone"), directory("d"), opaque("d"), file("d/new"))
        )
        new = push_layers(tmp_path, registry, lower, layer(file("later")))
        node.cri().pull(old.reference)
        expected = tree_of(node, "overlayfs", old)
        assert set(expected) == {"d", "d/new", "su"}
        blobs = node.host / "var/lib/containerd/io.containerd.content.v1.content/blobs"
        servers.wait_until(lambda: not any((blobs / blob.replace(":", "/")).exists() for blob in old.blobs), "no blobs")
        node.install()
        node.cri().pull(new.reference)
    assert tree_differences(expected, tree_of(node, "casfs", old)) == []
    copies = (node.host / "var/lib/containerd").glob("io.containerd.snapshotter.*/**/fs/su")
    assert [os.stat(path).st_nlink for path in copies] == [2, 2]

    node.host.casfs_host("uninstall")
    servers.wait_until(node.cri().is_ready, "containerd")
    assert node.cri().images() == [old.reference]
    assert tree_differences(expected, tree_of(node, "overlayfs", old)) == []
