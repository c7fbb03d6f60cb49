import pytest

from casfs.rpc.errors import Invalid
from casfs.snapshotter.filters import parse_filters
from casfs.snapshotter.records import Snapshot

LABELS = {"containerd.io/snapshot.ref": "sha256:ab", "a.b": 'x,"y"'}
SNAPSHOT = Snapshot(1, "k8s.io/7/extract-1 sha256:ab", "", "committed", LABELS, 0, 0)


@pytest.mark.parametrize(
    ("filters", "passes"),
    [
        ([], True),
        (['labels."containerd.io/snapshot.ref"==sha256:ab,parent==""'], True),
        (['labels."containerd.io/snapshot.ref"==sha256:ab,parent=="k8s.io/1/a"'], False),
        (['name=="k8s.io/7/extract-1 sha256:ab"'], True),
        (["kind==active"], False),
        (["kind==active", "kind == committed"], True),
        (["kind!=view,labels.missing!=x"], True),
        ([r'labels.a.b=="x,\"y\""'], True),
        (["labels.a.b"], True),
        (["labels.missing"], False),
        (["name~=^k8s"], True),
        (["name~=|/[0-9]{1,3}/|"], True),
        (["name~=/^extract/"], False),
    ],
)
def test_selects(filters, passes):
    assert parse_filters(filters)(SNAPSHOT) is passes


@pytest.mark.parametrize("text", ["name=a", "name==", "==a", 'name=="a', "name~=(", "kind==view,", r'name=="\q"'])
def test_refuses_what_does_not_parse(text):
    with pytest.raises(Invalid, match="cannot read the filter"):
        parse_filters([text])
