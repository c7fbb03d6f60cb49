"""Keep the plan's images on the node, and release those that have left the plan."""

import structlog

from cache_tiers.errors import Error
from deploy.installer.host import Host
from deploy.installer.plan import Plan

log = structlog.get_logger()

_TIME_LIMIT = 3600


def _casfs_warm(host: Host, plan: Plan, *arguments: str) -> bool:
    try:
        host.run(plan.casfs, "warm", *arguments, timeout=_TIME_LIMIT)
    except Error as error:
        log.warning("will try again", reason=str(error))
        return False
    return True


def keep_warm(host: Host, plan: Plan) -> None:
    """An image that fails, perhaps because it is not indexed yet, holds up neither the others nor the node."""
    # Pins that someone made by hand are not in this list, and so are left alone.
    record = f"{plan.prefix}/pinned.txt"
    wanted = {entry.image for entry in plan.warm}
    recorded = set((host.read(record) or b"").decode().split())
    stuck = {image for image in sorted(recorded - wanted) if not _casfs_warm(host, plan, "--unpin", image)}
    if wanted | stuck != recorded:
        host.write(record, "\n".join(sorted(wanted | stuck)).encode())
    for entry in plan.warm:
        if _casfs_warm(host, plan, "--pin", *["--all"] * entry.all, entry.image):
            log.info("warm", image=entry.image, all=entry.all)
