"""Take the start-up taint off this pod's node, so that the pods which waited for casfs may come."""

import requests
import structlog
import tenacity

from cache_tiers.errors import Error
from deploy.installer import api_server

log = structlog.get_logger()


# Other controllers change a new node all the time, and on a new node the cluster's network may still be coming up.
@tenacity.retry(
    retry=tenacity.retry_if_exception_type(requests.RequestException),
    stop=tenacity.stop_after_delay(60),
    wait=tenacity.wait_exponential(0.2, max=5),
    reraise=True,
)
def _remove(node: str, key: str) -> None:
    found = api_server.request("GET", f"nodes/{node}")
    taints = found["spec"].get("taints", [])
    if (kept := [taint for taint in taints if taint["key"] != key]) != taints:
        # Given the resource version, the server refuses the change if someone else has changed the node meanwhile.
        version = {"resourceVersion": found["metadata"]["resourceVersion"]}
        api_server.request("PATCH", f"nodes/{node}", {"metadata": version, "spec": {"taints": kept}})
        log.info("start-up taint removed", node=node, taint=key)


def remove_taint(node: str, key: str) -> None:
    if not api_server.in_pod():
        raise Error("a start-up taint can only be removed from a pod")
    try:
        _remove(node, key)
    except requests.RequestException as error:
        raise Error(f"cannot remove the taint {key} from the node {node}: {error}") from error
