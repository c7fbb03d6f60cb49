"""Running a container from a mounted image, through an OCI runtime."""
