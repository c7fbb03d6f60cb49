"""Keeps connections to the daemon's store open while the node is idle, so that a start does not wait for handshakes.

The first requests also find the credentials, parse the CA bundle and work out the bucket's address.
"""

import functools

import structlog
import trio

from cache_tiers.errors import Denied, Error, NotFound
from cache_tiers.stores.base import NoStore
from cache_tiers.tasks import blocking, together
from casfs.node.open_images import OpenImages
from indexer.format import marker

_IDLE_SECONDS = 15
"""Amazon S3 closes a connection that has been idle for about 20 seconds."""
_LONGEST_PAUSE = 600

log = structlog.get_logger()


async def _ask(open_images: OpenImages, url: str) -> None:
    store = await open_images.store(url)
    try:
        await blocking(store.unmetered.get, marker.KEY)
    except Denied:
        open_images.forget_store(store)  # The right credentials may be in place by the time of the first mount.
        raise
    except NoStore:
        raise
    except NotFound:
        pass  # Nothing has been indexed yet, but the connection stands.


async def keep_connected(open_images: OpenImages, url: str, count: int) -> None:
    """A store that fails gets one request at a time, less and less often. Its failure is for mounts to report."""
    ask = functools.partial(_ask, open_images, url)
    pause, answers = _IDLE_SECONDS, False
    while True:
        try:
            if not answers:
                await ask()
            await together(*[ask] * count)  # Requests that overlap each take a connection of their own.
            pause, answers = _IDLE_SECONDS, True
        except Exception as error:
            pause, answers = min(2 * pause, _LONGEST_PAUSE), False
            if not isinstance(error, Error):
                log.exception("cannot keep connections to the store")
        await trio.sleep(pause)
