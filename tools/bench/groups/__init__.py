"""The jobs, a module for each group. Every module here is loaded, so a new one needs no registration."""
