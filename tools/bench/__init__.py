"""The benchmark: casfs beside containerd and a warm start, in one run. tools/benchmark starts it."""
