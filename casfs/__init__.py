"""The node and the `casfs` command. `__version__` is the only public Python name: see docs/compatibility.md."""

__version__ = "0.1.0"
__all__ = ["__version__"]
