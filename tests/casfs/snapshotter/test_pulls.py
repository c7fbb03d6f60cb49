import hashlib
import json

import pytest
import structlog

from cache_tiers.errors import Unavailable
from casfs.snapshotter.node import Layer, NotAllowed
from casfs.snapshotter.origins import MANIFEST, REFERENCE, REMAINING_BLOBS, Served, display_name
from casfs.snapshotter.pulls import Pulls
from casfs.snapshotter.upcoming import ContentStore
from indexer.format.chains import chain_ids
from indexer.format.signatures import Untrusted
from tests.casfs.snapshotter.folders import chain


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def pull(pulls, clock, *layers, parent=""):
    for name in layers:
        if not pulls.is_lazy(f"k8s.io/1/{name}", parent, chain(name), {}):
            clock.now += 60  # the download
            pulls.finished(f"k8s.io/1/{name}", committed_as=name)
        parent = name


@pytest.mark.parametrize(
    ("lazy", "failure", "outcome", "questions"),
    [
        (True, None, "unindexed", 1),
        (True, Unavailable("down"), "store_unreachable", 1),
        (True, NotAllowed("private"), "not_allowed", 1),
        (True, Untrusted("changed"), "untrusted", 1),
        (False, None, "disabled", 0),
    ],
)
def test_an_ordinary_pull_asks_and_logs_once(images, lazy, failure, outcome, questions):
    images.failure, clock = failure, Clock()
    with structlog.testing.capture_logs() as lines:
        pull(Pulls(images, ContentStore(images.directory), lazy, clock), clock, "a", "b", "c")
    assert len(images.asked) == questions
    assert images.counts == {outcome: 3}
    assert [(line["reason"], line["namespace"]) for line in lines] == [(outcome, "k8s.io")]


def test_a_later_pull_on_the_same_base_asks_again(images):
    clock = Clock()
    pulls = Pulls(images, ContentStore(images.directory), True, clock)
    pull(pulls, clock, "base")
    images.add(chain("app"))
    clock.now += 2
    pull(pulls, clock, "app", parent="base")
    assert images.counts == {"unindexed": 1, "lazy": 1}


def test_only_a_chain_id_reaches_the_store(images):
    assert not Pulls(images, ContentStore(images.directory), True).is_lazy("key", "", "sha256:../names/app", {})
    assert images.asked == []


def test_the_rest_of_a_pull_is_read_from_containerds_content_store(images, tmp_path):
    (blobs := tmp_path / "io.containerd.content.v1.content/blobs/sha256").mkdir(parents=True)

    def saved(document):
        data = json.dumps(document).encode()
        (blobs / (name := hashlib.sha256(data).hexdigest())).write_bytes(data)
        return f"sha256:{name}"

    def above(chain_id, manifest):
        labels = {REFERENCE: "quay.io/app:1", MANIFEST: manifest}
        Pulls(images, ContentStore(tmp_path), True).is_lazy("k8s.io/1/key", "", chain_id, labels)
        return images.above

    base, middle, top = chain_ids(diff_ids := [chain(name) for name in "abc"])
    config = {"digest": saved({"rootfs": {"diff_ids": diff_ids}})}
    manifest = saved({"config": config, "layers": [{"digest": name} for name in "ABC"]})
    assert above(base, manifest) == [
        Layer(middle, Served("quay.io/app", manifest, "B"), "base of quay.io/app:1"),
        Layer(top, Served("quay.io/app", manifest, "C"), "quay.io/app:1"),
    ]
    assert above(top, manifest) == []
    assert above(chain("another image's"), manifest) is None
    too_few = saved({"config": config, "layers": [{"digest": "A"}]})
    for useless in "", chain("absent"), saved([]), too_few, manifest.replace(":", ":../sha256/"):
        assert above(base, useless) is None


@pytest.mark.parametrize(
    ("reference", "blobs", "name"),
    [
        ("docker.io/library/python:3", "top", "python:3"),
        ("quay.io/team/app:1", "base,top", "base of quay.io/team/app:1"),
        (f"quay.io/app@{chain('x')}", "top", f"quay.io/app@{chain('x')}"),
        ("<b>\n", "top", None),
    ],
)
def test_a_tree_is_named_as_pods_name_its_image(reference, blobs, name):
    assert display_name({REFERENCE: reference, REMAINING_BLOBS: blobs}) == name
