"""Results as people read them: on the terminal, as the table in docs/performance.md, and as its chart."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tools.bench.links import RATES
from tools.bench.results import Result

BEGIN, END = "<!-- benchmark: begin -->", "<!-- benchmark: end -->"
AGAINST_WARM = "time against warm"
AGAINST_CONTAINERD = "containerd's pull and run against casfs"
SOCI, PARALLEL_PULL = "SOCI", "containerd 2's parallel pull"
ESTARGZ, ESTARGZ_RECORDED = "eStargz", "eStargz with its recorded start"
_PEERS = (ESTARGZ, ESTARGZ_RECORDED, SOCI, PARALLEL_PULL)
_COLUMNS = ("measure", "median", "runs", "target", "verdict")


def _with(profile: bool) -> str:
    return f"with {'a' if profile else 'no'} profile"


def faster_than(peer: str, *, profile: bool) -> str:
    return f"times faster than {peer}, {_with(profile)}"


def pulled_against_warm(*, profile: bool) -> str:
    return f"casfs {_with(profile)}, against warm"


class Selected(NamedTuple):
    caption: str
    """A ratio's caption names its two sides in their order."""
    job: str
    label: str


_S5CMD_THEN_READ = "against s5cmd's download and then the same"
_S5CMD_THEN_START = "against s5cmd and then a warm start"
_FIRST_ANSWER = "first answer against a boot on a warm node"

