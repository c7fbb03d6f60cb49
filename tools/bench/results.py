"""What a job found: rows with their samples, baselines and targets, and the JSON file that keeps them by job."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import msgspec

MB = 1e6


def _format(value: float, unit: str) -> str:
    number = f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"
    return f"{number}{unit}" if unit in ("", "x", "%") else f"{number} {unit}"


class Row(msgspec.Struct, omit_defaults=True):
    label: str
    samples: list[float]
    unit: str
    baseline: list[float] = []
    """With these, the row's value is the ratio of the two medians."""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def value(self) -> float:
        return statistics.median(self.samples) / (statistics.median(self.baseline) if self.baseline else 1)

    @property
    def missed(self) -> bool:
        return (self.at_most is not None and self.value > self.at_most) or (
            self.at_least is not None and self.value < self.at_least
        )

    def cells(self) -> tuple[str, str, str, str, str]:
        """The label, the figure, the number of runs, the target, and whether that is met."""
        unit = "x" if self.baseline else self.unit
        figure, runs = _format(self.value, unit), str(len(self.samples))
        if self.baseline:
            parts = (_format(statistics.median(side), self.unit) for side in (self.samples, self.baseline))
            figure += f" ({' / '.join(parts)})"
            runs += f" / {len(self.baseline)}"
        bounds = (("at most", self.at_most), ("at least", self.at_least))
        target = ", ".join(f"{words} {_format(bound, unit)}" for words, bound in bounds if bound is not None)
        return self.label, figure, runs, target, "" if not target else "MISSED" if self.missed else "met"


class Result(msgspec.Struct):
    """One job's rows. Each job carries its own baselines, so jobs from different runs can stand in one table."""

    title: str
    machine: str
    commit: str
    rows: list[Row] = []

    def figure(
        self,
        label: str,
        samples: Sequence[float],
        unit: str = "",
        *,
        at_most: float | None = None,
        at_least: float | None = None,
    ) -> None:
        self.ratio(label, samples, [], unit, at_most=at_most, at_least=at_least)

    def ratio(
        self,
        label: str,
        samples: Sequence[float],
        baseline: Sequence[float],
        unit: str = "s",
        *,
        at_most: float | None = None,
        at_least: float | None = None,
    ) -> None:
        rounded = [[round(sample, 4) for sample in side] for side in (samples, baseline)]
        self.rows.append(Row(label, rounded[0], unit, rounded[1], at_most, at_least))

    def row(self, label: str) -> Row:
        for row in self.rows:
            if row.label == label:
                return row
        raise ValueError(f"the results of {self.title} have no row for {label}: run that job again, with baselines")


def load(path: Path) -> dict[str, Result]:
    return msgspec.json.decode(path.read_bytes(), type=dict[str, Result]) if path.exists() else {}


def save(path: Path, results: dict[str, Result]) -> None:
    lines = (b"%s: %s" % (msgspec.json.encode(name), msgspec.json.encode(result)) for name, result in results.items())
    path.write_bytes(b"{\n" + b",\n".join(lines) + b"\n}\n")


def merge(path: Path, results: dict[str, Result]) -> None:
    """Replace these jobs in the file, and keep its others."""
    save(path, load(path) | results)
