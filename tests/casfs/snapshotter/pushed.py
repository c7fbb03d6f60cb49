"""Images in a registry, with the names by which containerd knows their layers."""

import hashlib
import uuid
from typing import NamedTuple

from indexer.chains import chain_ids
from tests.support.layers import oci_image, push


class Pushed(NamedTuple):
    source: str
    reference: str
    chain_ids: list[str]


def push_layers(layout, registry, *layers):
    name = uuid.uuid4().hex
    source = oci_image(layout, *layers, tag=name, config={"Env": ["PATH=/bin"]})
    diff_ids = [f"sha256:{hashlib.sha256(tar).hexdigest()}" for tar in layers]
    return Pushed(source, push(source, registry, f"app:{name}"), chain_ids(diff_ids))
