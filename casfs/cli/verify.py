"""`casfs verify`: check a store's images, their signatures, and whether they are what their sources have."""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click
from humanfriendly.text import pluralize

from cache_tiers.digest import Digest, format_digest
from cache_tiers.errors import Damaged
from cache_tiers.stores.base import Store
from cache_tiers.stores.opener import open_store
from casfs.cli.listing import json_text
from casfs.cli.options import Image, json_option, store_option
from casfs.cli.output import complain, print_json, printable, size, warn
from casfs.cli.source_options import source_options
from indexer.format import keys, names, signatures
from indexer.format.platforms import normalise
from indexer.repair.verify import Impact, Problem, Verifier

_PATHS_SHOWN = 20
_PARTS = {"layer": " (in a layer, for images that share it)", "profile": " (its profile)"}


@click.command()
@click.argument("images", type=Image(), metavar="[IMAGE]...", nargs=-1)
@click.option("--quick", is_flag=True, help="Check that packs are there and long enough, without reading them.")
@click.option("--source", metavar="SOURCE", help="Also read SOURCE whole, and compare one IMAGE with it.")
@source_options
@store_option
@json_option
def verify(images: tuple[str, ...], quick: bool, source: str | None, store: str, as_json: bool, **reading: Any) -> None:
    """Check these images, or all named ones, and name the images and paths that each fault affects.

    With CASFS_TRUST, signatures are checked too. SOURCE and the options for reading it are those of `casfs index`.
    """
    if source is not None and len(images) != 1:
        raise click.UsageError("--source needs exactly one IMAGE to compare it with")
    if source is None and any(value not in (None, False, ()) for value in reading.values()):
        raise click.UsageError("the options for reading a source need --source")
    opened = open_store(store)
    with ThreadPoolExecutor(8) as pool:
        verifier = Verifier(opened, pool, quick=quick)
        wanted = _chosen(opened, images) if images else verifier.names()
        verifier.check(wanted, lambda label: complain(f"checking {label}") if sys.stderr.isatty() else None)
    signed = keys.trusted_keys() is not None
    if not signed and signatures.is_signed(opened):
        warn(f"this store is signed, but its signatures were not checked: set {keys.TRUST}")
    differences = _differences(opened, names.parse_image(images[0]), source, reading) if source is not None else []
    problems = list(({each.key: each for each in differences} | verifier.problems).values())
    counts = {"images": len(verifier.images), "packs": len(verifier.pack_sizes)}
    total = sum(verifier.pack_sizes.values())
    if as_json:
        print_json(
            {
                "ok": not problems,
                **counts,
                "bytes": total,
                "signatures_checked": signed,
                "problems": list(map(_as_json, problems)),
            }
        )
    else:
        for problem in problems:
            _print_problem(problem)
        checked = f"{pluralize(counts['images'], 'image')} and {pluralize(counts['packs'], 'pack')} ({size(total)})"
        checked += ", with their signatures" * signed + ", against the source" * (source is not None)
        click.echo(f"checked {checked}{'' if problems else ': no problems'}")
    if problems:
        raise Damaged(
            f"{pluralize(len(problems), 'object')} in the store {opened.url} cannot be used: "
            "run `casfs index --repair SOURCE IMAGE` for each image affected"
        )


def _differences(store: Store, ref: names.ImageRef, source: str, reading: dict[str, Any]) -> list[Problem]:
    from indexer.ingest.compare import compare_with_source
    from indexer.sources.opener import SourceOptions, open_source

    with open_source(source, SourceOptions(warn=warn, store=store.url, **reading)) as opened:
        compared = {normalise(image.platform) for image in opened.images}
        if ref.digest is None and (others := names.current_images(store, ref).keys() - compared):
            warn(f"{ref} also has images for {', '.join(sorted(others))}, which were not compared: add --all-platforms")
        return [problem for image in opened.images for problem in compare_with_source(store, ref, image)]


def _chosen(store: Store, images: tuple[str, ...]) -> dict[Digest, list[str]]:
    chosen: dict[Digest, list[str]] = {}
    for ref in dict.fromkeys(map(names.parse_image, images)):
        for digest in [ref.digest] if ref.digest else names.load_name(store, ref).platforms.values():
            chosen.setdefault(digest, []).append(str(ref))
    return chosen


def _as_json(problem: Problem) -> dict[str, Any]:
    def impact(each: Impact) -> dict[str, Any]:
        digest = each.digest and format_digest(each.digest)
        return {"image": each.image, "digest": digest, "part": each.part, "paths": list(map(json_text, each.paths))}

    return {"key": problem.key, "message": problem.message, "affects": list(map(impact, problem.affects))}


def _print_problem(problem: Problem) -> None:
    click.echo(printable(f"{problem.key}: {problem.message}"))
    for impact in problem.affects:
        click.echo(printable(f"  affects {impact.image}{_PARTS.get(impact.part, '')}"))
        for path in impact.paths[:_PATHS_SHOWN]:
            click.echo(f"    {printable(path)}")
        if len(impact.paths) > _PATHS_SHOWN:
            click.echo(f"    and {len(impact.paths) - _PATHS_SHOWN:,} more, which --json lists")
