"""The policies in docs/ci.md, as MinIO enforces them."""

import re
from pathlib import Path

import boto3
import pytest

from tests.support.layers import busybox_image

pytestmark = pytest.mark.conda


def test_each_policy_allows_its_job(minio, s3_store, node, tmp_path):
    page = (Path(__file__).parents[2] / "docs/ci.md").read_text()
    place = s3_store.removeprefix("s3://")
    page = page.replace("example-images/casfs", place).replace("example-images", minio.bucket)
    keys = [minio.env["AWS_ACCESS_KEY_ID"], minio.env["AWS_SECRET_ACCESS_KEY"]]
    sts = boto3.Session(*keys, region_name="us-east-1").client("sts", endpoint_url=minio.url)

    def role(policy):
        granted = sts.assume_role(RoleArn="arn:aws:iam::111122223333:role/test", RoleSessionName="test", Policy=policy)
        names = {
            "ACCESS_KEY_ID": "AccessKeyId",
            "SECRET_ACCESS_KEY": "SecretAccessKey",
            "SESSION_TOKEN": "SessionToken",
        }
        env = {**minio.env, **{f"AWS_{name}": granted["Credentials"][field] for name, field in names.items()}}
        return lambda *args, **options: node("--store", s3_store, *args, env=env, **options)

    def stored(prefix):
        listing = minio.client().list_objects_v2(Bucket=minio.bucket, Prefix=f"{place.partition('/')[2]}/{prefix}")
        return listing["KeyCount"]

    reading, learning, claiming, *others = re.findall(r"```json\n(.*?)```", page, re.DOTALL)
    added = [reading.replace('"Statement": [', f'"Statement": [{each},') for each in (learning, claiming)]
    reader, learner, claimer, indexer, collector = map(role, [reading, *added, *others])
    source = busybox_image(tmp_path / "img")
    assert reader("index", source, "app", check=False).returncode
    assert learner("index", source, "app", check=False).returncode
    assert stored("") == 0
    indexer("index", source, "app")
    assert stored("gc/writers/") == 0
    reader("verify", "app")
    assert stored("packs/") == 1
    node.env["CASFS_LEARN"] = "true"
    learner("run", "app", "true")
    node.settle()
    assert stored("learned/") == 1
    collector("rm", "app")
    for _ in range(2):
        collector("gc", "--grace", "0s")
    assert stored("packs/") == 0
    # An indexer's first write is the lease that a node may write too.
    assert claimer("index", source, "app", check=False).returncode
    assert (stored("gc/writers/"), stored("packs/"), stored("names/")) == (1, 0, 0)
