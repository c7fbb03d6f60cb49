"""`casfs warm` and `casfs cache`."""

import sys
from pathlib import Path

import click

from casfs import settings
from casfs.cli.options import Image, Size, cache_dir_option, json_option, store_option
from casfs.cli.output import print_json, print_table, printable, size, warn
from casfs.control.client import Client
from casfs.control.operations import CachedImage, Operations
from casfs.progress import showing_progress


def _cached(image: CachedImage) -> str:
    return f"{size(image['resident'])} of {size(image['size'])}"


@click.command()
@click.argument("image", type=Image())
@click.option("--all", "everything", is_flag=True, help="Fetch every file, not only those in the profile.")
@click.option("--pin", is_flag=True, help="Never evict it. Pinning a tag again moves the pin to its new image.")
@click.option("--unpin", is_flag=True, help="Remove the pin, and fetch nothing.")
@store_option
@cache_dir_option
@json_option
def warm(image: str, everything: bool, pin: bool, unpin: bool, store: str, cache_dir: Path, as_json: bool) -> None:
    """Bring IMAGE's profile and checkpoints, or all of it, to this node."""
    client = Client(cache_dir)
    if unpin:
        if pin or everything:
            raise click.UsageError("--unpin goes with neither --pin nor --all")
        client.ask(Operations.unpin, store=store, image=image)
        return print_json({"image": image, "pinned": False}) if as_json else click.echo(f"unpinned {printable(image)}")
    with showing_progress(f"warming {image}") as progress:
        reply = client.ask(
            Operations.warm,
            store=store,
            image=image,
            everything=everything,
            pin=pin,
            progress=progress,
            checkpoint_key=settings.checkpoint_key(),
        )
    for warning in reply["warnings"]:
        warn(warning)
    if as_json:
        return print_json({key: value for key, value in reply.items() if key != "warnings"})
    pinned = ", pinned" if reply["pinned"] else ""
    click.echo(f"{reply['image']}: fetched {size(reply['fetched'])}; {_cached(reply)} on this node{pinned}")


@click.group()
def cache() -> None:
    """List, prune and check this node's cache."""


@cache.command("ls")
@cache_dir_option
@json_option
def list_cache(cache_dir: Path, as_json: bool) -> None:
    """List the images that are on this node, and the writable layers that it keeps."""
    reply = Client(cache_dir).ask(Operations.cache_list)
    if as_json:
        return print_json(reply)
    rows = [
        (", ".join(each["names"]), each["digest"][:19], _cached(each), each["mounts"], "yes" if each["pinned"] else "")
        for each in reply["images"]
    ]
    print_table(["IMAGE", "DIGEST", "ON THIS NODE", "MOUNTS", "PINNED"], rows)
    if layers := reply["writable_layers"]:
        click.echo()
        print_table(["WRITABLE LAYER AT", "IMAGE", "KEPT IN"], [(x["target"], x["image"], x["path"]) for x in layers])
    click.echo(f"\n{size(reply['used'])} of {size(reply['limit'])} used")


@cache.command()
@click.option("--keep", type=Size(), default="0", help="Stop once the cache is this small.")
@cache_dir_option
@json_option
def prune(keep: int, cache_dir: Path, as_json: bool) -> None:
    """Evict what no mounted or pinned image needs, least recently used first. Writable layers stay."""
    reply = Client(cache_dir).ask(Operations.cache_prune, keep=keep)
    if as_json:
        return print_json(reply)
    click.echo(f"freed {size(reply['freed'])}; {size(reply['used'])} is left")


@cache.command()
@cache_dir_option
@json_option
def verify(cache_dir: Path, as_json: bool) -> None:
    """Check all cached data against its digests. What is damaged is fetched again, and the exit status is then 1."""
    with showing_progress("checking the cache") as progress:
        reply = Client(cache_dir).ask(Operations.cache_verify, progress=progress)
    for target in reply["remount"]:
        warn(f"{target} may go on showing a damaged file: unmount it, and mount it again")
    if as_json:
        print_json(reply)
    else:
        outcome = f"{reply['damaged']} were damaged, and will be fetched again" if reply["damaged"] else "all are sound"
        click.echo(f"checked {reply['checked']} files; {outcome}")
    sys.exit(1 if reply["damaged"] else 0)
