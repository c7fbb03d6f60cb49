"""`casfs checkpoint create`, `ls`, `rm` and `encrypt`."""

import contextlib
import functools
import ipaddress
import shlex
import time
from pathlib import Path
from typing import Any

import click

from cache_tiers.digest import Digest, format_digest
from cache_tiers.errors import Damaged, Denied, Error, NotFound, Unsupported
from cache_tiers.stores.base import Store
from cache_tiers.stores.opener import open_store
from casfs.cache_layout import CacheLayout
from casfs.checkpoints.catalog import decrypt_record, key_file, keys_for_saving
from casfs.checkpoints.matching import UNCHECKED
from casfs.checkpoints.resume import network_note
from casfs.checkpoints.save import Recipe
from casfs.checkpoints.sockets import format_address
from casfs.cli.options import Duration, Image, cache_dir_option, json_option, store_option
from casfs.cli.output import print_json, print_table, printable, size, warn
from casfs.cli.run import ContainerCommand, container_options
from casfs.containers.request import Request, container_path
from casfs.control.client import Client
from casfs.control.operations import Operations
from indexer.format import checkpoints, names
from indexer.format.checkpoints import Checkpoint, Record, public_part, volume_images

_STILL_PLAIN = "what was not encrypted stays readable in the store until gc deletes it: run `casfs gc --grace 0` twice"
_NOT_RESTORED = (
    "they are not restored, as their replicas would draw the same random values:"
    " make them again, or run this again with --shared-random-state"
)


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
@click.option(
    "--shared-random-state",
    is_flag=True,
    help="Save it even if it has a random generator that casfs cannot reseed. Replicas then draw the same values.",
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
    shared_random_state: bool,
    as_json: bool,
) -> None:
    """Boot a container, wait until it is ready, and store its memory and its writable layer. Needs root.

    The container is then restored once, as a trial whose writes are thrown away. The checkpoint is encrypted
    with the key that CASFS_CHECKPOINT_KEY names, or else with this node's own.
    GPU checkpoints are experimental, and have not yet been run on a GPU.
    """
    from casfs.checkpoints.create import create_checkpoint

    if bool(ready_file) == bool(ready_cmd):
        raise click.UsageError("give one of --ready-file and --ready-cmd, so that casfs knows when to save")
    if ready_file and (ready_file := container_path(ready_file, "--ready-file")).startswith(
        ("/dev/", "/proc/", "/sys/")
    ):
        raise Error(f"casfs cannot see {ready_file} from outside the container: choose a path such as /tmp/ready")
    recipe = Recipe(
        ready_file, ready_cmd, first_work, timeout, [_parse_port(text) for text in ports], shared_random_state
    )
    made, added = create_checkpoint(Client(cache_dir), store, image, request, recipe, warn)
    if as_json:
        print_json(_report(public_part(made), made) | {"encrypted": True} | {"bytes_added": added})
    else:
        sizes = f"{size(made.size)}, which added {size(added)} to the store"
        click.echo(f"checkpoint {made.id} of {printable(image)}: {sizes}{network_note(made)}")


@checkpoint.command()
@click.argument("image", type=Image(), required=False)
@store_option
@cache_dir_option
@json_option
def ls(image: str | None, store: str, cache_dir: Path, as_json: bool) -> None:
    """List the checkpoints of IMAGE, or all in the store. Their commands are shown only with their key."""
    source = open_store(store)
    if image:
        found = checkpoints.checkpoints_of(source, names.resolve(source, names.parse_image(image)))
    else:
        found = []
        for digest, checkpoint_id in checkpoints.record_keys(source):
            try:
                found.append(checkpoints.load_record(source, checkpoints.record_key(digest, checkpoint_id)))
            except (NotFound, Damaged, Unsupported) as error:
                warn(f"{error}; `casfs checkpoint rm {checkpoint_id}` removes it")
    keys = key_file(CacheLayout(cache_dir))
    reports = [_report(each, _details(source, each, keys)) for each in sorted(found, key=lambda each: -each.created)]
    if as_json:
        print_json(reports)
    else:
        rows = (
            (
                each["id"],
                each["image"],
                each["namespace"] or "-",
                each["runtime_version"] or "-",
                size(each["size"]),
                each["created"],
                shlex.join(each["command"] or [])[:60] or "-",
            )
            for each in reports
        )
        print_table(["ID", "IMAGE", "NAMESPACE", "RUNTIME", "SIZE", "CREATED", "COMMAND"], rows)


@checkpoint.command()
@click.argument("targets", type=Image(), nargs=-1, required=True, metavar="ID|IMAGE...")
@store_option
@cache_dir_option
def rm(targets: tuple[str, ...], store: str, cache_dir: Path) -> None:
    """Remove checkpoints by ID, or all those of an image. They are unreadable at once; `casfs gc` frees their space."""
    source = open_store(store)
    for digest, checkpoint_id in _find(source, targets):
        record = None
        with contextlib.suppress(NotFound, Damaged, Unsupported):
            record = checkpoints.load_record(source, checkpoints.record_key(digest, checkpoint_id))
        checkpoints.remove_checkpoint(source, digest, checkpoint_id)
        click.echo(f"removed checkpoint {checkpoint_id}")
        if record and not record.encrypted:
            warn(_STILL_PLAIN)
        elif record:
            # Other nodes, and this one if its daemon is not running, notice by themselves.
            with contextlib.suppress(Error, OSError):
                Client(cache_dir, start=False).ask(Operations.erase_checkpoint, files=record.files.hex())


