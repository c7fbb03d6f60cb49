"""The installer's steps on a scratch root. Stub releases stand in for casfs; test_release.py uses a real one."""

import configparser
import json
import os
import subprocess
import sys
import tomllib

import certifi
import pytest
from structlog.testing import capture_logs

from cache_tiers.errors import Error
from deploy.installer.containerd_config import with_casfs, with_runtime
from deploy.installer.host import Host
from deploy.installer.network import ca_bundle
from deploy.installer.plan import daemon_settings, parse_plan
from indexer.format import keys
from indexer.format.checkpoint_keys import create_key_file
from tests.deploy.conftest import REPOSITORY, self_signed

RESTART, RELOAD = "systemctl restart casfs.service", "systemctl reload casfs.service"
RESTART_CONTAINERD = "systemctl try-restart containerd.service"
CRI = "io.containerd.grpc.v1.cri"
NODE_CONFIG = f"""# Ours.
version = 2

[plugins."{CRI}".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2" # keep
  [plugins."{CRI}".containerd.runtimes.runc.options]
    SystemdCgroup = true
""".encode()


def settings(host):
    return tomllib.loads((host / "etc/casfs/config.toml").read_text())


def test_casfs_starts_before_containerd_is_pointed_at_it_and_a_second_run_does_nothing(host):
    config = host.add_containerd(NODE_CONFIG)
    host.install()
    assert host.take_log() == [RESTART, RESTART_CONTAINERD]
    merged = tomllib.loads(Host(host.root).run("containerd", "config", "dump"))
    assert merged["plugins"][CRI]["containerd"]["snapshotter"] == "casfs"
    assert merged["plugins"][CRI]["containerd"]["runtimes"]["runc"]["options"]["SystemdCgroup"]
    assert merged["proxy_plugins"]["casfs"]["address"] == settings(host)["snapshotter"]
    assert set(NODE_CONFIG.splitlines()) < set(config.read_bytes().splitlines())

    host.install()
    assert host.take_log() == []


def test_the_unit_passes_systemds_own_check(host):
    host.install(prefix=str(host.directory / "prefix"))
    # systemd-analyze looks for the program on this machine.
    (host.directory / "prefix").symlink_to(Host(host.root).path(str(host.directory / "prefix")))
    command = ["systemd-analyze", "verify", "--man=no", "--recursive-errors=no", "etc/systemd/system/casfs.service"]
    done = subprocess.run(command, cwd=host.root, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_upgrades_reload_and_keep_one_release_back(host):
    for name in "123":
        host.install(name)
    assert host.take_log() == [RESTART, RELOAD, RELOAD]
    assert (host.current, sorted(os.listdir(host / "opt/casfs/releases"))) == ("3", ["2", "3"])


def test_settings_reload_but_a_new_unit_restarts_and_the_cache_cannot_move(host):
    host.install()
    host.install(daemon={"lazy": False})
    assert settings(host)["lazy"] is False
    (host / "etc/systemd/system/casfs.service").write_text("# an older unit")
    host.install()
    host.install(daemon={"cache_dir": "/elsewhere"}, error="cache-dir cannot change")
    assert host.take_log() == [RESTART, RELOAD, RESTART]


def test_a_release_that_does_not_come_up_is_rolled_back_with_its_settings(host):
    host.install()
    (host.stub_release("2") / "broken").touch()
    host.install("2", store="/other", error="back at 1")
    assert (host.current, settings(host)["store"]) == ("1", "/store")
    assert host.take_log() == [RESTART, RELOAD, RESTART]


def test_settings_that_the_daemon_refuses_never_reach_it(host):
    host.install()
    (host / "refuse").write_text("check")
    host.install(store="/other", error="casfs: error: refused")
    assert (settings(host)["store"], host.take_log()) == ("/store", [RESTART])


def test_a_first_install_that_does_not_answer_leaves_containerd_alone(host):
    config = host.add_containerd(NODE_CONFIG)
    (host / "refuse").write_text("stats")
    host.install("1", "--timeout=0", error="it is switched off")
    assert config.read_bytes() == NODE_CONFIG
    assert host.take_log() == [RESTART, "systemctl disable --now casfs.service"]


def test_a_release_that_cannot_run_on_the_host_changes_nothing(host):
    host.install()
    (host / "refuse").write_text("version")
    host.install("2", error="--version` failed on the host")
    assert (host.current, os.listdir(host / "opt/casfs/releases"), host.take_log()) == ("1", ["1"], [RESTART])


def test_a_host_without_systemd_is_left_alone(host):
    (host / "bin/systemctl").unlink()
    host.install(error="systemctl")
    assert os.listdir(host.root) == ["bin"]


@pytest.mark.parametrize(
    ("folder", "option", "message"),
    [("opt", "noexec", "/opt/casfs is on a noexec"), ("etc", "ro", "config.toml is on a read-only file system")],
)
def test_a_host_that_cannot_take_casfs_is_left_alone(host, folder, option, message):
    (host / folder).mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", option, "tmpfs", host / folder], check=True)
    before = set(host.root.rglob("*"))
    host.install(error=message)
    assert set(host.root.rglob("*")) == before


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('snapshotter = "zfs"\ndiscard_unpacked_layers = true', "in the zfs snapshotter alone"),
        ('snapshotter = "soci"\n[proxy_plugins.soci]\ntype = "snapshot"', "in the soci snapshotter alone"),
        ('runtimes.runc.snapshotter = "devmapper"', "runc, is pinned to the devmapper snapshotter"),
    ],
)
def test_a_containerd_that_depends_on_another_snapshotter_is_left_alone(host, lines, message):
    runtime = 'runtimes.runc.runtime_type = "io.containerd.runc.v2"'
    host.add_containerd(f'version = 2\n[plugins."{CRI}".containerd]\n{runtime}\n{lines}'.encode(), "containerd2")
    before = set(host.root.rglob("*"))
    host.install(error=message)
    assert set(host.root.rglob("*")) == before


