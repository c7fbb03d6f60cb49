"""Images in a registry, with the names by which containerd knows their layers."""

import hashlib
import uuid
from typing import NamedTuple

import requests

from indexer.format.chains import chain_ids
from tests.support.layers import oci_image, push


class Pushed(NamedTuple):
    archive: str
    """The same image before it was pushed."""
    reference: str
    chain_ids: list[str]
    blobs: list[str]

    @property
    def source(self):
        """A pod's pull is lazy only from a repository that the store knows to hold the image."""
        return f"docker://{self.reference}"

    def downloaded_by(self, containerd):
        return [containerd.has_blob(digest) for digest in self.blobs]


def push_layers(layout, registry, *layers, repository="app"):
    name = uuid.uuid4().hex
    source = oci_image(layout, *layers, tag=name, config={"Env": ["PATH=/bin"], "Cmd": ["sleep", "120"]})
    diff_ids = [f"sha256:{hashlib.sha256(tar).hexdigest()}" for tar in layers]
    reference = push(source, registry, f"{repository}:{name}")
    url = f"{registry.url}/v2/{repository}/manifests/{name}"
    manifest = requests.get(url, headers={"Accept": "application/vnd.oci.image.manifest.v1+json"}, timeout=10).json()
    return Pushed(source, reference, chain_ids(diff_ids), [blob["digest"] for blob in manifest["layers"]])
