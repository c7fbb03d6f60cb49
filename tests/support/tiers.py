"""Parts for testing the tiers without a daemon."""

from cache_tiers.disk.eviction import Need


class Needs:
    """Either nothing in the disk tier is needed, or all of it belongs to a running image."""

    def __init__(self, in_use=False):
        self.in_use = in_use

    def of_file(self, digest):
        return Need.KEPT if self.in_use else Need.LOOSE

    of_document = of_file

    def disputes(self, digest, chunk_list):
        return False

    def of_stretch(self, digest, offset, length):
        return self.of_chunks([])

    def of_chunks(self, keys):
        return Need.RUNNING if self.in_use else Need.LOOSE
