"""What a pod's author may and may not ask of the driver."""

from pathlib import Path

import pytest

from cache_tiers.errors import Denied, Error
from cache_tiers.stores.directory import DirectoryStore
from casfs.csi.access import Access, check_in_store
from casfs.csi.requests import parse_request, real_target
from indexer.format.names import ImageRef, publish_name

TARGET = Path("/kubelet/pods/1234/volumes/kubernetes.io~csi/model/mount")
POD = {"csi.storage.k8s.io/pod.namespace": "serving", "csi.storage.k8s.io/pod.uid": "1234"}
GRANTS = " serving = shared/ ,\r\n*=registry.example:5000/models/gpt  other=secret/,"


def image_of(attributes, read_only=True):
    return str(parse_request(TARGET, read_only, POD | attributes, Access(GRANTS)).image)


@pytest.mark.parametrize(
    "name",
    ["serving/a:1", "serving/a/b:1", "public/a:1", "shared/a:1", "registry.example:5000/models/gpt:1"],
)
def test_a_pod_mounts_its_own_public_and_granted_names(name):
    assert image_of({"image": f" {name}\n"}) == name


@pytest.mark.parametrize(
    "name",
    ["serving", "serving-2/a", "Serving/a", "other/serving/a", "secret/a", "registry.example:5000/models/gpt-private"],
)
def test_it_mounts_no_other(name):
    with pytest.raises(Denied, match=f"serving may not mount {name}, only names under serving/, public/, shared/"):
        image_of({"image": name})


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({}, "names no image"),
        ({"image": "serving/../other/a"}, "is not an image name"),
        ({"image": "serving/a", "store": "s3://mine"}, "has no attribute 'store'"),
        ({"image": "serving/a", "csi.storage.k8s.io/pod.uid": "guessed"}, "needs podInfoOnMount"),
        ({"image": "serving/a", "csi.storage.k8s.io/pod.namespace": ""}, "needs podInfoOnMount"),
    ],
)
def test_a_wrong_volume_is_refused_by_its_cause(attributes, message):
    with pytest.raises(Error, match=message):
        image_of(attributes)


def check(store, ref, grants=""):
    request = parse_request(TARGET, True, POD | {"image": str(ref)}, Access(grants))
    check_in_store(store, request.image, request.granted)


@pytest.mark.parametrize("source", ["docker.io/serving/app@sha256:0", "hf:Serving/app@0", ""])
def test_a_namespace_gets_no_image_that_only_shares_its_name(tmp_path, source):
    store, ref = DirectoryStore(tmp_path), ImageRef("serving/app")
    for digest in b"1" * 32, b"2" * 32:
        publish_name(store, ref, {"linux/amd64": digest}, sources={"linux/amd64": source})
    for asked in ref, ref._replace(digest=b"1" * 32), ref._replace(digest=b"2" * 32):
        with pytest.raises(Denied, match=r"add serving/app to csi\.allow\.serving"):
            check(store, asked)
        check(store, asked, "serving=serving/app")


@pytest.mark.parametrize("source", ["folder", "hf:other/app@0", "docker.io/serving-2/app@0", "ghcr.io/serving/app@0"])
def test_a_name_becomes_the_namespaces_once_it_is_indexed_from_elsewhere(tmp_path, source):
    store, ref, images = DirectoryStore(tmp_path), ImageRef("serving/app"), {"linux/amd64": b"1" * 32}
    publish_name(store, ref, images)
    with pytest.raises(Denied, match=r"by casfs 0\.1\.0"):
        check(store, ref)
    for _ in range(2):
        publish_name(store, ref, images, sources={"linux/amd64": source})
    check(store, ref)
    assert len(list(store.list("history/"))) == 2


def test_a_volume_must_say_that_it_is_read_only():
    with pytest.raises(Error, match="add readOnly: true"):
        image_of({"image": "serving/a"}, read_only=False)


@pytest.mark.parametrize("grants", ["shared/", "team=", "team=/", "team=*", "Team=a", "a=b=c"])
def test_a_wrong_grant_is_refused(grants):
    with pytest.raises(Error, match="is not NAMESPACE=NAME"):
        Access(grants)


def test_a_target_lies_in_a_pods_folder_wherever_that_is_linked_to(tmp_path):
    (tmp_path / "disk/pods").mkdir(parents=True)
    (kubelet := tmp_path / "kubelet").symlink_to("disk")
    assert real_target(kubelet, f"{kubelet}/pods/1/mount") == tmp_path / "disk/pods/1/mount"
    for text in ("", f"{tmp_path}/elsewhere", f"{kubelet}/pods/../plugins/x", f"{kubelet}/pods/.."):
        with pytest.raises(Error, match="give --csi the kubelet's --root-dir"):
            real_target(kubelet, text)
