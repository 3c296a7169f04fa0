"""Compare the columns of one row, judge the result, and write its figures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median

from bench.compare.columns import GATEWAY, NGINX, OLLAMA, RELEASE, TUNED
from bench.compare.plan import HEADLINES, KEPT, ROWS, WORKLOADS, Bound, Headline, Row
from bench.compare.trial import Cell
from llama_gateway.tools.load.output import figure
from llama_gateway.tools.load.stats import spread

TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class Line:
    """One row, and the cells of its workload."""

    row: Row
    cells: Sequence[Cell]

    def of(self, column: str) -> list[Cell]:
        return [cell for cell in self.cells if cell.column == column]

    def samples(self, column: str) -> dict[tuple[int, int], float]:
        return {
            (cell.round, index): value
            for cell in self.of(column)
            for index, value in enumerate(cell.samples.get(self.row.metric, []))
        }

    def compared(self, column: str) -> list[float]:
        """Each sample against the baseline's for the same requests, so that drift cancels."""
        ours, theirs = self.samples(column), self.samples(self.row.baseline)
        if self.row.kind == "value":
            return list(ours.values())
        pairs = [(value, theirs[key]) for key, value in ours.items() if key in theirs]
        if self.row.kind == "difference":
            return [a - b for a, b in pairs]
        return [a / b if b else math.inf if a else 1 for a, b in pairs]

    def against_release(self) -> "Line":
        row = replace(self.row, kind="ratio", target=self.row.guard, baseline=RELEASE)
        return Line(row, self.cells if self.row.ours == GATEWAY else [])

    def verdict(self) -> str:
        row, values = self.row, self.compared(self.row.ours)
        if not (values and row.target):
            return ""
        if not WORKLOADS[row.workload].sheds_load and any(c.errors for c in self.of(row.ours)):
            return "**missed**: errors"
        low = -math.inf if row.target.at_least is None else row.target.at_least
        high = math.inf if row.target.at_most is None else row.target.at_most
        return "met" if low <= median(values) <= high else "**missed**"

    def value_text(self, column: str) -> str:
        return with_spread(list(self.samples(column).values()))

    def result_text(self) -> str:
        """The comparison, its target and the verdict."""
        row, values = self.row, self.compared(self.row.ours)
        result = "" if row.kind == "value" else with_spread(values, row.kind)
        target = (
            f"{_target(row.target, row.kind)} {self.verdict()}" if row.target and values else ""
        )
        return "; ".join(filter(None, (result, target)))


def line(row: Row, cells: Sequence[Cell]) -> Line:
    return Line(row, [cell for cell in cells if cell.workload == row.workload])


def lines(cells: Sequence[Cell]) -> list[Line]:
    return [each for row in ROWS if (each := line(row, cells)).cells]


def headline(
    each: Headline, cells: Sequence[Cell], ours: str = GATEWAY, baseline: str = NGINX
) -> Line:
    """The target is to beat Ollama, and to stay within a tenth of the release."""
    least = {GATEWAY: each.default, TUNED: each.tuned}.get(ours)
    target = {OLLAMA: Bound(1), RELEASE: KEPT}.get(baseline, Bound(least)) if least else None
    row = Row(each.label, each.workload, each.metric, "ratio", target, None, ours, baseline)
    return line(row, cells)


def measured_headlines(cells: Sequence[Cell]) -> list[Headline]:
    measured = {(cell.workload, metric) for cell in cells for metric in cell.samples}
    return [each for each in HEADLINES if (each.workload, each.metric) in measured]


def with_spread(values: Sequence[float], kind: str = "value") -> str:
    if not values:
        return ""
    text = _number(median(values), kind) + (TIMES if kind == "ratio" else "")
    low, high = (_number(each, kind) for each in spread(values))
    return f"{text} ({low} to {high})" if len(values) > 1 else text


def _number(value: float, kind: str) -> str:
    if kind == "ratio":
        return f"{value:.{3 if 0.9 < value < 1.1 else 2}f}"
    return f"{value:+.2f}" if kind == "difference" else figure(value)


def _target(bound: Bound, kind: str) -> str:
    sign, value = ("≥", bound.at_least) if bound.at_most is None else ("≤", bound.at_most)
    return f"{sign} {round(value or 0, 2):,g}{TIMES if kind == 'ratio' else ''}"
