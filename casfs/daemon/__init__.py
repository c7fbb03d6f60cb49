"""The daemon: a small holder, and the serving process that it keeps alive."""
