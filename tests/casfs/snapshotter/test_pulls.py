import pytest
import structlog

from cache_tiers.errors import Unavailable
from casfs.snapshotter.pulls import Pulls
from tests.casfs.snapshotter.folders import chain


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def pull(pulls, clock, *layers, parent=""):
    for name in layers:
        if not pulls.is_lazy(f"k8s.io/1/{name}", parent, chain(name)):
            clock.now += 60  # the download
            pulls.finished(f"k8s.io/1/{name}", committed_as=name)
        parent = name


@pytest.mark.parametrize(
    ("lazy", "failure", "outcome", "questions"),
    [(True, None, "unindexed", 1), (True, Unavailable("down"), "store_unreachable", 1), (False, None, "disabled", 0)],
)
def test_an_ordinary_pull_asks_and_logs_once(images, lazy, failure, outcome, questions):
    images.failure, clock = failure, Clock()
    with structlog.testing.capture_logs() as lines:
        pull(Pulls(images, lazy, clock), clock, "a", "b", "c")
    assert len(images.asked) == questions
    assert images.counts == {outcome: 3}
    assert [(line["reason"], line["namespace"]) for line in lines] == [(outcome, "k8s.io")]


def test_a_later_pull_on_the_same_base_asks_again(images):
    clock = Clock()
    pulls = Pulls(images, True, clock)
    pull(pulls, clock, "base")
    images.add(chain("app"))
    clock.now += 2
    pull(pulls, clock, "app", parent="base")
    assert images.counts == {"unindexed": 1, "lazy": 1}


def test_only_a_chain_id_reaches_the_store(images):
    assert not Pulls(images, True).is_lazy("key", "", "sha256:../names/app")
    assert images.asked == []