@pytest.mark.parametrize("program", ["containerd", "containerd2"])
@pytest.mark.parametrize("config", ['disabled_plugins = ["cri"]', f'version = 2\ndisabled_plugins = ["{CRI}"]'])
def test_dockers_containerd_without_cri_is_left_alone(host, config, program):
    host.add_containerd(config.encode(), program)
    before = set(host.root.rglob("*"))
    host.install(error="has CRI in disabled_plugins")
    assert set(host.root.rglob("*")) == before


def test_snapshots_go_to_containerds_own_disk_and_then_stay_where_they_are(host):
    config = host.add_containerd(b'version = 2\nroot = "/data"\n')
    host.install()
    config.write_bytes(b'version = 2\nroot = "/moved"\n')
    with capture_logs() as logs:
        host.install()
    assert settings(host)["snapshotter-root"] == "/data/io.containerd.snapshotter.v1.casfs"
    assert [entry["root"] for entry in logs if entry["log_level"] == "warning"] == ["/moved"]


def test_an_interrupted_install_is_finished(host):
    host.add_containerd(NODE_CONFIG)
    host.install()
    (host / "opt/casfs/unfinished").touch()
    (host / "etc/containerd/config.toml.casfs-unfinished").touch()
    host.install()
    assert host.take_log() == [RESTART, RESTART_CONTAINERD] * 2


def test_containerd_gets_its_old_configuration_back_if_it_fails_to_restart(host):
    config = host.add_containerd(NODE_CONFIG)
    (host / "containerd-fails").touch()
    host.install(error="containerd keeps its old configuration")
    assert config.read_bytes() == NODE_CONFIG
    assert host.take_log()[-1] == "systemctl restart containerd.service"
    assert not (host / "etc/systemd/system/containerd.service.d/casfs.conf").exists()

    host.install(error="less than an hour ago")
    assert host.take_log() == []


@pytest.mark.parametrize("program", ["containerd", "containerd2"])
def test_only_the_imports_that_would_override_casfs_are_edited_and_uninstall_restores_them(host, program):
    config = host.add_containerd(b'version = 2\nimports = ["first.toml"]\n', program)
    (host / "srv").mkdir()
    (config.parent / "conf.d").symlink_to("/srv")
    files = {
        config.with_name("first.toml"): b'version = 2\nimports = ["/etc/containerd/conf.d/*", "config.toml"]\n',
        host / "srv/debug": b'version = 2\n[debug]\nlevel = "info"\n',
        host / "srv/gpu": NODE_CONFIG + f'[plugins."{CRI}".containerd]\nsnapshotter = "native"\n'.encode(),
    }
    for path, text in files.items():
        path.write_bytes(text)
    host.install()
    assert [path.name for path, text in files.items() if path.read_bytes() != text] == ["gpu"]
    assert sorted(os.listdir(host / "srv")) == ["debug", "gpu"]
    host.casfs_host("uninstall")
    assert {path: path.read_bytes() for path in files} == files