SELECTION = {
    "`import torch` on an empty node": [
        Selected("With a profile, against warm", "profile", AGAINST_WARM),
        Selected(
            "The lean fetch with a warm start beside it",
            "profile",
            "the leanest fetch beside a warm start, against warm",
        ),
        Selected(
            "The lean fetch with a warm start after it",
            "profile",
            "the leanest fetch and then a warm start, against warm",
        ),
        Selected("containerd 1.6, against casfs with a profile", "profile", AGAINST_CONTAINERD),
        Selected("Fetched with a profile", "profile", "fetched"),
        Selected("With no profile, against warm", "no-profile", AGAINST_WARM),
        Selected("Fetched with no profile", "no-profile", "fetched"),
        Selected("The second node with `--learn`, against warm", "learning", "the second node against warm"),
        Selected("The same once the records are merged", "learning", "after merging, against warm"),
        Selected(
            "With only its large libraries learned, against nothing learned",
            "learning",
            "knowing only its large libraries, against knowing nothing",
        ),
        Selected("The rebuild, with an inherited profile, against warm", "inherited", AGAINST_WARM),
        Selected("In FUSE mode, with a profile, against warm", "fuse-mode", AGAINST_WARM),
        Selected("Restored under runc, against a warm boot", "restore", f"runc: {_FIRST_ANSWER}"),
        Selected("The same under gVisor", "restore", f"runsc: {_FIRST_ANSWER}"),
        Selected("With signatures checked, against without", "signatures", "time against an unsigned store"),
        Selected("Requests that signatures add", "signatures", "requests added"),
        Selected(
            "Restored, against the same checkpoint unencrypted",
            "restore-encryption",
            "first answer against the same checkpoint in the clear",
        ),
    ],
    "The same through containerd, beside other ways to pull": [
        *(Selected(label, "peers", label) for label in (pulled_against_warm(profile=each) for each in (True, False))),
        *(
            Selected(f"{peer}, against casfs {_with(profile)}", "peers", faster_than(peer, profile=profile))
            for peer in _PEERS
            for profile in (True, False)
        ),
    ],
    "Other first starts, with no profile of their own": [
        Selected("SciPy, against warm", "first-start", f"scipy: {AGAINST_WARM}"),
        Selected("Compiling with g++, against warm", "first-start", f"g++: {AGAINST_WARM}"),
        Selected(
            "SciPy in an image with torch's profile, against one with none",
            "other-programs",
            "scipy: with the profile against none",
        ),
    ],
    "A model server on an empty node": [
        Selected("Its first answer with a profile, against warm", "first-answer", "first answer, against warm"),
        Selected("The first request alone, against warm", "first-answer", "the first request alone, against warm"),
        Selected("Restored under runc, against a warm boot", "restore-server", f"runc: {_FIRST_ANSWER}"),
        Selected("The same under gVisor", "restore-server", f"runsc: {_FIRST_ANSWER}"),
    ],
    "Pods on an empty node": [
        Selected("`import torch` on overlayfs, against casfs", "pod", "times faster than on overlayfs"),
        Selected("casfs, against a warm node", "pod", "time against the same pod on a warm node"),
        Selected("In a user namespace, against an ordinary pod", "pod-user-namespace", "time against an ordinary pod"),
        Selected("Fetched for 20 pods, against one", "pod-replicas", "fetched from the store, against one pod"),
        Selected("The text server on overlayfs, against restored", "pod-restore", "times faster than on overlayfs"),
        Selected(
            "Restored, against a warm boot", "pod-restore", "first answer against the same pod's boot on a warm node"
        ),
    ],
    "Large files": [
        Selected(
            "`read` of 2 GB of weights, against s5cmd and then `read`", "large-read", f"`read` {_S5CMD_THEN_READ}"
        ),
        Selected("Its CPU time for a GB, against theirs", "large-read", "`read`: CPU for a GB, against s5cmd's"),
        Selected("The same by `mmap`", "large-mmap", f"`mmap` {_S5CMD_THEN_READ}"),
        Selected("`casfs warm --all`, against s5cmd", "large-warm", "`warm --all` against s5cmd's download"),
        Selected(
            "`read` on the reference link, against s5cmd and then `read`", "large-slow", f"`read` {_S5CMD_THEN_READ}"
        ),
        Selected("Their size in the store, against the file's", "large-stored", "stored size against the file's"),
        Selected("`read` of 20 GB, against 2 GB", "huge-read", "`read` against the 2 GB file's"),
        Selected("The daemon's peak memory meanwhile", "huge-read", "the daemon's memory peak"),
        Selected(
            "`read` with two crawling connections, against none",
            "crawling",
            "`read` against a link with no such connections",
        ),
        Selected("The daemon's CPU time that holds the GIL", "gil", "share of the daemon's CPU time that holds it"),
        Selected(
            "`read` of random bytes over HTTP, against s5cmd and then `read`",
            "incompressible",
            f"`read` {_S5CMD_THEN_READ}",
        ),
    ],
    "Loading a model on an empty node": [
        Selected(
            "2 GB of shards with profiles, against s5cmd and then warm", "shards", f"with profiles, {_S5CMD_THEN_START}"
        ),
        Selected("The same with none for the model", "shards", f"with none for the model, {_S5CMD_THEN_START}"),
        Selected("The same with no profiles", "shards-no-profile", f"with no profiles, {_S5CMD_THEN_START}"),
        Selected("With profiles, on the reference link", "shards-slow", f"with profiles, {_S5CMD_THEN_START}"),
        Selected(
            "With profiles, against the Run:ai streamer on a warm node",
            "shards-streamer",
            "against the Run:ai streamer on a warm node",
        ),
        Selected(
            "SmolLM2 with profiles, against s5cmd and then warm",
            "hub-model",
            f"fast link: with profiles, {_S5CMD_THEN_START}",
        ),
        Selected("SmolLM2's size in the store, against the file's", "hub-model", "stored size against the file's"),
        *(
            Selected(
                f"A pod with the shards by CSI, against an init container, on the {link}",
                "pod-volume",
                f"{link}: time against an init container with s5cmd",
            )
            for link in ("reference link", "fast link")
        ),
        Selected("`casfs download` of the shards, against `warm --all`", "download", "against `warm --all`"),
        Selected("Fetched by four such processes, against one", "download-shared", "fetched by four, against one"),
    ],
    "Beside a model's download": [
        Selected(f"{caption}, at {rate:,} MB/s", f"link-{rate}", label)
        for caption, label in (
            ("A small read's extra wait", "a small read's longest extra wait"),
            ("The daemon's peak memory", "the daemon's memory peak"),
        )
        for rate in RATES
    ],
    "Nodes": [
        Selected(
            "`import torch` on a full cache, against warm", "full-cache", "`import torch` under runc against warm"
        ),
        Selected(
            "Reading small files there, against warm",
            "full-cache",
            "reading files up to 64 KiB under runc against warm",
        ),
        Selected(
            "The same, against a new overlay on the unpacked image",
            "full-cache",
            "reading files up to 64 KiB under runc against warm under a fresh overlay",
        ),
        Selected("Fetched for the rebuild, after the first build", "upgrade", "fetched"),
        Selected(
            "The daemon's peak memory, with no profile", "no-profile", "daemon's memory peak, memory tier included"
        ),
        Selected(
            "The same while every byte is read, without the memory tier",
            "daemon-memory",
            "peak of all its processes, less a memory tier of 32 MB",
        ),
        Selected("Longest stall after the serving process is killed", "kills", "longest stall"),
        Selected("A fleet's S3 bytes through Valkey, against one node's", "fleet", "bytes from S3, against one node's"),
    ],
    "The store": [
        Selected("Indexing, against containerd's pull", "index", "time against containerd's pull"),
        Selected("Its size, against gzip layers", "index", "store against the gzip layers"),
        Selected("Added by the rebuild", "index-rebuild", "under the same name: added"),
        Selected("Added by a one-line change, at worst in 30", "rebuilds", "added to the store, at worst"),
        Selected("With 3 of 30 builds kept, against a fresh store", "retention", "after two runs of gc"),
    ],
}
"""The rows of docs/performance.md, by heading: those that a user would choose by."""


