"""Stores: flat spaces of keys and bytes, behind one interface."""
