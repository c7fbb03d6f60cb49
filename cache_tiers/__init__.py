"""Reads verified chunks by digest, through memory, disk and a store. Internal to casfs: no name here is public."""

__all__: list[str] = []
