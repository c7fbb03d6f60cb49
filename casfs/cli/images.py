"""`casfs images`, `inspect` and `diff`: looking at a store, with no daemon."""

import collections
import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click
import msgspec

from cache_tiers.digest import Digest, format_digest
from cache_tiers.errors import Damaged, NotFound, Unsupported
from cache_tiers.locations import view_u32
from cache_tiers.stores.base import NoStore, Store
from cache_tiers.stores.opener import open_store
from casfs import settings
from casfs.cli.listing import entry_lines, entry_records, json_text, moment
from casfs.cli.options import json_option, store_option
from casfs.cli.output import complain, print_json, print_table, printable, size, warn
from casfs.containers.process import Defaults, read_defaults
from indexer.diff import changes, new_rows
from indexer.format import names
from indexer.format.index import Index
from indexer.format.metadata import image_key, load_index, load_locations
from indexer.format.profiles import Profile, load_profile

platform_option = click.option("--platform", metavar="OS/ARCH", help="Default: this machine's, or the only one.")


@click.command()
@click.argument("name", required=False)
@store_option
@json_option
def images(name: str | None, store: str, as_json: bool) -> None:
    """List the images in the store, or those of one NAME[:TAG]."""
    opened = open_store(store)
    try:
        refs = names.list_names(opened)
    except NoStore:
        # A default store that does not exist yet is empty. Any other is probably a typing mistake.
        if store != settings.store_url(None) or "://" in store:
            raise
        refs = []
    refs = [ref for ref in refs if name in (None, ref.name, str(ref))]
    with ThreadPoolExecutor(8) as pool:
        rows = [row for found in pool.map(lambda ref: _rows_of(opened, ref), refs) for row in found]
    if as_json:
        print_json(rows)
    elif rows:
        print_table(["IMAGE", "PLATFORM", "SIZE", "PROFILE", "UPDATED", "DIGEST"], map(_cells, rows))
    else:
        complain(f"no image{f' {name}' if name else 's'} in the store {opened.url}: `casfs index` adds one")


def _rows_of(store: Store, ref: names.ImageRef) -> list[dict[str, Any]]:
    """Return a row for each platform. A broken image only warns, so that the others are still listed."""
    rows: list[dict[str, Any]] = []
    try:
        head = names.load_name(store, ref)
        for platform, digest in sorted(head.platforms.items()):
            row = {"image": str(ref), "name": ref.name, "tag": ref.tag, "platform": platform, "size": None}
            rows.append(row | {"digest": format_digest(digest), "profile": False, "updated": moment(head.updated)})
        for listed in rows:
            digest = head.platforms[listed["platform"]]
            listed["size"] = load_index(store, digest).tables.size
            listed["profile"] = store.exists(image_key(digest, "profile"))
    except (NotFound, Damaged, Unsupported) as error:
        warn(f"{ref}: {error}")
    return rows


def _cells(row: dict[str, Any]) -> list[str]:
    files = "?" if row["size"] is None else size(row["size"])
    return [row["image"], row["platform"], files, "yes" if row["profile"] else "no", row["updated"], row["digest"]]


def _open_image(store: Store, image: str, platform: str | None) -> Index:
    ref = names.parse_image(image)
    if platform is None and ref.digest is None and len(offered := names.load_name(store, ref).platforms) == 1:
        [platform] = offered
    return load_index(store, names.resolve(store, ref, platform))


def _profile(store: Store, digest: Digest) -> Profile | None:
    try:
        return load_profile(store, digest)
    except (Damaged, Unsupported) as error:
        warn(str(error))
        return None


@click.command()
@click.argument("image")
@click.option("--files", is_flag=True, help="List every entry: mode, owner, size, time, digest, path and xattrs.")
@platform_option
@store_option
@json_option
def inspect(image: str, files: bool, platform: str | None, store: str, as_json: bool) -> None:
    """Describe IMAGE: its size, layers, config and profile."""
    opened = open_store(store)
    index = _open_image(opened, image, platform)
    if files and not as_json:
        click.echo("\n".join(entry_lines(index)))
        return
    facts = {"image": str(names.parse_image(image)), **_describe(opened, index)}
    if as_json:
        print_json(facts | ({"files": list(entry_records(index))} if files else {}))
    else:
        _print_fields(_summary(facts, _defaults(index)))


def _describe(store: Store, index: Index) -> dict[str, Any]:
    locations = load_locations(store, index)
    profile = _profile(store, index.digest)
    return {
        "digest": format_digest(index.digest),
        "platform": index.tables.platform,
        "size": index.tables.size,
        "entries": sum(1 for _ in index.walk()),
        "stored_bytes": sum(locations.length),
        "chunks": len(index.chunks),
        "packs": len(locations.packs),
        "layers": index.tables.diff_ids,
        "config": json.loads(index.tables.config.decode("utf-8-sig", errors="replace") or "{}"),
        "profile": profile
        and {
            "commands": profile.commands,
            "files": len({read.path for read in profile.reads}),
            "chunks": len(view_u32(profile.rows)),
            "stored_bytes": sum(view_u32(profile.locations.length)),
            "packs": len(profile.locations.packs),
        },
    }


def _defaults(index: Index) -> Defaults:
    try:
        return read_defaults(index.tables.config)
    except Damaged as error:
        warn(str(error))
        return Defaults()


def _summary(facts: dict[str, Any], defaults: Defaults) -> list[tuple[str, str]]:
    fields = [(key.title(), facts[key]) for key in ("image", "digest", "platform")]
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
    before, after = _open_image(opened, old, platform), _open_image(opened, new, platform)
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
    rows = new_rows(before, after)
    lengths = load_locations(store, after).length
    profile = _profile(store, after.digest)
    keys = [image_key(after.digest, "index"), image_key(after.digest, "erofs"), image_key(after.digest, "locations")]
    return {
        "chunks": len(rows),
        "bytes": sum(lengths[row] for row in rows),
        "profile_bytes": profile and sum(lengths[row] for row in rows.intersection(view_u32(profile.rows))),
        "metadata_bytes": 0 if before.digest == after.digest else sum(store.stat(key).size for key in keys),
        "image_bytes": sum(lengths),
    }
