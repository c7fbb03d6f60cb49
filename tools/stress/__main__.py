"""The chaos run's command line."""

import os
import signal
import sys
import tempfile
from pathlib import Path

import click

from tools import servers
from tools.bench import report
from tools.bench.results import Result
from tools.namespace import enter_private_mounts
from tools.stress.scenarios import FULL, SCENARIOS, SHORT, Run


@click.command(context_settings={"show_default": True})
@click.argument("names", metavar=f"[{'|'.join(SCENARIOS)}]...", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--seed", default=1, help="Decides the faults, the reads and the times of the kills.")
@click.option("--short", is_flag=True, help="Seconds, not minutes.")
@click.option("--kills", type=click.IntRange(1), help=f"How many.  [default: {FULL.kills}]")
@click.option("--upsets", type=click.IntRange(1), help=f"How many.  [default: {FULL.upsets}]")
def main(names: tuple[str, ...], seed: int, short: bool, kills: int | None, upsets: int | None) -> None:
    """Hurt a node while readers check every byte. Exits with 1 if a target is missed."""
    scale = SHORT if short else FULL
    scale = scale._replace(kills=kills or scale.kills, upsets=upsets or scale.upsets)
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "CASFS_"))}
    os.environ.clear()
    os.environ.update(kept, CASFS_CONFIG=os.devnull)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    enter_private_mounts()
    missed = False
    with tempfile.TemporaryDirectory(prefix="casfs-chaos-") as scratch, servers.minio(Path(scratch, "s3")) as s3:
        run = Run(Path(scratch).resolve(), s3, scale, seed)
        for name in names or SCENARIOS:
            title, scenario = SCENARIOS[name]
            scenario(run, result := Result(title, "", ""))
            report.show(name, result)
            missed |= any(row.missed for row in result.rows)
    sys.exit(missed)


main(prog_name="tools/chaos")
