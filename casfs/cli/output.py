"""How commands print: results on standard output, everything else on standard error."""

import contextlib
import json
from collections.abc import Iterable, Sequence

import click

from casfs.text import printable as printable

JSON_PENDING = "casfs.json_pending"
"""A key of the command's `Context.meta`: true from `--json` until the result has been printed."""


def complain(message: str) -> None:
    click.echo(f"casfs: {printable(message)}", err=True)


def warn(message: str) -> None:
    complain(f"warning: {message}")


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))
    if context := click.get_current_context(silent=True):
        context.meta[JSON_PENDING] = False


def print_json_failure(error: Exception) -> None:
    """Print it on one line, because `stats --watch --json` promises one document for each line."""
    from casfs.cli.causes import cause_of

    message = error.format_message() if isinstance(error, click.ClickException) else str(error)
    with contextlib.suppress(OSError):  # Standard output itself may be what failed.
        click.echo(json.dumps({"error": message, "cause": cause_of(error)}))


def size(count: float) -> str:
    import humanfriendly

    return humanfriendly.format_size(count)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    # Wide enough that no name is ever cut or folded.
    Console(width=10_000, markup=False, emoji=False, highlight=False).print(table)
