"""Refusals that containerd and the kubelet tell apart by their gRPC status."""

from cache_tiers.errors import Error


class Exists(Error):
    """The name is taken, or the layer needs no download."""


class Invalid(Error):
    """The request makes no sense, whatever the state."""
