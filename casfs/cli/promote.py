"""`casfs tag` and `casfs copy`: promoting an image, and rolling back."""

import click
from humanfriendly.text import pluralize

from cache_tiers.errors import Error
from cache_tiers.stores.opener import open_store
from casfs import settings
from casfs.api import promote
from casfs.cli.options import json_option, repository_option, store_option
from casfs.cli.output import print_json, printable, size, warn
from casfs.cli.signals import stop_promptly


def _print(result: promote.Tagged) -> None:
    for platform, digest in result["platforms"].items():
        click.echo(printable(f"{result['image']} {platform} {digest}"))


@click.command()
@click.argument("image")
@click.argument("new")
@repository_option
@store_option
@json_option
def tag(image: str, new: str, repositories: tuple[str, ...], store: str, as_json: bool) -> None:
    """Make the name NEW mean IMAGE, which is NAME[:TAG] or NAME@DIGEST. No chunk moves."""
    stop_promptly()
    (print_json if as_json else _print)(promote.tag(open_store(store), image, new, warn, repositories))


@click.command()
@click.argument("image")
@click.argument("target", metavar="STORE")
@click.argument("new", required=False)
@click.option("--checkpoints", is_flag=True, help="Bring the image's checkpoints too.")
@repository_option
@store_option
@json_option
def copy(
    image: str,
    target: str,
    new: str | None,
    checkpoints: bool,
    repositories: tuple[str, ...],
    store: str,
    as_json: bool,
) -> None:
    """Copy IMAGE and its profile to STORE, as NEW or under the same name. Only what STORE lacks is moved.

    An IMAGE given as NAME@DIGEST needs NEW.
    """
    if not target.strip():
        raise Error("STORE is empty: name the store to copy to")
    stop_promptly()
    result = promote.copy(
        open_store(store), image, open_store(settings.store_url(target)), new, checkpoints, warn, repositories
    )
    if as_json:
        return print_json(result)
    _print(result)
    brought = f" and {pluralize(result['checkpoints'], 'checkpoint')}" if checkpoints else ""
    click.echo(
        f"moved {size(result['bytes_read'])} of chunks{brought}; "
        f"added {size(result['bytes_added'])} to {printable(result['store'])}"
    )
