"""After a repair has stored chunks again, points the store's other images and layer records at the new copies."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from cache_tiers.digest import Digest, parse_digest
from cache_tiers.errors import Damaged, NotFound, Unsupported
from cache_tiers.locations import LOCATIONS, ChunkTable, Locations
from cache_tiers.packs import Location
from cache_tiers.stores.base import Store
from indexer.format.layers import LAYER, placements
from indexer.format.metadata import image_key, load_index, load_locations, stored_images
from indexer.repair.pack_check import PackChecker


def relocate_chunks(
    store: Store, checker: PackChecker, places: Mapping[Digest, Location], warn: Callable[[str], None]
) -> int:
    """Return how many images changed. Chunks that `places` lacks are left for their own source to repair."""

    def relocated(chunks: ChunkTable, old: Locations) -> Locations | None:
        before = list(placements(chunks, old))
        after = [at if (new := places.get(chunk, at)) == at or checker.holds(at) else new for chunk, at in before]
        return Locations.of(after) if after != [at for _, at in before] else None

    count = 0
    keys = [info.key for info in store.list("layers/")]
    keys += [image_key(image, "index") for image in stored_images(store)]
    for key in keys:
        try:
            if key.startswith("layers/"):
                record = LAYER.decode(store.get(key), key)
                if locations := relocated(record.chunks, Locations(record.locations)):
                    store.put(key, LAYER.encode(replace(record, locations=locations.tables)))
            else:
                index = load_index(store, parse_digest(key.split("/")[1]))
                if locations := relocated(index.chunks, load_locations(store, index)):
                    store.put(image_key(index.digest, "locations"), LOCATIONS.encode(locations.tables))
                    count += 1
        except (NotFound, Damaged, Unsupported) as error:
            warn(f"cannot repair {key} from this source: {error}")
    return count
