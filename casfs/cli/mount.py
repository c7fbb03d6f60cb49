"""`casfs mount`, `casfs umount` and `casfs mounts`."""

import os
from pathlib import Path

import click

from cache_tiers.errors import Error, NotFound
from casfs.cache_layout import CacheLayout
from casfs.cli.options import Image, cache_dir_option, json_option, store_option
from casfs.cli.output import complain, print_json, print_table, printable, warn
from casfs.control import mounting
from casfs.control.client import Client, NoDaemon
from casfs.control.operations import MountOptions, MountSummary, Operations


def _target(directory: str) -> str:
    if not directory:
        raise Error("DIR is empty: name the mount point")
    return os.path.realpath(directory)


def _shown(mount: MountSummary) -> dict[str, object]:
    fields = ("image", "digest", "target", "mode", "writable", "purpose")
    return {field: mount.get(field) for field in fields} | {"digest": f"blake3:{mount['digest']}"}


@click.command()
@click.argument("image", type=Image())
@click.argument("directory", metavar="DIR")
@click.option(
    "--mode",
    type=click.Choice(["auto", "kernel", "fuse"]),
    default="auto",
    help="Kernel mode reads cached files at native speed, and needs root and Linux 6.5. auto uses it if it can.",
)
@click.option("--rw", is_flag=True, help="Add a writable layer, kept for the next mount of IMAGE on DIR. Needs root.")
@click.option("--fill", is_flag=True, help="After the start, fetch the rest of the image at low priority.")
@click.option("--no-prefetch", is_flag=True, help="Do not fetch the image's profile.")
@store_option
@cache_dir_option
@json_option
def mount(
    image: str,
    directory: str,
    mode: str,
    rw: bool,
    fill: bool,
    no_prefetch: bool,
    store: str,
    cache_dir: Path,
    as_json: bool,
) -> None:
    """Mount IMAGE (NAME[:TAG] or NAME@DIGEST) on DIR, and return once it is usable. Files arrive as they are read."""
    target = _target(directory)
    options = MountOptions(target=target, mode=mode, rw=rw, fill=fill, prefetch=not no_prefetch)
    reply = mounting.mount(Client(cache_dir), store, image, **options)
    for warning in reply["warnings"]:
        warn(warning)
    if as_json:
        print_json(_shown(reply) | {"why": reply["why"]})
    else:
        click.echo(printable(f"mounted {image} on {target} in {reply['mode']} mode ({reply['why']})"))


@click.command()
@click.argument("directory", metavar="DIR")
@click.option("--force", is_flag=True, help="Unmount even if files in it are open.")
@click.option("--discard", is_flag=True, help="Delete its writable layer, or those that earlier mounts on DIR left.")
@cache_dir_option
@json_option
def umount(directory: str, force: bool, discard: bool, cache_dir: Path, as_json: bool) -> None:
    """Unmount DIR. A container that has it goes on reading. A writable layer is kept, unless --discard."""
    from casfs import syscalls

    target = _target(directory)
    client = Client(cache_dir, start=cache_dir.exists() or CacheLayout(cache_dir).state.exists())
    mounted = target in syscalls.our_mounts()
    if not mounted and not discard:
        raise NotFound(f"{target} is not a casfs mount: see `casfs mounts`")
    try:
        reply = client.ask(Operations.umount, target=target, force=force, discard=discard, leftovers=not mounted)
    except Error:
        # A daemon that had to be started has already cleared the mounts of the one before it.
        if not mounted or target in syscalls.our_mounts():
            raise
        if discard:
            # We no longer know which writable layer was this mount's, and other images may have some at this DIR.
            raise Error(
                f"{target} is unmounted, but its daemon had died, so nothing was discarded: "
                "repeat this to delete every layer that `casfs cache ls` lists there"
            ) from None
        reply = {"kept": None, "in_use": False}
    if as_json:
        return print_json({"target": target, "kept": reply["kept"], "in_use": reply["in_use"]})
    if reply["in_use"]:
        complain(f"{target} is unmounted, and is served on for whatever still uses its image")
    if reply["kept"]:
        complain(f"the changes are kept in {reply['kept']}, until `casfs umount --discard`")


@click.command()
@cache_dir_option
@json_option
def mounts(cache_dir: Path, as_json: bool) -> None:
    """List what this cache's daemon has mounted."""
    try:
        found = Client(cache_dir, start=False).ask(Operations.mounts)
    except NoDaemon:
        found = []
    if as_json:
        return print_json([_shown(each) for each in found])
    rows = [
        (each["image"], each["mode"], "rw" if each["writable"] else "ro", each["purpose"], each["target"])
        for each in found
    ]
    print_table(["IMAGE", "MODE", "ACCESS", "FOR", "AT"], rows)
