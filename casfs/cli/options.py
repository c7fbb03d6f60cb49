"""Options that several commands share. `store` reaches a command as an absolute path or a URL."""

import os
from pathlib import Path
from typing import Any

import click

from casfs import settings
from casfs.cli.output import JSON_PENDING
from casfs.short_digests import in_full
from casfs.sizes import parse_size


class Size(click.ParamType[int]):
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return parse_size(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


repository_option = click.option(
    "--repository",
    "repositories",
    multiple=True,
    metavar="REPO",
    help="Pods that may pull from this repository may use the image too. Repeatable.",
)


class Image(click.ParamType[str]):
    """An argument that names a stored image. The command gets a short digest in full."""

    name = "image"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        # click processes a typed option before the arguments, and an option with its default after them.
        typed = ctx.params.get("store") if ctx else None
        return in_full(typed or settings.store_url(os.environ.get("CASFS_STORE")), value)


class Duration(click.ParamType[float]):
    """Seconds, above 0. A subclass changes `seconds` and `examples`."""

    name = "time"
    examples = "such as 30s or 5m"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if (seconds := self.seconds(str(value).strip().lower())) is None:
            self.fail(f"{value!r} is not a length of time, {self.examples}", param, ctx)
        return seconds

    def seconds(self, text: str) -> float | None:
        return self.parse(text) or None

    @staticmethod
    def parse(text: str) -> float | None:
        import humanfriendly

        try:
            return humanfriendly.parse_timespan(text)
        except (humanfriendly.InvalidTimespan, OverflowError):
            return None


def _store(context: click.Context, parameter: click.Parameter, value: str | None) -> str:
    return settings.store_url(value)


def _cache_dir(context: click.Context, parameter: click.Parameter, value: str | None) -> Path:
    return settings.cache_dir(value)


def _json(context: click.Context, parameter: click.Parameter, value: bool) -> bool:
    context.meta[JSON_PENDING] = value
    return value


store_option = click.option(
    "--store",
    metavar="STORE",
    envvar="CASFS_STORE",
    show_envvar=True,
    callback=_store,
    help="A directory, an s3://, az:// or gs:// URL, or a read-only http(s) URL. Default: ~/.local/share/casfs/store.",
)
cache_dir_option = click.option(
    "--cache-dir",
    metavar="DIR",
    envvar="CASFS_CACHE_DIR",
    show_envvar=True,
    callback=_cache_dir,
    help="The node cache, which selects its daemon. Default: /var/lib/casfs for root, else in your data folder.",
)
platform_option = click.option("--platform", metavar="OS/ARCH", help="Default: this machine's, or the only one.")
json_option = click.option(
    "--json",
    "as_json",
    is_flag=True,
    is_eager=True,
    callback=_json,
    help="Print the result, or the cause of a failure, as JSON.",
)
