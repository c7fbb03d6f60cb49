"""The folder that holds a checkpoint's files: the runtime's images of the memory, and layers of changed files."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from cache_tiers.errors import Error
from casfs.checkpoints.layer import apply_layer, save_layer
from casfs.containers.namespaces import confined
from casfs.containers.request import Volume

MEMORY = "memory"
_LAYER = "layer"
_SCRATCH = "scratch"
"""Has a layer for each volume that is saved with the container, numbered in the order of their paths."""


def scratch_layers(files: Path, volumes: Sequence[Volume]) -> list[tuple[Path, Path]]:
    """Return each scratch volume's layer among a checkpoint's files, and its folder on the node."""
    ordered = sorted(volumes, key=lambda volume: volume.target)
    return [(files / _SCRATCH / str(number), Path(volume.source)) for number, volume in enumerate(ordered)]


def save_layers(files: Path, upper: Path, scratch: Sequence[Volume]) -> None:
    save_layer(upper, files / _LAYER)
    for layer, source in scratch_layers(files, scratch):
        layer.parent.mkdir(exist_ok=True)
        confined(source, functools.partial(save_layer, source, layer))


def apply_layers(files: Path, root: Path, scratch: Sequence[Volume]) -> None:
    try:
        apply_layer(files / _LAYER, root)
        for layer, target in scratch_layers(files, scratch):
            if os.listdir(layer / "changed"):
                confined(target, functools.partial(apply_layer, layer, target))
    except OSError as error:
        raise Error(f"its files could not be put back: {error.strerror}") from error
