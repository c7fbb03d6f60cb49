"""Mounts: the system calls, the stacks that they build, and the table that remembers them."""
