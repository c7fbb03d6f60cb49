"""How commands print: results on standard output, everything else on standard error."""

import json
from collections.abc import Iterable, Sequence

import click


def printable(text: str | bytes) -> str:
    """Escape whatever a terminal would act on, and bytes that are not UTF-8."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def complain(message: str) -> None:
    click.echo(f"casfs: {printable(message)}", err=True)


def warn(message: str) -> None:
    complain(f"warning: {message}")


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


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
