import contextlib

import pytest

from tests.support.layers import busybox_image, directory, file, layer
from tests.support.node import Node


@pytest.fixture(scope="module")
def node(make_directory):
    """One daemon for a whole module, with `box`, a plain busybox, and `app`, which has a config of its own."""
    extras = layer(directory("srv"), file("srv/a", "A" * 5000), file("srv/b", "B" * 5000))
    config = {"Entrypoint": ["sh", "-c"], "Cmd": ["echo $(id -u) $PWD $A $HOME"], "User": "app", "WorkingDir": "/srv"}
    with contextlib.closing(Node(make_directory())) as node:
        node("index", busybox_image(node.directory / "box", extras), "box")
        node("index", busybox_image(node.directory / "app", config=config | {"Env": ["PATH=/bin", "A=1"]}), "app")
        yield node
