"""The FUSE views of images, and sessions that outlive the process that serves them."""
