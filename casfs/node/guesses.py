"""With no profile to go by, uses the idle link to fetch what a start will probably read next."""

from cache_tiers.flights import Why
from cache_tiers.spans import window_rows
from casfs.node.image import Image


def guess_neighbours(image: Image, row: int) -> None:
    """Packs are in path order, and a program that reads one file of a directory goes on to those near it."""
    import os
    for step in [int(x) for x in os.environ.get("X_STEPS", "1").split(":") if x]:
        image.tiers.fetch(image.origin, window_rows(image.origin.locations, row, step), Why.GUESS)
