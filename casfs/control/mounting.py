"""Mounting on a directory of the caller's, for `casfs mount` and the Python API."""

import os
from typing import Unpack

from cache_tiers.errors import Error
from casfs.control.client import OTHER_NAMESPACE, Client
from casfs.control.operations import Mounted, MountOptions, Operations


def mount(client: Client, store: str, image: str, **options: Unpack[MountOptions]) -> Mounted:
    reply = client.ask(Operations.mount, id=os.urandom(8).hex(), store=store, image=image, **options)
    if not os.path.ismount(reply["target"]):
        client.ask(Operations.umount, target=reply["target"])
        raise Error(OTHER_NAMESPACE)
    return reply
