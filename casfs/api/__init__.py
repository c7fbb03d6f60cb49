"""What the commands and the Python API share. Only the names that `casfs` itself exports are public."""
