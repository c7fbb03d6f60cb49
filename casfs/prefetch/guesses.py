"""With no profile to go by, uses the idle link to fetch what a start will probably read next."""

from cache_tiers.fetch.requests import Priority
from cache_tiers.fetch.spans import window_rows
from casfs.node.image import Image


def guess_neighbours(image: Image, row: int) -> None:
    """Packs are in path order, and a program that reads one file of a directory goes on to those near it."""
    image.tiers.fetch(image.origin, window_rows(image.origin.locations, row, 1), Priority.GUESS)
