"""After a repair has stored chunks again, points the store's other images and layer records at the new copies."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from cache_tiers.digest import Digest, parse_digest
from cache_tiers.errors import Damaged, NotFound, Unsupported
from cache_tiers.locations import LOCATIONS, ChunkTable, Locations
from cache_tiers.packs import Location
from cache_tiers.stores.base import Store
from indexer.format.layers import LAYER, placements
from indexer.format.metadata import image_key, load_index, load_locations
from indexer.repair.pack_check import Soundness


def mend_store(
    store: Store, soundness: Soundness, places: Mapping[Digest, Location], warn: Callable[[str], None]
) -> int:
    """Return how many images changed. Chunks that `places` lacks are left for their own source to repair."""

    def mended(chunks: ChunkTable, old: Locations) -> Locations | None:
        before = list(placements(chunks, old))
        after = [at if (new := places.get(chunk, at)) == at or soundness.holds(at) else new for chunk, at in before]
        return Locations.of(after) if after != [at for _, at in before] else None

    def mend_layer(key: str) -> bool:
        record = LAYER.decode(store.get(key), key)
        if locations := mended(record.chunks, Locations(record.locations)):
            store.put(key, LAYER.encode(replace(record, locations=locations.tables)))
        return False

    def mend_image(key: str) -> bool:
        index = load_index(store, parse_digest(key.split("/")[1]))
        if locations := mended(index.chunks, load_locations(store, index)):
            store.put(image_key(index.digest, "locations"), LOCATIONS.encode(locations.tables))
        return bool(locations)

    work = [(mend_layer, info.key) for info in store.list("layers/")]
    work += [(mend_image, info.key) for info in store.list("images/") if info.key.endswith("/index")]
    count = 0
    for mend, key in work:
        try:
            count += mend(key)
        except (NotFound, Damaged, Unsupported) as error:
            warn(f"cannot mend {key} from this source: {error}")
    return count
