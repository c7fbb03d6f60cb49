"""What `casfs-runc` runs for `create`. Unless this has restored the container, that goes on to `runc create`."""

import os
import sys

from cache_tiers.errors import Error, NotFound
from casfs import settings
from casfs.control.client import Client
from casfs.control.operations import Operations
from casfs.pods.bundle import Bundle
from casfs.pods.node_runtime import add_node_edits, check_gpus_can_be_given
from casfs.pods.outcomes import Reporter
from casfs.pods.overlays import lazy_tree
from casfs.pods.refusals import find_refusal

_DAEMON_SECONDS = 30


def _start(client: Client, bundle: Bundle, report: Reporter) -> None:
    check_gpus_can_be_given(bundle)
    options = bundle.pod_options()
    if options.never:
        raise NotFound("the pod has the annotation casfs/restore: never")
    if refusal := find_refusal(bundle):
        raise Error(refusal)
    trees = {target: tree for target, path in bundle.trees().items() if (tree := lazy_tree(path))}
    if "/" not in trees:
        raise Error("the image was not pulled lazily: index it")
    trees |= bundle.csi_mounts()  # The daemon passes over those that are not its own.
    node = client.ask(Operations.pod_start, container=bundle.title, pod=bundle.pod_uid, image=bundle.image, trees=trees)
    if not node["checkpoints"] and not options.to_save:
        raise NotFound(node["why_none"] + options.passed_over)
    from casfs.pods.choice import restore_or_save  # Only here, so that a pod with no checkpoint starts sooner.

    add_node_edits(bundle)
    restore_or_save(client, bundle, node, report)


def main() -> None:
    bundle = Bundle(sys.argv[1:])
    client = Client(settings.cache_dir(os.environ.get("CASFS_CACHE_DIR")), start=False, timeout=_DAEMON_SECONDS)
    report = Reporter(client, bundle)
    try:
        _start(client, bundle, report)
    except (Error, OSError) as error:
        # To have no checkpoint, or to want none, is no cause for a warning.
        report("booted", f"booting, as {error}", refused=not isinstance(error, NotFound))


if __name__ == "__main__":
    main()
