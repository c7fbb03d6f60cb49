"""Read layers and sources whole, so that tests can compare them."""

import subprocess

from indexer.sources.blocks import BlockStream
from indexer.sources.opener import SourceOptions, open_source
from indexer.sources.tar import TarReader


def with_data(entries):
    return [(entry, b"".join(iter(lambda b=body: b.read(70_000), b"")) if body else b"") for entry, body in entries]


def read_tar(data, block=1 << 20):
    blocks = (data[start : start + block] for start in range(0, len(data), block))
    return with_data(TarReader(BlockStream(blocks), "layer 7").entries())


def read_layers(image):
    return [with_data(layer.entries(lambda count: None)) for layer in image.layers]


def read_source(text, **options):
    """Return the layers of a source's one image, each a list of entries and their data."""
    with open_source(text, SourceOptions(**options)) as source:
        (image,) = source.images
        return read_layers(image)


def describe(text, **options):
    with open_source(text, SourceOptions(**options)) as source:
        return source.default_name, [image.platform for image in source.images]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, timeout=60, **options).stdout


def skopeo_copy(*arguments):
    run("skopeo", "--insecure-policy", "copy", "-q", *arguments)
