"""From a source to a published image: chunk, deduplicate, pack, publish."""
