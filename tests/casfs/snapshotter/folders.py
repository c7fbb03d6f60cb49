"""A node whose prefixes are plain folders, for testing the snapshotter without a daemon."""

import collections
import hashlib

from cache_tiers.errors import NotFound


def chain(name):
    return f"sha256:{hashlib.sha256(name.encode()).hexdigest()}"


class FolderImages:
    def __init__(self, directory):
        self.directory = directory
        self.trees = {}
        self.sizes = {}
        self.mounted = {}
        self.kept = None
        self.counts = collections.Counter()
        self.asked = []
        self.above = None
        self.failure = None

    def add(self, chain_id):
        self.trees[chain_id] = self.directory / chain_id.removeprefix("sha256:")
        self.trees[chain_id].mkdir(parents=True)
        return self.trees[chain_id]

    def find(self, layer, above):
        self.asked.append(layer.chain_id)
        self.above = above
        if self.failure:
            raise self.failure
        return layer.chain_id in self.trees

    def mount(self, chain_id, owner, ids, name):
        if chain_id not in self.trees:
            raise NotFound("no such chain")
        self.mounted[owner] = chain_id
        return self.trees[chain_id]

    def release(self, owner):
        if self.failure:
            raise self.failure
        self.mounted.pop(owner, None)

    def owners(self):
        return list(self.mounted)

    def keep(self, chain_ids):
        self.kept = set(chain_ids)

    def usage(self, chain_id):
        return self.sizes.get(chain_id, (0, 0))

    def count(self, outcome):
        self.counts[outcome] += 1
