"""`casfs profile`: record what a start reads, and publish that."""

import itertools
import math
import time
from pathlib import Path

import click

from cache_tiers.errors import Error, NotFound
from casfs.checkpoints.processes import container_pids
from casfs.cli.options import Duration, json_option
from casfs.cli.output import print_json, printable, size, warn
from casfs.cli.run import ContainerCommand, container_options
from casfs.containers.container import Container
from casfs.containers.images import Images, mounted_images
from casfs.containers.readiness import succeeds, wait_until
from casfs.containers.request import Request
from casfs.containers.runtimes import find_runtime
from casfs.control.client import Client
from casfs.control.operations import Operations, Published, Reads


@click.command(cls=ContainerCommand)
@container_options
@click.option(
    "--duration",
    type=Duration(),
    metavar="TIME",
    help="Stop after this long. With --ready-cmd or --first-work: give up after this long.",
)
@click.option("--ready-cmd", metavar="COMMAND", help="Stop once this shell command, run on the host, succeeds.")
@click.option(
    "--first-work",
    metavar="COMMAND",
    help="A shell command, run on the host until it succeeds, that gives the container typical work. "
    "It follows --ready-cmd, and the recording stops after it.",
)
@click.option("--replace", is_flag=True, help="Start a new profile, instead of adding to the one that is there.")
@click.option(
    "--learned", is_flag=True, help="Run nothing: merge what nodes with --learn have recorded. Needs no root."
)
@json_option
def profile(
    image: str,
    request: Request,
    store: str,
    cache_dir: Path,
    duration: float | None,
    ready_cmd: str | None,
    first_work: str | None,
    replace: bool,
    learned: bool,
    as_json: bool,
) -> None:
    """Run a container, and publish what it reads as IMAGE's profile. Needs root.

    Every later start fetches the profile ahead of the container. The container's output goes to standard error.
    Each image of a --mount gets a profile of its own. A command that fails publishes nothing.
    """
    if learned:
        if request._replace(runtime=None) != Request() or duration or ready_cmd or first_work:
            raise click.UsageError("--learned runs no container: leave out the command and its options")
        return _merge(store, image, replace, as_json)
    runtime = find_runtime(request.runtime)
    steps = {
        option: command for option, command in (("--ready-cmd", ready_cmd), ("--first-work", first_work)) if command
    }
    client = Client(cache_dir)
    with mounted_images(client, store, image, request.mounts, warn, prefetch=False, record=True) as images:
        with Container(runtime, images, request) as container:
            deadline = time.monotonic() + (duration or math.inf)
            for option, command in itertools.islice(steps.items(), 1):
                if succeeds(command, container, deadline):
                    raise Error(f"{option} succeeds before the container has started: stop whatever answers it")
            container.boot(stdout=2)
            _record(container, duration, steps)
            mapped = _mapped_reads(container, images)
        reads = {digest: _recorded(client, images, digest) + each for digest, each in mapped.items()}
        until_ready = bool(ready_cmd) and not first_work
        summary, *others = _publish(client, store, image, images, reads, container.process.args, replace, until_ready)
    mounts = [
        {"image": mount.image, "target": mount.target, **each}
        for mount, each in zip(request.mounts, others, strict=True)
    ]
    if as_json:
        print_json({**summary, "mounts": mounts})
        return
    names = [image, *(f"{mount.image} on {mount.target}" for mount in request.mounts)]
    for name, each in zip(names, [summary, *others], strict=True):
        click.echo(f"{printable(name)}: the profile holds {each['files']} files, {size(each['bytes'])}")


def _merge(url: str, image: str, replace: bool, as_json: bool) -> None:
    from cache_tiers.stores.opener import open_store
    from casfs.control.published import summary_of
    from indexer.format.metadata import load_index, load_locations
    from indexer.format.names import current_images, parse_image, resolve
    from indexer.profiles.learned import merge_learned
    from indexer.profiles.publish import profile_of, set_lineage

    store, ref = open_store(url), parse_image(image)
    index = load_index(store, resolve(store, ref))
    merged = merge_learned(store, index, load_locations(store, index), replace=replace)
    if merged.starts and index.digest in current_images(store, ref._replace(digest=None)).values():
        set_lineage(store, ref.name, index)
    if not merged.profile and not merged.left_out:
        raise NotFound(f"nothing has been learned of {image}: start it on a node whose daemon has --learn")
    summary = summary_of(index, merged.profile or profile_of(index, [], [], {}), merged.bytes_added)
    if as_json:
        return print_json({**summary, "starts_merged": merged.starts, "starts_left_out": merged.left_out})
    click.echo(
        f"{printable(image)}: merged {merged.starts} starts and left out {merged.left_out}; "
        f"the profile holds {summary['files']} files, {size(summary['bytes'])}"
    )


def _recorded(client: Client, images: Images, digest: str) -> Reads:
    """An image that is mounted twice gets the reads of both mounts."""
    mounts = (mount for mount in images.mounts if mount.digest == digest)
    return [read for mount in mounts for read in client.ask(Operations.recorded, id=mount.id)]


def _publish(
    client: Client,
    store: str,
    image: str,
    images: Images,
    reads: dict[str, Reads],
    command: list[str],
    replace: bool,
    until_ready: bool,
) -> list[Published]:
    """Return a summary for each mount, the root first."""
    return [
        client.ask(
            Operations.publish_profile,
            store=store,
            digest=mount.digest,
            name=name,
            command=command,
            reads=reads[mount.digest],
            replace=replace,
            until_ready=until_ready,
        )
        for name, mount in zip([image, *(volume.image for volume in images.volumes)], images.mounts, strict=True)
    ]


def _mapped_reads(container: Container, images: Images) -> dict[str, Reads]:
    """Return, by each image's digest, a read of all of each weights file that the container has mapped."""
    from casfs.containers.mapped_weights import mapped_weights

    reads: dict[str, Reads] = {mount.digest: [] for mount in images.mounts}
    for mount, path, length in mapped_weights(images, container_pids(container) if container.wait(0) is None else []):
        reads[mount.digest].append((path, 0, length))
    return reads


def _record(container: Container, duration: float | None, steps: dict[str, str]) -> None:
    """Return once each option's command has succeeded in turn, or with none, once the container or the time ends.

    Raise if the start failed, since its reads would make a bad profile.
    """
    deadline = time.monotonic() + (duration or math.inf)
    left = dict(steps)

    def all_done() -> bool:
        for option, command in list(left.items()):
            if not succeeds(command, container, deadline):
                return False
            del left[option]
        return bool(steps)

    if wait_until(container, all_done, deadline):
        return
    if container.interrupted:
        problem = "the recording was interrupted: end a server's with --duration, --ready-cmd or --first-work"
    elif container.wait(0) is None:
        if not left:
            return
        problem = f"{next(iter(left))} did not succeed within {duration:g} s on the host: check it, or wait longer"
    elif status := container.finish():
        problem = f"the command exited with status {status}: try it with `casfs run`"
    elif left and not all_done():
        problem = f"the command ended before {next(iter(left))} succeeded: check both"
    else:
        return
    raise Error(f"nothing was published, as {problem}")
