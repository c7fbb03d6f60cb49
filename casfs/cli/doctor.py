"""`casfs doctor`: what keeps casfs from working well on this machine, and how to fix it."""

import sys
from pathlib import Path

import click

from casfs.cli.options import cache_dir_option, json_option, store_option
from casfs.cli.output import print_json, printable

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


@click.command()
@store_option
@cache_dir_option
@json_option
def doctor(store: str, cache_dir: Path, as_json: bool) -> None:
    """Check this machine, the cache and the store, and name each fix.

    The exit status is 1 if a check failed, and 0 if there are only warnings.
    """
    from casfs.observe.checks import examine

    findings = []
    for finding in examine(cache_dir, store):
        findings.append(finding)
        if not as_json:
            status = click.style(f"{finding.status:9}", fg=_COLOURS[finding.status])
            click.echo(f"{status}{finding.check:10}{printable(finding.detail)}")
            if finding.fix:
                click.echo(f"{'':19}fix: {printable(finding.fix)}")
    failed = any(finding.status == "failed" for finding in findings)
    if as_json:
        print_json({"ok": not failed, "checks": [finding._asdict() for finding in findings]})
    sys.exit(int(failed))