def test_a_node_that_cannot_read_the_store_is_not_ready_and_keeps_its_containerd_and_settings(host):
    config, ready = host.add_containerd(NODE_CONFIG), host.directory / "ready"
    as_in_the_chart = "1", "--timeout=0", "--ready-file", ready
    (host / "refuse").write_text("check-store")
    host.install(*as_in_the_chart, error="cannot read the store")
    assert config.read_bytes() == NODE_CONFIG
    host.install()  # as when a node's image is built
    host.install(*as_in_the_chart, error="cannot read the store")
    host.install(*as_in_the_chart, store="/other", error="with its old settings: this node cannot read the store")
    assert (ready.exists(), settings(host)["store"]) == (False, "/store")


def test_a_proxy_reaches_the_daemon_as_text_and_a_change_restarts_it(host, tmp_path):
    def variables():
        script = "test ! -e /etc/casfs/network || . /etc/casfs/network; echo $HTTPS_PROXY $HTTP_PROXY $NO_PROXY"
        return Host(host.root).run("sh", "-c", script).split()

    direct = "169.254.169.254,169.254.170.23,metadata.google.internal"
    host.install(proxy={"url": "http://p:1", "noProxy": "a, .b\n10.0.0.0/8"})
    assert variables() == ["http://p:1", "http://p:1", f"a,.b,10.0.0.0/8,{direct}"]
    (tmp_path / "HTTPS_PROXY").write_text(url := "http://me:$(x)'\"@p:1")
    host.install("1", "--credentials", tmp_path)
    assert variables() == [url, direct]
    host.install()
    assert (variables(), host.take_log()) == ([], [RESTART] * 3)


def test_a_ca_as_users_save_it_joins_the_public_ones(host):
    pem, public = self_signed(host.directory)[0].read_text(), certifi.contents()
    for text in pem, "\ufeffOur CA\r\n" + pem.replace("\n", "\r\n").strip(), pem.replace("\n", " "):
        assert ca_bundle(text).decode() == f"{public}\n{pem}"
    key = (host.directory / "key.pem").read_text()
    cut, damaged = pem + pem[:200], pem[:200] + pem[400:]
    for text, words in (
        ("ca.pem", "not a whole"),
        (cut, "not a whole"),
        (damaged, "damaged"),
        (pem + key, "private key"),
    ):
        host.install(ca=text, error=words)
    assert os.listdir(host.root) == ["bin"]


def test_credentials_are_private_and_a_change_reloads(host, tmp_path):
    (tmp_path / "AWS_ACCESS_KEY_ID").write_bytes(b"\xef\xbb\xbfname\r\n")
    host.install("1", "--credentials", tmp_path, error="need both")
    (tmp_path / "AWS_SECRET_ACCESS_KEY").write_text("first\nrole_arn = other")
    host.install("1", "--credentials", tmp_path, error="must be one line")
    (tmp_path / "CASFS_SHARED_CACHE").write_text('rediss://:p"w@cache.example')
    for secret in ("first", "se/c+o%nd"):
        (tmp_path / "AWS_SECRET_ACCESS_KEY").write_text(secret)
        host.install("1", "--credentials", tmp_path, s3={"region": "eu-west-1"})
    (aws := configparser.RawConfigParser()).read(host / "etc/casfs/aws")
    assert dict(aws["default"]) == {"region": "eu-west-1", "aws_access_key_id": "name", "aws_secret_access_key": secret}
    assert settings(host)["shared-cache"] == 'rediss://:p"w@cache.example'
    assert {path.stat().st_mode & 0o777 for path in (host / "etc/casfs").iterdir()} == {0o600}
    assert host.take_log() == [RESTART, RELOAD]


def test_credentials_for_azure_and_google_reach_the_daemon(host, tmp_path):
    (tmp_path / "AZURE_STORAGE_SAS_TOKEN").write_text("sv=1&sig=a%2B$b\n")
    (google := tmp_path / "GOOGLE_APPLICATION_CREDENTIALS").write_text("/home/me/key.json")
    host.install("1", "--credentials", tmp_path, error="must be the content of a key file")
    google.write_text(json.dumps(key := {"private_key": "one\n'two'\n"}, indent=2))
    host.install("1", "--credentials", tmp_path)
    script = f". /etc/casfs/network; env | grep -e AZURE_ -e {google.name} | sort | cut -d= -f2-"
    token, text = Host(host.root).run("sh", "-c", script).splitlines()
    assert (token, json.loads(text)) == ("sv=1&sig=a%2B$b", key)


