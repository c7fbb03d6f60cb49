"""`casfs stats`: the daemon's counters, once or as they change."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cache_tiers.errors import Unavailable, Unsupported
from casfs.cli.options import cache_dir_option, json_option
from casfs.cli.output import print_json, warn
from casfs.control.client import Client, NoDaemon
from casfs.control.operations import Operations

if TYPE_CHECKING:
    from rich.console import Group


def _tables(document: Any) -> "Group":
    import msgspec

    from casfs.cli.stats_tables import render
    from casfs.observe.report import Stats

    try:
        return render(msgspec.convert(document, Stats))
    except msgspec.ValidationError as error:
        raise Unsupported(f"the daemon is of another release ({error}): use --json, or reload it") from error


def _print_tables(document: Any) -> None:
    from rich.console import Console

    Console(width=None if sys.stdout.isatty() else 10_000).print(_tables(document))


def _samples(client: Client, interval: float) -> Iterator[Any]:
    """The first sample fails if no daemon runs. Later ones wait for it to come back."""
    yield client.ask(Operations.stats)
    answering = True
    while True:
        time.sleep(interval)
        try:
            yield client.ask(Operations.stats)
            answering = True
        except (NoDaemon, Unavailable):
            if answering:
                warn("the daemon has stopped; waiting for it to come back")
            answering = False


@click.command()
@cache_dir_option
@json_option
@click.option("--watch", is_flag=True, help="Repeat until interrupted. With --json, print one document a line.")
@click.option(
    "--interval",
    type=click.FloatRange(0.1, 86400),
    default=1,
    metavar="SECONDS",
    help="How often --watch repeats. Default: 1.",
)
def stats(cache_dir: Path, as_json: bool, watch: bool, interval: float) -> None:
    """Show whether the cache helped, and how much of each mounted image is on this node."""
    samples = _samples(Client(cache_dir, start=False), interval)
    if not watch:
        (print_json if as_json else _print_tables)(next(samples))
    elif as_json:
        for document in samples:
            click.echo(json.dumps(document))
    elif sys.stdout.isatty():
        from rich.live import Live

        with Live(auto_refresh=False) as live:
            for document in samples:
                live.update(_tables(document), refresh=True)
    else:
        for document in samples:
            click.echo(f"\n{time.strftime('%F %T')}")
            _print_tables(document)
