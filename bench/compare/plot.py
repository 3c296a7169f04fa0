"""Draw the rows where more is better, as multiples of nginx as shipped."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from bench.compare.columns import GATEWAY, NGINX, OLLAMA, RELEASE, TUNED
from bench.compare.lines import TIMES, headline, lines, measured_headlines
from bench.compare.report import NAMES
from bench.compare.trial import Cell
from llama_gateway.tools.load.stats import spread

_COLOURS = {OLLAMA: "#b4bcc6", RELEASE: "#cdbb9a", GATEWAY: "#1f6fb4", TUNED: "#2a9d6a"}

Bar = tuple[str, list[float], float | None]  # a column, its ratios and its target


def _groups(cells: Sequence[Cell]) -> dict[str, list[Bar]]:
    groups: dict[str, list[Bar]] = {}
    for each in measured_headlines(cells):
        line, targets = (
            headline(each, cells),
            {OLLAMA: None, GATEWAY: each.default, TUNED: each.tuned},
        )
        groups[f"1.7B: {each.label}"] = [(c, line.compared(c), t) for c, t in targets.items()]
    for line in lines(cells):
        row = line.row
        if row.target and row.target.at_least:
            earlier = line.compared(RELEASE) if row.ours == GATEWAY else []
            ours: Bar = (GATEWAY, line.compared(row.ours), row.target.at_least)
            groups[f"135M: {row.label}"] = [(RELEASE, earlier, None), ours]
    drawable = {
        label: [bar for bar in bars if bar[1] and median(bar[1]) < math.inf]
        for label, bars in groups.items()
    }
    return {label: bars for label, bars in drawable.items() if bars}


def plot(cells: Sequence[Cell], path: Path) -> None:
    from matplotlib.figure import Figure

    if not (groups := _groups(cells)):
        path.unlink(missing_ok=True)
        return
    height = sum(len(bars) + 0.7 for bars in groups.values())
    drawing = Figure(figsize=(9, 1.2 + 0.19 * height), layout="constrained")
    axes = drawing.subplots()
    keys: dict[str, Any] = {NAMES[NGINX]: axes.axvline(1, color="0.3", linewidth=1)}
    y, ticks = 0.0, []
    for bars in groups.values():
        ticks.append(y + (len(bars) - 1) / 2)
        for column, values, target in bars:
            middle, (low, high) = median(values), spread(v for v in values if v < math.inf)
            keys[NAMES[column]] = axes.barh(y, middle, 0.9, color=_COLOURS[column])
            axes.plot([low, high], [y, y], color="black", linewidth=1)
            end = max(high, 1, target or 0)
            axes.text(end, y, f"  {middle:.2f}{TIMES}", va="center", fontsize=8)
            if target:
                [keys["Target"]] = axes.plot([target] * 2, [y - 0.45, y + 0.45], "#d62728", lw=2)
            y += 1
        y += 0.7
    axes.set_yticks(ticks, list(groups))
    axes.set(xlabel="Work done, as a multiple of nginx as shipped", ylim=(y - 0.7, -1))
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    drawing.legend(keys.values(), keys, loc="outside upper center", ncols=6, frameon=False)
    drawing.savefig(path, dpi=130)