def test_a_node_gets_the_public_key_and_the_checkpoint_key_and_never_the_signing_key(host, tmp_path):
    secret, public = keys.new_key()
    host.install(trust=secret, error="holds a secret key")
    (checkpoint_key := tmp_path / "checkpoint.key").write_text("hunter2")
    host.install("1", "--checkpoint-key", checkpoint_key, error="is no checkpoint key")
    checkpoint_key.unlink()
    create_key_file(checkpoint_key)
    for name, text in {"CASFS_SIGNING_KEY": secret, "CASFS_SHARED_CACHE": "redis://cache"}.items():
        (tmp_path / name).write_text(text)
    host.install("1", "--checkpoint-key", checkpoint_key, "--credentials", tmp_path, trust=keys.public_pem(public))
    assert settings(host)["trust"] == keys.public_pem(public)
    copy = Host(host.root).path(settings(host)["checkpoint-key"])
    assert (copy.read_bytes(), copy.stat().st_mode & 0o777) == (checkpoint_key.read_bytes(), 0o600)
    assert not any(secret.splitlines()[1] in path.read_text() for path in (host / "etc/casfs").iterdir())
    host.casfs_host("uninstall")
    assert not copy.exists()


def test_volumes_are_served_where_the_kubelet_is(host):
    host.install(csi={"enabled": True})
    assert "csi" not in settings(host)
    csi = {"enabled": True, "kubeletDir": "/data/kubelet", "grants": "a=b/"}
    host.install(csi=csi, error="set csi.kubeletDir")
    (host / "data/kubelet").mkdir(parents=True)
    host.install(csi=csi)
    assert (settings(host)["csi"], settings(host)["csi-allow"]) == ("/data/kubelet", "a=b/")


def test_the_warm_list_is_pinned_past_a_failure_and_unpinned_when_it_shrinks(host):
    (host / "refuse").write_text("pin missing")
    host.install(warm=[{"image": "missing"}, {"image": "a:1", "all": True}, {"image": "b"}])
    assert host.take_log()[1:] == ["casfs warm --pin missing", "casfs warm --pin --all a:1", "casfs warm --pin b"]
    (host / "refuse").unlink()
    host.install(warm=[{"image": "b"}])
    assert host.take_log() == ["casfs warm --unpin a:1", "casfs warm --unpin missing", "casfs warm --pin b"]


def test_uninstall_waits_for_a_drained_node_and_then_restores_it(host):
    config = host.add_containerd(NODE_CONFIG)
    host.casfs_host("uninstall", error="not installed")
    host.install()
    installed = config.read_bytes()
    (backup := config.with_name("config.toml.before-casfs")).rename(host / "away")
    host.casfs_host("uninstall", error="by hand")
    (host / "away").rename(backup)
    (host / "refuse").write_text("shutdown")
    host.casfs_host("uninstall", error="refused")
    assert config.read_bytes() == installed

    (host / "refuse").unlink()
    host.casfs_host("uninstall")
    assert config.read_bytes() == NODE_CONFIG
    assert [path for folder in ("etc", "opt") for path in (host / folder).rglob("*") if not path.is_dir()] == [config]


def test_uninstall_keeps_what_others_have_changed_since(host):
    config = host.add_containerd(
        original := NODE_CONFIG + f'[plugins."{CRI}".containerd]\nsnapshotter = "native"\n'.encode()
    )
    host.install(podRestore=True)
    config.write_bytes(config.read_bytes() + (later := b'\n[debug]\nlevel = "warn" # later\n'))
    host.casfs_host("uninstall")
    assert tomllib.loads(config.read_text()) == tomllib.loads((original + later).decode())
    assert all(comment in config.read_text() for comment in ("# Ours.", "# keep", "# later"))


def test_links_on_the_host_never_lead_out_of_its_root(tmp_path):
    (tmp_path / "opt").symlink_to("/var/opt")
    (tmp_path / "up").symlink_to("../../../etc")
    (tmp_path / "loop").symlink_to("/loop")
    assert Host(tmp_path).path("/opt/casfs") == tmp_path / "var/opt/casfs"
    assert Host(tmp_path).path("/../up/casfs") == tmp_path / "etc/casfs"
    with pytest.raises(Error, match="loop"):
        Host(tmp_path).path("/loop/x")