@checkpoint.command()
@click.argument("targets", type=Image(), nargs=-1, metavar="[ID|IMAGE]...")
@click.option(
    "--shared-random-state",
    is_flag=True,
    help="Also let them be restored, though replicas of one draw the same random values. This can be given later.",
)
@store_option
@cache_dir_option
def encrypt(targets: tuple[str, ...], shared_random_state: bool, store: str, cache_dir: Path) -> None:
    """Encrypt checkpoints of earlier releases: those named, or all in the store.

    This vouches for them, so look at `casfs checkpoint ls` first if others can write to the store.
    casfs cannot reseed their random generators, so they are restored only with --shared-random-state.
    """
    from casfs.checkpoints.publish import accept_shared_random_state, encrypt_plain

    source, layout = open_store(store), CacheLayout(cache_dir)
    keys = functools.cache(lambda: keys_for_saving(key_file(layout), layout, warn))
    done = accepted = failed = 0
    for digest, checkpoint_id in _find(source, targets) if targets else list(checkpoints.record_keys(source)):
        try:
            if not (record := checkpoints.load_record(source, checkpoints.record_key(digest, checkpoint_id))).encrypted:
                new_id = encrypt_plain(source, record, keys())
                click.echo(f"encrypted checkpoint {checkpoint_id} of {printable(record.name)}, which is now {new_id}")
                record = checkpoints.load_record(source, checkpoints.record_key(digest, new_id))
                done += 1
            if shared_random_state and accept_shared_random_state(source, record, keys()):
                click.echo(f"checkpoint {record.id} will be restored, and its replicas share their random state")
                accepted += 1
        except (NotFound, Damaged, Unsupported, Denied) as error:
            warn(f"checkpoint {checkpoint_id} was not converted: {error}")
            failed += 1
    if done:
        warn(_STILL_PLAIN)
    if done and not shared_random_state:
        warn(_NOT_RESTORED)
    if failed:
        raise Error(f"{failed} of the checkpoints could not be converted")
    if not done and not accepted:
        click.echo("no checkpoint needed to be encrypted")


def _find(source: Store, targets: tuple[str, ...]) -> list[tuple[Digest, str]]:
    """Return the image and the ID of each checkpoint that the user means."""
    present = list(checkpoints.record_keys(source))
    meant = []
    for target in targets:
        found = [each for each in present if each[1] == target]
        if not found:
            with contextlib.suppress(NotFound):
                digest = names.resolve(source, names.parse_image(target))
                found = [each for each in present if each[0] == digest]
        if not found:
            raise NotFound(f"{target!r} is no checkpoint, nor an image that has one: see `casfs checkpoint ls`")
        meant += found
    return list(dict.fromkeys(meant))


def _details(store: Store, record: Record, keys: Path) -> Checkpoint | None:
    try:
        if record.encrypted:
            if (saved := decrypt_record(record, record.image, keys)).random_state == "unchecked":
                warn(f"checkpoint {record.id} {UNCHECKED.format(id=record.id)}")
            return saved
        warn(f"checkpoint {record.id} is not encrypted, and so is not restored: see `casfs checkpoint encrypt --help`")
        return checkpoints.load_plain(store, record)
    except Error as error:
        warn(str(error))
        return None


def _parse_port(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    with contextlib.suppress(ValueError):
        if 0 < int(port) < 65536:
            return str(ipaddress.ip_address(host.strip("[]") or "127.0.0.1")), int(port)
    raise Error(f"--port {text!r} is not a port: write 8000, or an address with it, such as 0.0.0.0:8000")


def _report(record: Record, saved: Checkpoint | None) -> dict[str, Any]:
    """Values of variables may be secret, so only their names appear. Without the key, most fields are None."""
    inputs = saved.inputs if saved else None
    return {
        "id": record.id,
        "image": record.name,
        "digest": format_digest(record.image),
        "files": format_digest(record.files),
        "size": record.size,
        "created": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created)),
        "encrypted": bool(record.encrypted),
        "runtime": saved and saved.launch.runtime,
        "runtime_version": saved and saved.machine.runtime_version,
        "namespace": record.namespace or None,
        "architecture": record.architecture,
        "command": saved and saved.launch.args,
        "variables": saved and sorted(saved.launch.env),
        "ignored_variables": saved and saved.ignored_env,
        "random_state": saved and saved.random_state,
        "inputs": inputs and [each.path.decode(errors="replace") for each in inputs],
        "volumes": saved
        and [f"{source}:{target}{':ro' * read_only}" for source, target, read_only in saved.launch.volumes],
        "mounts": saved
        and [{"target": path, "digest": format_digest(image)} for path, image in volume_images(saved.launch).items()],
        "gpus": saved and saved.machine.gpu_models,
        "ports": saved and [format_address(address) for address in saved.ports],
    }
