"""`casfs index`: store an image, and give it a name."""

import dataclasses
import gc
import time
from pathlib import Path

import click

from cache_tiers.digest import format_digest
from cache_tiers.errors import Error
from casfs.cli.options import json_option, store_option
from casfs.cli.output import print_json, printable, size, warn
from casfs.cli.signals import stop_promptly

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(short_help="Store an image, so that nodes can start it lazily.")
@click.argument("source")
@click.argument("image", required=False)
@click.option("--platform", metavar="OS/ARCH[/VARIANT]", help="Which platform to index. Default: this machine's.")
@click.option("--all-platforms", is_flag=True, help="Index every platform; each node picks its own.")
@click.option("--plain-http", is_flag=True, help="Speak HTTP to a registry that is not on loopback.")
@click.option("--ca-file", type=_FILE, help="Also trust the authorities in this PEM file.")
@click.option("--auth-file", type=_FILE, help="Registry credentials. Default: Podman's and Docker's own files.")
@click.option("--include", multiple=True, metavar="GLOB", help="hf: only. Take only files that match one of these.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="hf: only. Leave out files that match one of these.")
@click.option("--dereference", is_flag=True, help="path: only. Store what symlinks lead to, in their place.")
@click.option("--repair", is_flag=True, help="Check every pack that the image uses, and store again what is damaged.")
@json_option
@store_option
def index(
    source: str,
    image: str | None,
    platform: str | None,
    all_platforms: bool,
    plain_http: bool,
    ca_file: Path | None,
    auth_file: Path | None,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    dereference: bool,
    repair: bool,
    as_json: bool,
    store: str,
) -> None:
    """Store SOURCE under the name IMAGE, adding only what the store lacks.

    SOURCE is a registry reference, docker://REF, oci:DIR[:TAG], oci-archive:FILE, docker-archive:FILE, path:DIR, or
    hf:ORG/NAME[@REVISION] for a model on the Hugging Face Hub. A FILE of - is standard input. IMAGE is NAME[:TAG], by
    default the source's.
    """
    started = time.monotonic()
    stop_promptly()
    # Indexing makes several lasting objects for each file and hardly any cycles, so collecting often only costs time.
    gc.set_threshold(100_000, 50, 100)
    from cache_tiers.stores.opener import open_store
    from casfs.cli.index_progress import choose_progress
    from indexer.format.names import check_nameable, parse_image
    from indexer.ingest.pipeline import index_source
    from indexer.sources.opener import SourceOptions, open_source

    ref = None if image is None else parse_image(image)
    if ref:
        check_nameable(ref)
    target = open_store(store)
    options = SourceOptions(
        platform, all_platforms, plain_http, ca_file, auth_file, warn, include, exclude, dereference, target.url
    )
    with open_source(source, options) as opened:
        try:
            ref = ref or parse_image(opened.default_name or "")
        except Error:
            raise Error("this source suggests no usable name: give one, as in `casfs index SOURCE NAME`") from None
        digests, summary = index_source(target, opened, ref, warn=warn, progress=choose_progress(), repair=repair)

    gc.freeze()  # Skips the slow garbage collection at exit.
    platforms = {name: format_digest(digest) for name, digest in digests.items()}
    seconds = round(time.monotonic() - started, 2)
    if as_json:
        head = {"image": str(ref), "digest": _main_digest(platforms), "platforms": platforms}
        print_json(head | dataclasses.asdict(summary) | {"seconds": seconds})
        return
    for name, digest in platforms.items():
        click.echo(f"{ref} {name} {digest}")
    # Name the store: a job that forgot CASFS_STORE would otherwise fill the default store unnoticed.
    click.echo(
        f"read {size(summary.bytes_read)}; files: {size(summary.bytes_new)} new, {size(summary.bytes_shared)} shared; "
        f"added {size(summary.bytes_added)} to {printable(target.url)} in {seconds:.1f} s"
    )
    if summary.images_mended:
        click.echo(f"other images mended: {summary.images_mended}")


def _main_digest(platforms: dict[str, str]) -> str:
    """This machine's image if there is one, or else the first."""
    from indexer.format.platforms import choose, this_platform

    return platforms[choose(this_platform(), platforms) or next(iter(platforms))]
