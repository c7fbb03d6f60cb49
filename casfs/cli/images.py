"""`casfs images`, `history`, `inspect` and `diff`: looking at a store, with no daemon."""

import collections
import shlex
from typing import Any

import click
import msgspec

from cache_tiers.digest import format_digest
from cache_tiers.errors import Damaged
from cache_tiers.locations import view_u32
from cache_tiers.stores.base import Store
from cache_tiers.stores.opener import open_store
from casfs.api import catalog
from casfs.cli.listing import entry_lines, entry_records, json_text
from casfs.cli.options import json_option, platform_option, store_option
from casfs.cli.output import complain, print_json, print_table, printable, size, warn
from casfs.containers.process import Defaults, read_defaults
from indexer.diff import changes, new_chunks
from indexer.format.index import Index
from indexer.format.metadata import image_key, load_locations


@click.command()
@click.argument("name", required=False)
@click.option("--all", "unnamed", is_flag=True, help="Also list images that have lost their name, until gc takes them.")
@click.option(
    "--usage", is_flag=True, help="Show the space that each name takes, and how much of it no other name shares."
)
@store_option
@json_option
def images(name: str | None, unnamed: bool, usage: bool, store: str, as_json: bool) -> None:
    """List the images in the store, or those of one NAME[:TAG]."""
    opened = open_store(store)
    if usage:
        if unnamed:
            raise click.UsageError("--usage counts names, so it does not go with --all")
        return (print_json if as_json else _print_usage)(catalog.usage(opened, name, warn))
    rows = catalog.list_images(opened, name, warn, unnamed=unnamed)
    if as_json:
        print_json(rows)
    elif rows:
        print_table(["IMAGE", "PLATFORM", "SIZE", "PROFILE", "UPDATED", "DIGEST"], map(_cells, rows))
    else:
        complain(f"no image{f' {name}' if name else 's'} in the store {opened.url}: `casfs index` adds one")


def _print_usage(usage: catalog.StoreUsage) -> None:
    rows = ([row["image"], size(row["stored_bytes"]), size(row["alone_bytes"])] for row in usage["images"])
    print_table(["IMAGE", "STORED", "ALONE"], rows)
    total, named = usage["total_bytes"], usage["named_bytes"]
    click.echo(f"the store holds {size(total)}: {size(named)} for its names, and {size(total - named)} more")


def _cells(row: catalog.Listed) -> list[str]:
    image = row["image"] if row["tag"] else f"(was {row['image'].partition('@')[0]})"
    files = "?" if row["size"] is None else size(row["size"])
    return [image, row["platform"], files, "yes" if row["profile"] else "no", row["updated"], row["digest"]]


@click.command()
@click.argument("name")
@store_option
@json_option
def history(name: str, store: str, as_json: bool) -> None:
    """List the images that NAME:TAG, or each tag of NAME, has pointed to.

    To roll back, run `casfs tag NAME@DIGEST NAME:TAG`.
    """
    changes = catalog.history(open_store(store), name, warn)
    if as_json:
        return print_json(changes)
    rows = (
        [
            each["time"] or "earlier",
            each["image"],
            each["platform"] or "",
            each["state"],
            each["digest"] or "",
            each["source"] or "",
        ]
        for each in changes
    )
    print_table(["SINCE", "IMAGE", "PLATFORM", "STATE", "DIGEST", "SOURCE"], rows)


@click.command()
@click.argument("image")
@click.option("--files", is_flag=True, help="List every entry: mode, owner, size, time, digest, path and xattrs.")
@platform_option
@store_option
@json_option
def inspect(image: str, files: bool, platform: str | None, store: str, as_json: bool) -> None:
    """Describe IMAGE: its source, size, layers, config and profile."""
    opened = open_store(store)
    index = catalog.open_image(opened, image, platform)
    if files and not as_json:
        click.echo("\n".join(entry_lines(index)))
        return
    facts = dict[str, Any](catalog.describe(opened, image, index, warn))
    if as_json:
        print_json(facts | ({"files": list(entry_records(index))} if files else {}))
    else:
        _print_fields(_summary(facts, _defaults(index)))


def _defaults(index: Index) -> Defaults:
    try:
        return read_defaults(index.tables.config)
    except Damaged as error:
        warn(str(error))
        return Defaults()


