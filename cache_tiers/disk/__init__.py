"""The disk tier: what it holds, in which order it evicts, and how it recovers."""