def show(name: str, result: Result) -> None:
    table = Table(*_COLUMNS, title=Text(f"{name}: {result.title}"), title_justify="left", box=None)
    for row in result.rows:
        table.add_row(*map(Text, row.cells()), style="red" if row.missed else None)
    console = Console()
    if not console.is_terminal:
        console.width = 160
    console.print(table, "")


def markdown(results: Mapping[str, Result]) -> str:
    """Tabulate the selected rows, leaving out those that have no result."""
    rows = {(job, row.label): row for job, result in results.items() for row in result.rows}
    lines, machines = ["| Measure | Median | Runs |", "|---|---|---|"], []
    for heading, selection in SELECTION.items():
        measured = [each for each in selection if (each.job, each.label) in rows]
        if measured:
            lines.append(f"| **{heading}** | | |")
        for caption, job, label in measured:
            row = rows[job, label]
            _, figure, _, target, _ = row.cells()
            missed = f"; misses its target of {target}" if row.missed else ""
            lines.append(f"| {caption} | {figure}{missed} | {len(row.samples)} |")
            machines.append(results[job].machine)
    return "\n".join([*lines, "", f"Measured on {'; '.join(dict.fromkeys(machines))}."])


def write_table(page: Path, results: Mapping[str, Result]) -> None:
    """Replace what stands between the page's two markers."""
    before, _, rest = page.read_text().partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} needs the lines {BEGIN} and {END}, for the table to go between")
    page.write_text(f"{before}{BEGIN}\n{markdown(results)}\n{END}{after}")


def draw_chart(path: Path, results: Mapping[str, Result]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    if "peers" not in results:
        raise ValueError("the chart needs the job peers: run it first")
    result, other, ours = results["peers"], "#9aa5b1", "#1f6feb"
    peers = [(peer, result.row(faster_than(peer, profile=True)).samples, other) for peer in _PEERS]
    plain, profiled = (result.row(pulled_against_warm(profile=each)) for each in (False, True))
    bars = [
        *sorted(peers, key=lambda bar: -statistics.median(bar[1])),
        ("casfs", plain.samples, ours),
        ("casfs, with a profile", profiled.samples, ours),
        ("already unpacked and cached", profiled.baseline, other),
    ]
    labels, samples, colours = zip(*reversed(bars), strict=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "casfs", "font.size": 11}):
        figure = Figure(figsize=(8, 0.8 + 0.4 * len(bars)), layout="constrained")
        axes = figure.subplots()
        drawn = axes.barh(labels, [statistics.median(times) for times in samples], color=colours, height=0.65)
        axes.bar_label(drawn, fmt="%.1f s", padding=5)
        figure.suptitle("From an empty node to “import torch” done (1.4 GB image, 2 Gbit/s link)", fontsize=12)
        axes.margins(x=0.1)
        axes.set_xticks([])
        axes.tick_params(left=False)
        axes.spines[:].set_visible(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
