"""What tools/try-kubernetes runs."""
