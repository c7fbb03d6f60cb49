"""`casfs recode`: storing the weights of an image again, in the encoding that indexing gives them now."""

import sys
from typing import Any

import click
from humanfriendly.text import pluralize
from rich.console import Console
from rich.progress import Progress

from cache_tiers.digest import format_digest
from cache_tiers.stores.opener import open_store
from casfs.cli.options import Image, json_option, store_option
from casfs.cli.output import print_json, printable, size, warn
from casfs.cli.signals import stop_promptly
from indexer.format import names
from indexer.ingest.recode import Sizes, recode_images
from indexer.promote.tag import images_of


@click.command()
@click.argument("images", type=Image(), metavar="IMAGE...", nargs=-1, required=True)
@store_option
@json_option
def recode(images: tuple[str, ...], store: str, as_json: bool) -> None:
    """Store the weights of these images and their checkpoints again, smaller and quicker to decode.

    This is for images that an earlier release indexed. Their digests stay the same, and gc frees the old packs.
    Upgrade every node first: an earlier release cannot read the result, nor any image that shares those weights.
    """
    stop_promptly()
    opened = open_store(store)
    wanted = [
        (str(ref), platform, digest)
        for ref in dict.fromkeys(map(names.parse_image, images))
        for platform, digest in images_of(opened, ref).items()
    ]
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("recoding", total=None)
        digests = [digest for _, _, digest in wanted]
        result = recode_images(opened, digests, warn, lambda done, total: bar.update(task, completed=done, total=total))
    if as_json:
        listed = [
            {"image": name, "platform": platform, "digest": format_digest(digest)}
            | _as_json(result.images[digest])
            | {"checkpoints": list(map(_as_json, result.checkpoints[digest]))}
            for name, platform, digest in wanted
        ]
        print_json({"images": listed, "bytes_added": result.bytes_added, "other_images": result.other_images})
        return
    for name, platform, digest in wanted:
        click.echo(printable(f"{name} {platform}: {_change(result.images[digest])}"))
        for sizes in result.checkpoints[digest]:
            click.echo(f"  a checkpoint: {_change(sizes)}")
    if result.other_images:
        click.echo(f"also changed {pluralize(result.other_images, 'image')} with the same weights")
    if result.bytes_added:
        click.echo(f"wrote {size(result.bytes_added)}; `casfs gc` will mark the old packs, and a later run delete them")


def _change(sizes: Sizes) -> str:
    if sizes.after == sizes.before:
        return f"{size(sizes.plain)} stored as {size(sizes.before)}, with nothing to recode"
    before, after = (f"{size(stored)} ({stored / sizes.plain:.0%})" for stored in (sizes.before, sizes.after))
    return f"{size(sizes.plain)} was stored as {before}, and is now {after}"


def _as_json(sizes: Sizes) -> dict[str, Any]:
    return {"bytes": sizes.plain, "stored_before": sizes.before, "stored_after": sizes.after}
