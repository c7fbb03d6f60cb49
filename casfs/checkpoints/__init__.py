"""Saving an initialised container in the store, and restoring it."""
