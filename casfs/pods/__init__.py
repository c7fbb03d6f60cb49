"""Restores and saves the containers of Kubernetes pods, as the runtime `casfs-runc`."""
