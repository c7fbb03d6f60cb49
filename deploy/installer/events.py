"""Turns the warnings that `casfs-runc` leaves on the node into Events of their pods."""

import time
from http import HTTPStatus
from pathlib import Path
from typing import NoReturn

import requests
import structlog

from casfs.pods.events import PodEvent, waiting_events
from deploy.installer import api_server

log = structlog.get_logger()

_POLL_SECONDS = 1
_RETRY_SECONDS = 30
_LONGEST_MESSAGE = 1024
_PASSING = (HTTPStatus.UNAUTHORIZED, HTTPStatus.TOO_MANY_REQUESTS)


def keep_posting_events(folder: Path, node: str) -> NoReturn:
    while True:
        try:
            post_events(folder, node)
        except OSError as error:
            log.warning("pods' events will be posted later", reason=str(error))
            time.sleep(_RETRY_SECONDS)
        time.sleep(_POLL_SECONDS)


def post_events(folder: Path, node: str) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    for path, event in waiting_events(folder):
        try:
            # The name stays the same, so an event whose reply was lost is not made twice.
            api_server.request("POST", f"namespaces/{event.namespace}/events", _manifest(event, path.name, node))
        except requests.HTTPError as error:
            if (status := error.response.status_code) in _PASSING or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                raise
            if status != HTTPStatus.CONFLICT:
                log.warning("an event was refused", pod=f"{event.namespace}/{event.pod}", reason=str(error))
        path.unlink()


def _manifest(event: PodEvent, name: str, node: str) -> dict[str, object]:
    when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(event.time))
    pod = {"apiVersion": "v1", "kind": "Pod", "namespace": event.namespace, "name": event.pod, "uid": event.pod_uid}
    return {
        "metadata": {"name": f"casfs.{name}"},
        "involvedObject": pod | {"fieldPath": f"spec.containers{{{event.container}}}"},
        "type": "Warning",
        "reason": event.reason,
        "message": event.message[:_LONGEST_MESSAGE],
        "source": {"component": "casfs", "host": node},
        "firstTimestamp": when,
        "lastTimestamp": when,
        "count": 1,
    }
