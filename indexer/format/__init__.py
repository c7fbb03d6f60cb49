"""The objects in a store, which nodes read too."""
