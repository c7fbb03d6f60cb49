"""From an image to an index in a store, and the care of that store. Internal to casfs: no name here is public."""

__all__: list[str] = []