def _summary(facts: dict[str, Any], defaults: Defaults) -> list[tuple[str, str]]:
    fields = [(key.title(), facts[key]) for key in ("image", "digest", "platform")]
    fields += [("Source", facts["source"])] if facts["source"] else []
    fields += [("Repository", repository) for repository in facts["repositories"]]
    fields.append(("Size", f"{size(facts['size'])} in {facts['entries']:,} entries"))
    fields.append(("Stored", f"{size(facts['stored_bytes'])}; chunks: {facts['chunks']:,}; packs: {facts['packs']}"))
    fields += [("Layer", layer) for layer in facts["layers"]]
    config = msgspec.to_builtins(defaults)
    for key in ("Entrypoint", "Cmd", "WorkingDir", "User", "Env"):
        if value := config[key]:
            fields.append((key, shlex.join(value) if isinstance(value, list) else value))
    if not (profile := facts["profile"]):
        return [*fields, ("Profile", "none: `casfs profile` records one")]
    fields.append(("Profile", f"{size(profile['stored_bytes'])} stored, from {profile['files']:,} files"))
    return fields + [("Profiled", shlex.join(command) or "the image's own command") for command in profile["commands"]]


def _print_fields(fields: list[tuple[str, str]]) -> None:
    click.echo("\n".join(f"{label + ':':<12}{printable(value)}" for label, value in fields))


@click.command()
@click.argument("old", metavar="A")
@click.argument("new", metavar="B")
@click.option("--times", is_flag=True, help="Also list entries that differ only in their time.")
@platform_option
@store_option
@json_option
def diff(old: str, new: str, times: bool, platform: str | None, store: str, as_json: bool) -> None:
    """Show what changed from image A to image B, and what a node that has all of A must fetch for B."""
    opened = open_store(store)
    before, after = catalog.open_image(opened, old, platform), catalog.open_image(opened, new, platform)
    found = list(changes(before, after))
    counts = collections.Counter("time_only" if change.fields == ("mtime",) else change.kind for change in found)
    listed = [change for change in found if times or change.fields != ("mtime",)]
    fetch = _to_fetch(opened, before, after)
    config_changed = before.tables.config != after.tables.config
    if as_json:
        print_json(
            {
                "old": format_digest(before.digest),
                "new": format_digest(after.digest),
                "config_changed": config_changed,
                "counts": {kind: counts[kind] for kind in ("added", "removed", "changed", "time_only")},
                "changes": [change._asdict() | {"path": json_text(change.path)} for change in listed],
                "fetch": fetch,
            }
        )
        return
    signs = {"added": "+", "removed": "-", "changed": "~"}
    for change in listed:
        detail = ", ".join(change.fields) or (change.size and size(change.size))
        click.echo(f"{signs[change.kind]} {printable(change.path)}{f'  ({detail})' if detail else ''}")
    click.echo(
        f"{counts['added']:,} added, {counts['removed']:,} removed, {counts['changed']:,} changed, "
        f"{counts['time_only']:,} with only a new time{'; the config changed' if config_changed else ''}"
    )
    start = "" if fetch["profile_bytes"] is None else f" ({size(fetch['profile_bytes'])} of it to start)"
    click.echo(
        printable(f"A node that has {old} lacks {size(fetch['bytes'])} of the {size(fetch['image_bytes'])} of {new}")
        + f"{start}, and {size(fetch['metadata_bytes'])} of metadata"
    )


def _to_fetch(store: Store, before: Index, after: Index) -> dict[str, Any]:
    """Return what a node that has `before` must download for `after`, in compressed bytes."""
    chunk_ids = new_chunks(before, after)
    lengths = load_locations(store, after).length
    profile = catalog.readable_profile(store, after.digest, warn)
    keys = [image_key(after.digest, "index"), image_key(after.digest, "erofs"), image_key(after.digest, "locations")]
    return {
        "chunks": len(chunk_ids),
        "bytes": sum(lengths[chunk_id] for chunk_id in chunk_ids),
        "profile_bytes": profile
        and sum(lengths[chunk_id] for chunk_id in chunk_ids.intersection(view_u32(profile.chunk_ids))),
        "metadata_bytes": 0 if before.digest == after.digest else sum(store.stat(key).size for key in keys),
        "image_bytes": sum(lengths),
    }
