"""`casfs download`."""

import click

from cache_tiers.stores.opener import open_store
from casfs.api.downloads import download as downloads
from casfs.cli.options import json_option, platform_option, store_option
from casfs.cli.output import complain, print_json, size, warn


@click.command()
@click.argument("image")
@click.option("--include", metavar="PATTERN", multiple=True, help="Take only matching paths. Can be repeated.")
@click.option("--quiet", "-q", is_flag=True, help="Show no progress.")
@platform_option
@store_option
@json_option
def download(
    image: str, include: tuple[str, ...], quiet: bool, platform: str | None, store: str, as_json: bool
) -> None:
    """Download IMAGE's files to a folder, and print its path. It needs no root, FUSE or daemon.

    The folder lies in a cache, whose place is CASFS_DOWNLOAD_DIR and whose limit is CASFS_DOWNLOAD_SIZE.
    """
    result = downloads.download(
        open_store(store), store, image, include=include, platform=platform, progress=not quiet, warn=warn
    )
    if as_json:
        return print_json(result)
    if not quiet:
        complain(f"{image}: fetched {size(result['fetched'])} for {size(result['size'])} of files")
    click.echo(result["path"])
