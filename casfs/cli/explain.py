"""`casfs explain`: where a start's time went."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cache_tiers.errors import NotFound
from casfs.cli.options import cache_dir_option, json_option
from casfs.cli.output import print_json, printable, size
from casfs.control.client import Client
from casfs.control.operations import Operations
from casfs.short_digests import spells

if TYPE_CHECKING:
    from casfs.observe.report import StartStats


@click.command()
@click.argument("image", required=False)
@cache_dir_option
@json_option
def explain(image: str | None, cache_dir: Path, as_json: bool) -> None:
    """Say where the time of IMAGE's last start on this node went, and what to do next.

    IMAGE is a name or digest as `casfs stats` shows it. Without it, explain the last start of any image.
    """
    import msgspec

    from casfs.observe.report import StartStats

    document = Client(cache_dir, start=False).ask(Operations.stats)
    starts = msgspec.convert(document["starts"], list[StartStats])
    if not (found := [start for start in starts if image is None or _is_of(start, image)]):
        known = ", ".join(dict.fromkeys(start.image for start in starts))
        if known:
            raise NotFound(f"the daemon remembers no start of {image}, only of {known}")
        raise NotFound("no image has been started on this node")
    if as_json:
        print_json(msgspec.to_builtins(found[0]))
    else:
        click.echo("\n".join(map(printable, lines(found[0]))))


def _is_of(start: "StartStats", image: str) -> bool:
    return start.image in (image, f"{image}:latest") or spells(image, start.digest)


def lines(start: "StartStats") -> Iterator[str]:
    from casfs.cli.stats_tables import shares

    when = time.strftime("%F %T", time.localtime(start.started))
    yield f"{start.image}, started {when}{'' if start.ended else ', and still being followed'}"
    rest = max(start.seconds - start.mount_seconds - start.waited_seconds, 0)
    yield (
        f"time      {start.seconds:.2f} s to its last new read: {start.mount_seconds:.2f} s to mount, "
        f"{start.waited_seconds:.2f} s waiting for the network, {rest:.2f} s running"
    )
    total, *parts = shares(start.used)
    yield "used      {}: {} already here, {} prefetched in time, {} waited for".format(total, *parts)
    yield (
        f"link      {size(start.fetched)} at {size(round(start.link_rate))}/s"
        if start.fetched
        else "link      not used"
    )
    yield f"profile   {' and '.join(start.plans) or 'none'}"
    if start.waits:
        yield ""
        yield f"Waited for {start.files_waited_for:,} files, longest for:"
        yield from (f"  {wait.seconds:6.2f} s  {wait.path}" for wait in start.waits)
    for title, part in (("The profile missed", start.missed), ("The profile fetched in vain", start.unused)):
        if part.files:
            yield ""
            yield f"{title} {size(part.bytes)} of {part.files:,} files, most of:"
            yield from (f"  {path}" for path in part.paths)
    yield ""
    yield f"Next: {start.advice}"
