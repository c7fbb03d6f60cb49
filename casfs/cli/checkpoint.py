"""`casfs checkpoint create`, `ls` and `rm`."""

import contextlib
import ipaddress
import shlex
import time
from pathlib import Path
from typing import Any

import click

from cache_tiers.digest import Digest, format_digest
from cache_tiers.errors import Damaged, Error, NotFound, Unsupported
from cache_tiers.stores.base import Store
from cache_tiers.stores.opener import open_store
from casfs.checkpoints.matching import volume_images
from casfs.checkpoints.resume import network_note
from casfs.checkpoints.save import Recipe
from casfs.checkpoints.sockets import format_address
from casfs.cli.options import Duration, json_option, store_option
from casfs.cli.output import print_json, print_table, printable, size, warn
from casfs.cli.run import ContainerCommand, container_options
from casfs.containers.request import Request, container_path
from casfs.control.client import Client
from casfs.pods.launch import NAMESPACE
from indexer.format import checkpoints, names
from indexer.format.checkpoints import Checkpoint


@click.group()
def checkpoint() -> None:
    """Save an initialised container, which `casfs run` then restores instead of booting."""


@checkpoint.command(cls=ContainerCommand)
@container_options
@click.option("--ready-file", metavar="PATH", help="Save the container once it has made this file.")
@click.option("--ready-cmd", metavar="COMMAND", help="Save it once this shell command, run on the host, succeeds.")
@click.option(
    "--first-work",
    metavar="COMMAND",
    help="A shell command, run on the host until it succeeds, that gives the restored container typical work.",
)
@click.option(
    "--timeout",
    type=Duration(),
    metavar="TIME",
    default="10m",
    show_default=True,
    help="How long to wait for each of these.",
)
@click.option(
    "--port",
    "ports",
    multiple=True,
    metavar="[ADDRESS:]PORT",
    help="runsc only: a TCP port to carry into the container, if casfs does not find it. Default address: 127.0.0.1.",
)
@json_option
def create(
    image: str,
    request: Request,
    store: str,
    cache_dir: Path,
    ready_file: str | None,
    ready_cmd: str | None,
    first_work: str | None,
    timeout: float,
    ports: tuple[str, ...],
    as_json: bool,
) -> None:
    """Boot a container, wait until it is ready, and store its memory and its writable layer. Needs root.

    The container is then restored once, as a trial, and runs on for a moment. A checkpoint holds every secret and
    all the random state that its processes had. GPU checkpoints are experimental, and have not yet been run on a GPU.
    """
    from casfs.checkpoints.create import CheckpointCreator

    if bool(ready_file) == bool(ready_cmd):
        raise click.UsageError("give one of --ready-file and --ready-cmd, so that casfs knows when to save")
    if ready_file and (ready_file := container_path(ready_file, "--ready-file")).startswith(
        ("/dev/", "/proc/", "/sys/")
    ):
        raise Error(f"casfs cannot see {ready_file} from outside the container: choose a path such as /tmp/ready")
    recipe = Recipe(ready_file, ready_cmd, first_work, timeout, [_parse_port(text) for text in ports])
    made, added = CheckpointCreator(Client(cache_dir), store, request, recipe, warn).create(image)
    if as_json:
        print_json(_report(made) | {"bytes_added": added})
    else:
        sizes = f"{size(made.size)}, which added {size(added)} to the store"
        click.echo(f"checkpoint {made.id} of {printable(image)}: {sizes}{network_note(made)}")


@checkpoint.command()
@click.argument("image", required=False)
@store_option
@json_option
def ls(image: str | None, store: str, as_json: bool) -> None:
    """List the checkpoints of IMAGE, or all in the store."""
    source = open_store(store)
    if image:
        found = checkpoints.checkpoints_of(source, names.resolve(source, names.parse_image(image)))
    else:
        found = []
        for digest, checkpoint_id in checkpoints.record_keys(source):
            try:
                found.append(checkpoints.load_checkpoint(source, checkpoints.record_key(digest, checkpoint_id)))
            except (NotFound, Damaged, Unsupported) as error:
                warn(f"{error}; `casfs checkpoint rm {checkpoint_id}` removes it")
    reports = [_report(each) for each in sorted(found, key=lambda each: -each.created)]
    if as_json:
        print_json(reports)
    else:
        rows = (
            (
                each["id"],
                each["image"],
                each["namespace"] or "-",
                each["runtime_version"],
                size(each["size"]),
                each["created"],
                shlex.join(each["command"])[:60],
            )
            for each in reports
        )
        print_table(["ID", "IMAGE", "NAMESPACE", "RUNTIME", "SIZE", "CREATED", "COMMAND"], rows)


@checkpoint.command()
@click.argument("targets", nargs=-1, required=True, metavar="ID|IMAGE...")
@store_option
def rm(targets: tuple[str, ...], store: str) -> None:
    """Remove checkpoints by ID, or all those of an image. `casfs gc` frees their space."""
    source = open_store(store)
    present = list(checkpoints.record_keys(source))
    doomed = []
    for target in targets:
        found = [each for each in present if each[1] == target]
        if not found:
            with contextlib.suppress(NotFound):
                digest = names.resolve(source, names.parse_image(target))
                found = [each for each in present if each[0] == digest]
        if not found:
            raise NotFound(f"{target!r} is no checkpoint, nor an image that has one: see `casfs checkpoint ls`")
        doomed += found
    for digest, checkpoint_id in dict.fromkeys(doomed):
        _remove(source, digest, checkpoint_id)
        click.echo(f"removed checkpoint {checkpoint_id}")


def _remove(store: Store, image: Digest, checkpoint_id: str) -> None:
    with contextlib.suppress(NotFound, Damaged, Unsupported):
        saved = checkpoints.load_checkpoint(store, checkpoints.record_key(image, checkpoint_id))
        for volume in volume_images(saved.launch).values():
            store.delete(checkpoints.profile_key(volume, checkpoint_id))
    checkpoints.remove_checkpoint(store, image, checkpoint_id)


def _parse_port(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    with contextlib.suppress(ValueError):
        if 0 < int(port) < 65536:
            return str(ipaddress.ip_address(host.strip("[]") or "127.0.0.1")), int(port)
    raise Error(f"--port {text!r} is not a port: write 8000, or an address with it, such as 0.0.0.0:8000")


def _report(saved: Checkpoint) -> dict[str, Any]:
    """Values of variables may be secret, so only their names appear."""
    return {
        "id": saved.id,
        "image": saved.name,
        "digest": format_digest(saved.image),
        "files": format_digest(saved.files),
        "size": saved.size,
        "created": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(saved.created)),
        "runtime": saved.launch.runtime,
        "runtime_version": saved.machine.runtime_version,
        "namespace": saved.launch.settings.get(NAMESPACE),
        "architecture": saved.machine.architecture,
        "command": saved.launch.args,
        "variables": sorted(saved.launch.env),
        "ignored_variables": saved.ignored_env,
        "inputs": None if saved.inputs is None else [each.path.decode(errors="replace") for each in saved.inputs],
        "volumes": [f"{source}:{target}{':ro' * read_only}" for source, target, read_only in saved.launch.volumes],
        "mounts": [
            {"target": path, "digest": format_digest(image)} for path, image in volume_images(saved.launch).items()
        ],
        "gpus": saved.machine.gpu_models,
        "ports": [format_address(address) for address in saved.ports],
    }