@pytest.mark.parametrize(
    ("config", "plugin"),
    [
        (None, CRI),
        (b"# nothing yet\n", CRI),
        (b"\xef\xbb\xbf" + NODE_CONFIG.replace(b"\n", b"\r\n"), CRI),
        (f'version = 2\n[plugins."{CRI}"]\ncontainerd = {{ snapshotter = "zfs" }}'.encode(), CRI),
        (f'version = 2\n[plugins."{CRI}".cni]\n[debug]\n[plugins."{CRI}".containerd.runtimes]\n'.encode(), CRI),
        (b'root = "/data"\n', "cri"),
        (b"version = 3\n[plugins.'io.containerd.cri.v1.images']\nsnapshotter = 'x'\n", "io.containerd.cri.v1.images"),
        (b"version = 4\n[plugins.'io.containerd.server.v1.grpc']\naddress = '/c'\n", "io.containerd.cri.v1.images"),
    ],
)
def test_each_form_of_containerds_configuration_is_edited_once(config, plugin):
    edited = with_casfs(config, "/s.sock", "/root")
    document = tomllib.loads(edited.decode())
    section = document["plugins"][plugin]
    assert section.get("containerd", section)["snapshotter"] == "casfs"
    assert document["proxy_plugins"]["casfs"] == {
        "capabilities": ["remap-ids"],
        "type": "snapshot",
        "address": "/s.sock",
        "exports": {"root": "/root"},
    }
    assert with_casfs(edited, "/s.sock", "/root") == edited


@pytest.mark.parametrize(
    "start", [f'plugins."{CRI}".', f'[plugins]\n"{CRI}".', f'[plugins."{CRI}"]\n'], ids=["top", "plugins", "cri"]
)
def test_settings_with_dotted_keys_stay_in_their_tables(start):
    runc = start.rpartition("\n")[2] + "containerd.runtimes.runc"
    config = (
        f'version = 2\n{start}sandbox_image = "p"\n{runc}.runtime_type = "t"\n{runc}.options.SystemdCgroup = true\n'
    )
    edited = with_runtime(with_casfs(config.encode(), "/s.sock", "/root"), table := {"options": {"BinaryName": "b"}})
    runtimes = {"runc": {"runtime_type": "t", "options": {"SystemdCgroup": True}}, "casfs": table}
    assert tomllib.loads(edited.decode())["plugins"][CRI] == {
        "sandbox_image": "p",
        "containerd": {"snapshotter": "casfs", "disable_snapshot_annotations": False, "runtimes": runtimes},
    }
    assert with_runtime(with_casfs(edited, "/s.sock", "/root"), table) == edited


def test_id_mapping_is_offered_only_on_a_kernel_that_has_it(monkeypatch):
    config, offered = NODE_CONFIG, []
    for release in ("5.15.0-1090-azure", "6.1.141-155.222.amzn2023.x86_64", "5.4.0"):
        monkeypatch.setattr("platform.release", lambda release=release: release)
        config = with_casfs(config, "/socket", "/root")
        offered.append(tomllib.loads(config.decode())["proxy_plugins"]["casfs"].get("capabilities"))
    assert offered == [None, ["remap-ids"], []]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (b"version = ", "not TOML"),
        (b"version = 9", "unknown version 9"),
        (b'version = "2"', "unknown version '2'"),
        (b"version = [2]", "unknown version"),
        (b"version = 2\nplugins = 1", "plugins"),
    ],
)
def test_a_configuration_that_cannot_be_edited_safely_is_refused(config, message):
    with pytest.raises(Error, match=message):
        with_casfs(config, "/s.sock", "/root")


@pytest.mark.parametrize("text", ["", "{}", '{"store": "s", "stor": 1}', '{"store": "s", "prefix": "/a b"}'])
def test_a_wrong_plan_is_refused(text):
    with pytest.raises(Error, match="the plan is not valid"):
        parse_plan(text)


def test_a_failure_is_one_line(host):
    command = [sys.executable, "-m", "deploy.installer", "uninstall", "--root", host.root]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert done.stderr.startswith("casfs: error: casfs is not installed")


def test_metrics_stay_on_loopback_unless_exposed():
    exposed = parse_plan('{"store": "s", "metrics": {"expose": true}}')
    assert daemon_settings(parse_plan('{"store": "s"}'), {}, "192.0.2.1")["listen"] == "127.0.0.1:9417"
    assert daemon_settings(exposed, {}, "2001:db8::1")["listen"] == "[2001:db8::1]:9417"
