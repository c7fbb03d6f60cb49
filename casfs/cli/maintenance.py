"""`casfs rm` and `gc`: removing what a store no longer needs."""

import re
import signal
import sys

import click
import msgspec
from humanfriendly import format_timespan
from humanfriendly.text import pluralize

from cache_tiers.digest import format_digest
from cache_tiers.stores.opener import open_store
from casfs.cli.options import Duration, Image, json_option, store_option
from casfs.cli.output import print_json, printable, size, warn
from indexer.format import names
from indexer.gc.collect import Tally, collect
from indexer.gc.notice import NOTICE
from indexer.gc.retention import Policy


@click.command()
@click.argument("images", type=Image(), metavar="IMAGE...", nargs=-1, required=True)
@store_option
@json_option
def rm(images: tuple[str, ...], store: str, as_json: bool) -> None:
    """Remove names. Their images stay until gc finds that the grace has passed."""
    opened = open_store(store)
    refs = list(dict.fromkeys(map(names.parse_image, images)))
    # Check every name first, so that one mistyped name means that nothing is removed.
    for ref in refs:
        names.check_removable(opened, ref)
    removed = []
    for ref in refs:
        platforms = names.remove_name(opened, ref)
        removed.append({"image": str(ref), "platforms": {key: format_digest(each) for key, each in platforms.items()}})
        if not as_json:
            click.echo(f"removed {ref}")
    if as_json:
        print_json({"removed": removed})


class _Grace(Duration):
    examples = "so give a number and a unit, such as 30d or 10min, or 0"

    def seconds(self, text: str) -> float | None:
        # A bare 30 is far more likely to mean days than seconds, and 1m to mean a month than a minute.
        return self.parse(text) if re.fullmatch(r"0|[0-9.]+ *(?!m$)[a-z]+", text) else None


@click.command()
@click.option(
    "--grace",
    metavar="TIME",
    default="30d",
    show_default=True,
    type=_Grace(),
    help="Keep an image this long after it lost its last name. With 0, nodes get no time to fetch it.",
)
@click.option("--keep-last", metavar="N", type=click.IntRange(1), help="Remove all but each name's N newest tags.")
@click.option(
    "--keep-within", metavar="TIME", type=_Grace(), help="Remove tags this much older than the name's newest."
)
@click.option("--keep-tag", multiple=True, metavar="GLOB", help="Neither remove nor count this TAG or NAME:TAG.")
@click.option("--match", multiple=True, metavar="GLOB", help="Apply the rules to this NAME or NAME:TAG; '*' is all.")
@click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")
@store_option
@json_option
def gc(
    grace: float,
    keep_last: int | None,
    keep_within: float | None,
    keep_tag: tuple[str, ...],
    match: tuple[str, ...],
    dry_run: bool,
    store: str,
    as_json: bool,
) -> None:
    """Mark what no image needs, delete what an earlier run marked, and repack.

    Indexers may run meanwhile. An image is deleted 12 hours after it was marked, or after --grace if that is shorter.
    In that time, a node that has it mounted or pinned fetches the rest of it. A node with no room for that stops gc
    from deleting the image if it may write gc/writers/ in the store, and otherwise reports an error.

    With --keep-last or --keep-within, also remove the tags that fit --match and that neither rule keeps.
    """
    policy = None
    if keep_last or keep_within is not None:
        if not match:
            raise click.UsageError(
                "--keep-last and --keep-within need --match, to say which tags may be removed: "
                "such as --match 'app:build-*', or --match '*' for every tag of every name"
            )
        policy = Policy(match, keep_last or 1, keep_within or 0, keep_tag)
    elif match or keep_tag:
        raise click.UsageError("--match and --keep-tag need --keep-last or --keep-within")
    # Exit by an exception, which releases the lease. Otherwise the next gc would wait for it to expire.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    report = collect(open_store(store), grace=grace, dry_run=dry_run, policy=policy, warn=warn)
    if as_json:
        print_json(msgspec.to_builtins(report))
        return
    for image in report.expired:
        click.echo(printable(f"{'would remove' if dry_run else 'removed'} {image}"))
    click.echo(f"{'would keep' if dry_run else 'kept'} {_amount(report.kept)}")
    if report.unnamed_images:
        click.echo(
            f"  {report.unnamed_images} with no name: within the grace, a base of another image, or a checkpoint"
        )
    click.echo(f"{'would delete' if dry_run else 'deleted'} {_amount(report.deleted)}")
    if report.repacked.packs:
        change = f"{size(report.repacked.bytes)} in {pluralize(report.repacked.packs, 'pack')}"
        click.echo(f"{'would repack' if dry_run else 'repacked'} {change} into {size(report.written.bytes)}")
    click.echo(f"{'would mark' if dry_run else 'marked'} {_amount(report.marked)}")
    if report.marked.objects and not dry_run:
        run = f"a `casfs gc` {format_timespan(min(grace, NOTICE))} or more later" if grace else "the next `casfs gc`"
        wait = f", once {pluralize(report.writers, 'running writer')} finished" if report.writers else ""
        click.echo(f"  {run} deletes what is marked{wait}")


def _amount(tally: Tally) -> str:
    counts = [pluralize(tally.images, "image"), pluralize(tally.packs, "pack")]
    return f"{size(tally.bytes)} in {pluralize(tally.objects, 'object')} ({', '.join(counts)})"
