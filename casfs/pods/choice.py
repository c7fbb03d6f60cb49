"""Chooses between restoring a pod's container, booting it, and booting it to save it."""

from cache_tiers.errors import Error, NotFound
from casfs.control.client import Client
from casfs.control.operations import PodOutcome, PodStart
from casfs.pods.bundle import Bundle
from casfs.pods.container import PodContainer
from casfs.pods.outcomes import Reporter
from casfs.pods.restore import restore
from indexer.format.checkpoints import decode_catalog


def restore_or_save(client: Client, bundle: Bundle, node: PodStart, report: Reporter) -> None:
    container = PodContainer(client, bundle, node, report)
    catalog = decode_catalog(bytes.fromhex(node["checkpoints"]), container.plan.image) if node["checkpoints"] else []
    outcome: PodOutcome
    try:
        if not catalog:
            raise NotFound(node["why_none"])
        if (checkpoint := container.plan.choose(catalog)).files.hex() in node["given_up"]:
            raise NotFound(f"checkpoint {checkpoint.id} has failed twice on this node")
    except NotFound as error:
        outcome, why, subject = "booted", str(error), ""
    else:
        subject = checkpoint.files.hex()
        try:
            restore(container, checkpoint)
        except (Error, OSError) as error:
            outcome, why = "restore_failed", f"checkpoint {checkpoint.id} did not restore: {error}"
        else:
            return report("restored", f"restored checkpoint {checkpoint.id}", subject)
    refused = False
    if container.options.to_save:
        from casfs.pods.election import Taken
        from casfs.pods.saver import start_saver

        try:
            start_saver(container, catalog)
            why += "; it will be saved once it is ready"
        except (Error, OSError) as error:
            container.release()
            why += f"; it will not be saved, as {error}"
            refused = not isinstance(error, Taken)
    else:
        why += container.options.passed_over
        container.release()
    report(outcome, f"booting, as {why}", subject, refused=refused)
