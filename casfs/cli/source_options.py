"""The options that say how to read a source, which `casfs index` and `casfs verify --source` share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

_FILE = click.Path(dir_okay=False, path_type=Path)
_OPTIONS = [
    click.option("--platform", metavar="OS/ARCH[/VARIANT]", help="Which platform to read. Default: this machine's."),
    click.option("--all-platforms", is_flag=True, help="Read every platform; each node picks its own."),
    click.option(
        "--plain-http", is_flag=True, help="Use HTTP without TLS, even for a registry that is not on loopback."
    ),
    click.option("--ca-file", type=_FILE, help="Also trust the authorities in this PEM file."),
    click.option("--auth-file", type=_FILE, help="Registry credentials. Default: Podman's and Docker's own files."),
    click.option(
        "--include", multiple=True, metavar="GLOB", help="For hf: sources, take only the files that match. Repeatable."
    ),
    click.option(
        "--exclude", multiple=True, metavar="GLOB", help="For hf: sources, leave out the files that match. Repeatable."
    ),
    click.option(
        "--dereference/--no-dereference",
        default=None,
        help="For path: sources, take what symlinks lead to, or the links themselves. "
        "One of these is needed if a link leads to data outside DIR.",
    ),
]


def source_options(command: Command) -> Command:
    """The command receives them under the names of the fields of `SourceOptions`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
