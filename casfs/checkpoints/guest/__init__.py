"""Code that runs inside a container which is to be saved. `casfs.checkpoints.agents` copies it there.

It runs under the image's own Python, from 3.8 on, so it imports only the standard library and its own modules.
"""
