"""Results as people read them: on the terminal, as the table in docs/performance.md, and as its chart."""

import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tools.bench.results import Result

BEGIN, END = "<!-- benchmark: begin -->", "<!-- benchmark: end -->"
AGAINST_WARM = "time against warm"
AGAINST_CONTAINERD = "containerd's pull and run against casfs"
_COLUMNS = ("measure", "median", "runs", "target", "verdict")


def show(name: str, result: Result) -> None:
    table = Table(*_COLUMNS, title=Text(f"{name}: {result.title}"), title_justify="left", box=None)
    for row in result.rows:
        table.add_row(*map(Text, row.cells()), style="red" if row.missed else None)
    console = Console()
    if not console.is_terminal:
        console.width = 160
    console.print(table, "")


def markdown(results: Mapping[str, Result]) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    lines = [line(_COLUMNS), line(["---"] * len(_COLUMNS))]
    for name, result in results.items():
        lines.append(line([f"**{result.title}** (`{name}`)"] + [""] * (len(_COLUMNS) - 1)))
        lines += [line(row.cells()) for row in result.rows]
    machines = dict.fromkeys(result.machine for result in results.values())
    return "\n".join([*lines, "", f"Measured on {'; '.join(machines)}."])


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

    if not results.keys() >= {"profile", "no-profile"}:
        raise ValueError("the chart needs the jobs profile and no-profile: run them first")
    profile, no_profile = results["profile"], results["no-profile"]
    other, ours = "#9aa5b1", "#1f6feb"
    bars = [
        ("containerd: pull, then run", profile.row(AGAINST_CONTAINERD).samples, other),
        ("casfs", no_profile.row(AGAINST_WARM).samples, ours),
        ("casfs, with a profile", profile.row(AGAINST_WARM).samples, ours),
        ("already unpacked and cached", profile.row(AGAINST_WARM).baseline, other),
    ]
    labels, samples, colours = zip(*reversed(bars), strict=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "casfs", "font.size": 11}):
        figure = Figure(figsize=(8, 2.4), layout="constrained")
        axes = figure.subplots()
        drawn = axes.barh(labels, [statistics.median(times) for times in samples], color=colours, height=0.65)
        axes.bar_label(drawn, fmt="%.1f s", padding=5)
        figure.suptitle("From an empty node to “import torch” done (1.4 GB image, 2 Gbit/s link)", fontsize=12)
        axes.margins(x=0.1)
        axes.set_xticks([])
        axes.tick_params(left=False)
        axes.spines[:].set_visible(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
