"""`casfs index`: store an image, and give it a name."""

import gc
import time
from pathlib import Path

import click

from casfs.cli.options import json_option, repository_option, store_option
from casfs.cli.output import print_json, printable, size, warn
from casfs.cli.signals import stop_promptly

_FILE = click.Path(dir_okay=False, path_type=Path)
_ARGUMENTS = "casfs.index.arguments"


class _Index(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS] = list(args)
        return super().parse_args(ctx, args)


def _follows_pattern(image: str | None) -> bool:
    """`hf download` takes several patterns after one option, and a shell expands an unquoted one into several."""
    words = [part for word in click.get_current_context().meta[_ARGUMENTS] for part in word.split("=", 1)]
    return any(
        option in ("--include", "--exclude") and word == image for option, word in zip(words, words[2:], strict=False)
    )


@click.command(cls=_Index, short_help="Store an image, so that nodes can start it lazily.")
@click.argument("source")
@click.argument("image", required=False)
@click.option("--platform", metavar="OS/ARCH[/VARIANT]", help="Which platform to index. Default: this machine's.")
@click.option("--all-platforms", is_flag=True, help="Index every platform; each node picks its own.")
@click.option("--plain-http", is_flag=True, help="Speak HTTP to a registry that is not on loopback.")
@click.option("--ca-file", type=_FILE, help="Also trust the authorities in this PEM file.")
@click.option("--auth-file", type=_FILE, help="Registry credentials. Default: Podman's and Docker's own files.")
@click.option("--include", multiple=True, metavar="GLOB", help="hf: only. Take only the files that match. Repeatable.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="hf: only. Leave out the files that match. Repeatable.")
@click.option(
    "--dereference/--no-dereference",
    default=None,
    help="path: only. Store what symlinks lead to, or the links themselves. "
    "One of these is needed if a link leads to data outside DIR.",
)
@click.option("--repair", is_flag=True, help="Read all of SOURCE, and replace whatever the store has wrong.")
@repository_option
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
    dereference: bool | None,
    repair: bool,
    repositories: tuple[str, ...],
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
    from casfs.api import indexing
    from casfs.cli.index_progress import choose_progress
    from indexer.sources.opener import SourceOptions

    target = open_store(store)
    options = SourceOptions(
        platform,
        all_platforms,
        plain_http,
        ca_file,
        auth_file,
        warn,
        include,
        exclude,
        dereference,
        target.url,
        image if _follows_pattern(image) else None,
    )
    done = indexing.index(target, source, image, options, repair, choose_progress(), repositories)
    gc.freeze()  # Skips the slow garbage collection at exit.
    done["seconds"] = round(time.monotonic() - started, 2)
    if as_json:
        return print_json(done)
    for name, digest in done["platforms"].items():
        click.echo(f"{done['image']} {name} {digest}")
    # Name the store: a job that forgot CASFS_STORE would otherwise fill the default store unnoticed.
    click.echo(
        f"read {size(done['bytes_read'])}; files: {size(done['bytes_new'])} new, {size(done['bytes_shared'])} shared; "
        f"added {size(done['bytes_added'])} to {printable(target.url)} in {done['seconds']:.1f} s"
    )
    if done["images_mended"]:
        click.echo(f"other images mended: {done['images_mended']}")
