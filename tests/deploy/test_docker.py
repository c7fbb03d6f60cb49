"""Docker with its containerd image store, on the settings in docs/containerd.md."""

import contextlib
import json
import re
import subprocess

import pytest
import requests

from tests.casfs.snapshotter.pushed import push_layers
from tests.deploy.conftest import REPOSITORY
from tests.support.layers import busybox_layer, directory, file, layer
from tests.support.node import Node
from tools import cri, servers
from tools.cluster import containerd2
from tools.sandbox import sandbox, shared


class Docker:
    def __init__(self, box, folder, node, registry, containerd):
        self.box, self.folder, self.node, self.registry, self.containerd = box, folder, node, registry, containerd

    def __call__(self, *args):
        return self.box.run("docker", "--config", self.folder, "--host", f"unix://{self.folder}/docker.sock", *args)

    def answers(self):
        with contextlib.suppress(RuntimeError):
            return self("version")

    def push(self, *layers):
        with self.box.network():
            return push_layers(self.folder / "images", self.registry, *layers)


@pytest.fixture(scope="module")
def docker(make_directory):
    manual = (REPOSITORY / "docs/containerd.md").read_text()
    settings = json.loads(re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1])
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(shared(make_directory()))
        node = stack.enter_context(contextlib.closing(Node(folder)))
        node.start("daemon", *cri.daemon_options(folder), stderr=subprocess.DEVNULL)
        box = stack.enter_context(sandbox(folder / "sandbox"))
        box.run("mount", "-t", "tmpfs", "tmpfs", "/run")
        with box.network():
            registry = stack.enter_context(servers.registry(folder / "registry"))
        servers.wait_until(cri.snapshotter_socket(folder).exists, "the snapshotter")
        containerd = stack.enter_context(containerd2(box, folder, ""))
        # Without iptables, docker-proxy carries published ports.
        settings |= {"containerd": str(containerd.socket), "data-root": str(folder / "docker"), "iptables": False}
        (folder / "daemon.json").write_text(json.dumps({**settings, "hosts": [f"unix://{folder}/docker.sock"]}))
        docker = Docker(box, folder, node, registry, containerd)
        dockerd = box.command("dockerd", "--config-file", folder / "daemon.json")
        stack.enter_context(servers.running(dockerd, folder / "dockerd", docker.answers))
        yield docker


def test_docker_run_of_an_indexed_image_downloads_no_layer(docker):
    image = docker.push(busybox_layer(), layer(directory("www"), file("www/index.html", "lazy")))
    docker.node("index", image.archive, "web")
    options = ["--detach", "--name=web", "--publish=127.0.0.1:8080:80", "--memory=64m"]
    docker("run", *options, image.reference, "sh", "-c", "httpd -h /www && echo serving && sleep 120")
    servers.wait_until(lambda: docker("logs", "web") == "serving\n", "the server")
    with docker.box.network():
        assert requests.get("http://127.0.0.1:8080", timeout=10).text == "lazy"

    docker("exec", "web", "sh", "-c", "echo kept >/note")
    docker("restart", "--time=0", "web")
    assert docker("exec", "web", "cat", "/note") == "kept\n"
    assert "A /note" in docker("diff", "web")
    docker("rm", "--force", "web")
    assert docker("run", "--rm", "--pull=never", image.reference, "cat", "/www/index.html") == "lazy"
    assert image.downloaded_by(docker.containerd) == [False, False]
    assert docker("image", "inspect", "--format={{index .RepoTags 0}}", image.reference).strip() == image.reference
    docker("rmi", image.reference)


def test_an_unindexed_image_is_pulled_as_usual(docker):
    image = docker.push(layer(file("note", "unindexed")), busybox_layer())
    assert docker("run", "--rm", image.reference, "cat", "/note") == "unindexed"
    assert image.downloaded_by(docker.containerd) == [True, True]
