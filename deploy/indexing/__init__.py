"""The chart's indexer: watches pods, and starts Jobs that index their images and merge what nodes have learned."""
