"""The chaos run: readers that check every byte while the daemon is killed, the store fails and the cache churns."""
