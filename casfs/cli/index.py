"""`casfs index`: store an image, and give it a name."""

import gc
import time
from typing import Any

import click

from casfs.cli.options import json_option, repository_option, store_option
from casfs.cli.output import print_json, printable, size, warn
from casfs.cli.signals import stop_promptly
from casfs.cli.source_options import source_options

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
@source_options
@click.option("--repair", is_flag=True, help="Read all of SOURCE, and replace whatever the store has wrong.")
@repository_option
@json_option
@store_option
def index(
    source: str,
    image: str | None,
    repair: bool,
    repositories: tuple[str, ...],
    as_json: bool,
    store: str,
    **reading: Any,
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
    misplaced = image if _follows_pattern(image) else None
    options = SourceOptions(warn=warn, store=target.url, name_after_pattern=misplaced, **reading)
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
