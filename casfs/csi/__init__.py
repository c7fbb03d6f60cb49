"""A CSI driver, through which any pod mounts an image of the store as a read-only inline volume."""

DRIVER = "casfs"
