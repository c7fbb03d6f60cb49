"""Installs and upgrades casfs as a service of the host, from a pod or from a shell."""
