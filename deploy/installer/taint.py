"""Take the start-up taint off this pod's node, so that the pods which waited for casfs may come."""

import os
from pathlib import Path
from typing import Any

import requests
import structlog
import tenacity

from cache_tiers.errors import Error

log = structlog.get_logger()

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def _request(method: str, node: str, patch: object = None) -> Any:
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}", "") for part in ("HOST", "PORT"))
    if not host:
        raise Error("a start-up taint can only be removed from a pod")
    url = f"https://{f'[{host}]' if ':' in host else host}:{port}/api/v1/nodes/{node}"
    token = (_ACCOUNT / "token").read_text()
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"}
    reply = requests.request(method, url, json=patch, headers=headers, verify=str(_ACCOUNT / "ca.crt"), timeout=10)
    reply.raise_for_status()
    return reply.json()


# Other controllers change a new node all the time, and on a new node the cluster's network may still be coming up.
@tenacity.retry(
    retry=tenacity.retry_if_exception_type(requests.RequestException),
    stop=tenacity.stop_after_delay(60),
    wait=tenacity.wait_exponential(0.2, max=5),
    reraise=True,
)
def _remove(node: str, key: str) -> None:
    found = _request("GET", node)
    taints = found["spec"].get("taints", [])
    if (kept := [taint for taint in taints if taint["key"] != key]) != taints:
        # With the version, the server refuses the change if another has come between.
        version = {"resourceVersion": found["metadata"]["resourceVersion"]}
        _request("PATCH", node, {"metadata": version, "spec": {"taints": kept}})
        log.info("start-up taint removed", node=node, taint=key)


def remove_taint(node: str, key: str) -> None:
    try:
        _remove(node, key)
    except requests.RequestException as error:
        raise Error(f"cannot remove the taint {key} from the node {node}: {error}") from error
