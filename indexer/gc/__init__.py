"""Deleting what no image needs, safely beside running indexers."""
