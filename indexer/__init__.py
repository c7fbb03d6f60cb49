"""From an image to an index in a store, and that store's upkeep. Internal to casfs: no name here is public."""

__all__: list[str] = []
