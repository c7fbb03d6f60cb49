"""The indexer's Deployment. It keeps no state: after a restart it sees every pod again, and finds its Jobs by name."""

import json
import queue
import threading
import time
from typing import NoReturn

import cachetools
import click
import structlog
from lightkube import Client, KubeConfig
from lightkube.resources.core_v1 import Pod

from cache_tiers.errors import Error
from cache_tiers.stores.opener import open_store
from casfs.logs import configure_logs
from deploy.indexing.jobs import Jobs
from deploy.indexing.pods import Wanted, images_of

# An image is looked after for this long after the last change of a pod that has it.
_REMEMBERED = 24 * 3600
_MOST_IMAGES = 5000
_RETRY = 5
_WATCH_SECONDS = 300

log = structlog.get_logger()


def _watch(client: Client, namespace: str, seen: "queue.SimpleQueue[Wanted]") -> NoReturn:
    """A new watch begins with the pods that there are, so nothing is lost when one breaks or expires."""
    while True:
        try:
            for _, pod in client.watch(Pod, namespace=namespace, server_timeout=_WATCH_SECONDS, resource_version="0"):
                for image in images_of(pod.to_dict()):
                    seen.put(image)
        except Exception as error:
            log.warning("the watch has ended, and begins again", namespace=namespace, error=repr(error))
        time.sleep(_RETRY)


@click.command()
@click.option("--namespace", "namespaces", multiple=True, required=True, help="Watch the pods here.")
@click.option("--store", envvar="CASFS_STORE", required=True)
@click.option("--job", envvar="CASFS_JOB", required=True, help="A Job without its name and arguments, as JSON.")
@click.option("--index-option", "options", multiple=True, help="Passed on to `casfs index`.")
@click.option("--parallel", type=click.IntRange(1), default=2, help="The most Jobs that run at once.")
@click.option("--every", type=click.FloatRange(0.1), default=120, help="Seconds between looks for learned records.")
def main(
    namespaces: tuple[str, ...], store: str, job: str, options: tuple[str, ...], parallel: int, every: float
) -> None:
    configure_logs("json")
    # The proxy and the CA in the environment are for the store, and not for the API server.
    client, seen = Client(KubeConfig.from_env(), trust_env=False), queue.SimpleQueue[Wanted]()
    try:
        jobs = Jobs(client, open_store(store), json.loads(job), list(options), parallel)
    except Error as error:
        raise click.ClickException(str(error)) from error
    for namespace in namespaces:
        threading.Thread(target=_watch, args=[client, namespace, seen], daemon=True).start()
    images: cachetools.TTLCache[Wanted, None] = cachetools.TTLCache(_MOST_IMAGES, _REMEMBERED)
    due: list[Wanted] = []
    looked = time.monotonic()
    while True:
        time.sleep(min(every, _RETRY if due else 1))
        while not seen.empty():
            if (image := seen.get()) not in images:
                due.append(image)
            images[image] = None
        if time.monotonic() > looked + every:
            due, looked = list(dict.fromkeys([*due, *images])), time.monotonic()
        try:
            due = jobs.start_for(due) if due else []
        except Exception as error:  # To exit would cost minutes of back-off for each outage of the API server.
            log.warning("cannot list the cluster's Jobs, and will try again", error=repr(error))


main()
