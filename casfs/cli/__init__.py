"""The `casfs` command. Each subcommand's module is imported only when it is used, so that clients start fast."""

import gc
import importlib
import itertools
import os
import signal
import sys
from typing import Any

import click

from cache_tiers.errors import Error
from casfs import __version__
from casfs.cli.output import JSON_PENDING, complain, print_json_failure

# Subcommand -> the module in this package that defines a function of that name.
COMMANDS = {
    "index": "index",
    "images": "images",
    "inspect": "images",
    "diff": "images",
    "history": "images",
    "cat": "files",
    "cp": "files",
    "download": "download",
    "tag": "promote",
    "copy": "promote",
    "rm": "maintenance",
    "gc": "maintenance",
    "recode": "recode",
    "verify": "verify",
    "key": "keys",
    "sign": "keys",
    "mount": "mount",
    "umount": "mount",
    "mounts": "mount",
    "run": "run",
    "profile": "profile",
    "checkpoint": "checkpoint",
    "warm": "cache",
    "cache": "cache",
    "stats": "stats",
    "explain": "explain",
    "doctor": "doctor",
    "daemon": "daemon",
    "shutdown": "daemon",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"casfs.cli.{COMMANDS[cmd_name]}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        # After a usage error the --json option may not have been parsed, so look for it in the raw arguments.
        typed = "--json" in itertools.takewhile("--".__ne__, ctx.args)
        try:
            return super().invoke(ctx)
        except click.exceptions.Exit:
            raise
        except Exception as error:
            if ctx.meta.get(JSON_PENDING, typed and isinstance(error, click.UsageError)):
                print_json_failure(error)
            raise


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="casfs")
@click.option("--store", metavar="STORE", help="The same as the subcommand's --store.")
@click.option("--cache-dir", metavar="DIR", help="The same as the subcommand's --cache-dir.")
def casfs(store: str | None, cache_dir: str | None) -> None:
    """Start containers before their images have arrived."""
    if store:
        os.environ["CASFS_STORE"] = store
    if cache_dir:
        os.environ["CASFS_CACHE_DIR"] = cache_dir


def main() -> None:
    try:
        casfs(prog_name="casfs")
    except (Error, OSError) as error:
        complain(f"error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        gc.freeze()  # Skips the garbage collection at exit, which would walk every imported module.
