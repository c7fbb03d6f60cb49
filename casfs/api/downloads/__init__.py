"""`casfs download`: an image's files as a local folder, with no root, FUSE or daemon."""
