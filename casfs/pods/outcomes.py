"""Tells what became of a container: in its own log, to the daemon, and in an Event if something is wrong."""

import contextlib
import os
import time

from cache_tiers.errors import Error
from casfs.control.client import Client
from casfs.control.operations import Operations, PodOutcome
from casfs.pods.bundle import Bundle
from casfs.text import printable

_EVENT_REASONS = {"booted": "CheckpointRefused", "save_failed": "CheckpointRefused", "restore_failed": "RestoreFailed"}


class Reporter:
    def __init__(self, client: Client, bundle: Bundle) -> None:
        self._client = client
        self._bundle = bundle
        # Our standard error is the container's. Held open for writing, it would keep containerd from seeing its end.
        self.log = os.open("/proc/self/fd/2", os.O_PATH)

    def say(self, message: str) -> None:
        """Write to the container's log alone."""
        with contextlib.suppress(OSError):
            log = os.open(f"/proc/self/fd/{self.log}", os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(log, f"casfs: {printable(message)}\n".encode())
            finally:
                os.close(log)

    def __call__(self, outcome: PodOutcome, message: str, subject: str = "", *, refused: bool = False) -> None:
        """`subject` names what was restored or has failed, so that the daemon can give up on it.

        A boot is `refused` if the pod can have no checkpoint as it is, rather than just having none yet.
        """
        if refused or outcome in ("save_failed", "restore_failed"):
            from casfs.pods.events import PodEvent, leave_event  # Only here, so that other pods start sooner.

            bundle = self._bundle
            container = bundle.namespace, bundle.pod, bundle.pod_uid, bundle.name
            event = PodEvent(*container, _EVENT_REASONS[outcome], printable(message), time.time())
            leave_event(self._client.layout.events, event)
        self.say(message)
        with contextlib.suppress(Error, OSError):
            self._client.ask(
                Operations.pod_outcome,
                container=self._bundle.title,
                pod=self._bundle.pod_uid,
                outcome=outcome,
                message=message,
                subject=subject,
            )
