"""The benchmark's command line."""

import fcntl
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import click
import psutil

from tools.bench import report, results
from tools.bench.jobs import Job, all_jobs
from tools.bench.rig import Rig, note
from tools.namespace import enter_private_mounts

_CHECKOUT = Path(__file__).parents[2]


def _machine() -> str:
    memory = psutil.virtual_memory().total / 2**30
    linux = ".".join(platform.release().split(".")[:2])
    cores = len(os.sched_getaffinity(0))
    return f"{cores} {platform.machine()} cores, {memory:.0f} GiB, Linux {linux}, Python {platform.python_version()}"


def _select(only: tuple[str, ...]) -> list[Job]:
    jobs = all_jobs()
    names = {name for words in only for name in words.split(",")}
    if unknown := names - {name for job in jobs for name in (job.name, job.group)}:
        raise click.UsageError(f"no job or group is named {', '.join(sorted(unknown))}: --list shows them")
    return [job for job in jobs if not names or names & {job.name, job.group}]


def _render(directory: Path) -> None:
    docs = _CHECKOUT / "docs"
    kept = results.load(docs / "performance.json") | results.load(directory / "results.json")
    ordered = {job.name: kept[job.name] for job in all_jobs() if job.name in kept}
    results.save(docs / "performance.json", ordered)
    try:
        report.write_table(docs / "performance.md", ordered)
        report.draw_chart(docs / "cold-start.svg", ordered)
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from error


def _measure(rig: Rig, jobs: list[Job]) -> list[str]:
    """Return the names of the jobs that failed. One failure does not cost the rest of a long run."""
    describe = ["git", "-C", str(_CHECKOUT), "describe", "--always", "--dirty"]
    commit = subprocess.run(describe, capture_output=True, text=True).stdout.strip()
    failed = []
    for job in jobs:
        started = time.monotonic()
        result = results.Result(job.title, _machine(), commit)
        try:
            job.measure(rig, result)
        except Exception:
            traceback.print_exc()
            failed.append(job.name)
        else:
            if rig.scale == 1:
                results.merge(rig.directory / "results.json", {job.name: result})
        note(f"{job.name} {'FAILED after' if job.name in failed else 'took'} {time.monotonic() - started:.0f} s")
        report.show(job.name, result)
    return failed


@click.command(context_settings={"show_default": True})
@click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=Path("/var/tmp/casfs-bench"),
    help="For images, stores and results.json. It takes about 60 GB, and is reused.",
)
@click.option("--only", multiple=True, metavar="NAME,...", help="Jobs or groups to run.")
@click.option("--runs", type=click.IntRange(1), default=5, help="Runs behind each median.")
@click.option(
    "--baseline-runs",
    type=click.IntRange(0),
    help="The same for containerd's pulls and other long measurements; 0 leaves containerd out.  [default: up to 3]",
)
@click.option(
    "--scale",
    type=click.FloatRange(0, min_open=True),
    default=1.0,
    help="Multiply the sizes of large files by this, to try a job out. Such results are not kept.",
)
@click.option("--reindex", is_flag=True, help="Drop the kept stores first, as after a change to indexing or profiles.")
@click.option("--list", "list_jobs", is_flag=True, help="List the jobs, and run none.")
@click.option("--render", is_flag=True, help="Put the results so far into docs/, and run nothing.")
def main(
    directory: Path,
    only: tuple[str, ...],
    runs: int,
    baseline_runs: int | None,
    scale: float,
    reindex: bool,
    list_jobs: bool,
    render: bool,
) -> None:
    """Measure casfs beside containerd and a warm start. Exits with 1 if a job fails; a missed target is only marked."""
    jobs = _select(only)
    if list_jobs:
        click.echo("\n".join(f"{job.group:14}{job.name:20}{job.title}" for job in jobs))
        return
    if render:
        _render(directory)
        return
    for name in [name for name in os.environ if name.startswith(("AWS_", "CASFS_"))]:
        del os.environ[name]
    os.environ["CASFS_CONFIG"] = os.devnull
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the servers are stopped
    enter_private_mounts()
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise click.ClickException(f"another benchmark is using {directory}: wait for it to end") from None
        if reindex:
            shutil.rmtree(directory / "stores", ignore_errors=True)
        with Rig(directory, runs, min(runs, 3) if baseline_runs is None else baseline_runs, scale) as rig:
            failed = _measure(rig, jobs)
    if failed:
        raise click.ClickException(f"these jobs failed: {', '.join(failed)}")


main(prog_name="tools/benchmark")
