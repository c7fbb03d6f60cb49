"""The daemon: a small supervisor, and the serving process that it keeps alive."""
