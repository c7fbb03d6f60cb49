"""`casfs key` and `casfs sign`: making a signing key, and signing what a store already has."""

import os
import shlex
from concurrent.futures import ThreadPoolExecutor

import click

from cache_tiers.errors import Error
from casfs.cli.options import json_option, store_option
from casfs.cli.output import print_json, printable, warn
from indexer.format import keys


@click.group()
def key() -> None:
    """Make the keys that sign a store."""


@key.command()
@click.argument("name")
@json_option
def create(name: str, as_json: bool) -> None:
    """Write a signing key to NAME.key, and its public half to NAME.pub. NAME may be a path."""
    stem = os.path.expanduser(name).removesuffix(".key")
    if not os.path.basename(stem):
        raise click.UsageError("NAME is the start of two file names, such as `release` or `keys/release`")
    secret_path, public_path = os.path.abspath(f"{stem}.key"), os.path.abspath(f"{stem}.pub")
    if taken := next(filter(os.path.lexists, (secret_path, public_path)), None):
        raise Error(f"{taken} exists, and a key is never replaced: give another name")
    secret, raw = keys.new_key()
    for path, text, mode in (secret_path, secret, 0o600), (public_path, keys.public_pem(raw), 0o644):
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
            file.write(text)
    if as_json:
        return print_json({"id": keys.key_id(raw), "key": secret_path, "public_key": public_path})
    click.echo(f"made the key {keys.key_id(raw)}")
    click.echo(printable(f"for what writes the store, as a secret: {keys.SIGNING_KEY}={shlex.quote(secret_path)}"))
    click.echo(printable(f"for nodes: {keys.TRUST}={shlex.quote(public_path)}"))


@key.command()
@click.argument("file", required=False)
def public(file: str | None) -> None:
    """Print the public half of the signing key in FILE, or in CASFS_SIGNING_KEY."""
    if not (secret := keys.load_signing_key(file, "FILE") if file else keys.signing_key()):
        raise click.UsageError(f"give the key's FILE, or set {keys.SIGNING_KEY}")
    click.echo(keys.public_pem(keys.public_half(secret)), nl=False)


@click.command()
@click.option("--unsigned", is_flag=True, help="Sign unsigned records even in a store that has signed ones.")
@click.option("--dry-run", is_flag=True, help="Say what would be signed, and change nothing.")
@store_option
@json_option
def sign(unsigned: bool, dry_run: bool, store: str, as_json: bool) -> None:
    """Sign what the store already has, with CASFS_SIGNING_KEY.

    This vouches for the store as it is. If someone may have changed it, use `casfs index --repair` instead.
    To change keys, give the new one, with the old one's public half in CASFS_TRUST.
    """
    from humanfriendly.text import pluralize

    from cache_tiers.stores.opener import open_store
    from indexer.repair.sign import sign_store

    with ThreadPoolExecutor(16) as pool:
        done = sign_store(open_store(store), pool, warn, unsigned=unsigned, dry_run=dry_run)
    if as_json:
        print_json({"dry_run": dry_run, **done._asdict()})
    else:
        for record, reason in done.left.items():
            click.echo(printable(f"{record}: {reason}"))
        signed = f"{'would sign' if dry_run else 'signed'} {pluralize(done.signed, 'record')}"
        click.echo(f"{signed}; {done.unchanged} had this key's signature already")
    if done.left:
        raise Error(
            f"{pluralize(len(done.left), 'record')} not signed, as someone else may have written them: "
            "run `casfs index --repair` on their images; "
            f"if they are yours, add --unsigned, or add their key to {keys.TRUST}"
        )
