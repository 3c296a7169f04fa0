"""From cells to the tables."""

from collections.abc import Sequence
from statistics import median

from bench.compare import ceiling
from bench.compare.columns import CEILING, FLAGS, GATEWAY, NGINX, OLLAMA, RELEASE, TUNED
from bench.compare.lines import Line, headline, lines, measured_headlines, with_spread
from bench.compare.natural import SHAPES, WARM
from bench.compare.plan import WORKLOADS, Headline
from bench.compare.trial import Cell
from llama_gateway.tools.load.output import figure, table

NAMES = {
    NGINX: "nginx",
    OLLAMA: "Ollama",
    FLAGS: "nginx, our flags",
    RELEASE: "Release",
    GATEWAY: "Gateway",
    TUNED: "Gateway, tuned",
}
_HEADLINE_COLUMNS = (NGINX, OLLAMA, GATEWAY, TUNED)
_UNEQUAL = 0.03  # of the tokens
_LEGEND = "Medians, with the range, or a 95% interval where there are more than 8 samples."


def markdown(cells: Sequence[Cell]) -> str:
    notes = "\n".join(f"- {note}" for note in [*_provenance(cells), *_cautions(cells)])
    return "\n\n".join([*_large_model(cells), *_small_model(cells), _LEGEND, notes]).strip() + "\n"


def _large_model(cells: Sequence[Cell]) -> list[str]:
    if not (measured := measured_headlines(cells)):
        return []
    header = ["Generated tokens/s", *(NAMES[each] for each in _HEADLINE_COLUMNS), "Ceiling"]
    header += ["Against nginx", "Tuned, against nginx", "Against Ollama"]
    rows = [_speeds(each, cells) for each in measured]
    if any(headline(each, cells).of(RELEASE) for each in measured):
        header.append("Against the release")
        for row, each in zip(rows, measured, strict=True):
            row.append(headline(each, cells, baseline=RELEASE).result_text())
    speeds = table(header, rows)
    header = ["Workload", "Server", "Memory, MB", "Start, s", "Prefilled", "Generated", "Settings"]
    whole = [each for each in measured if each.metric != WARM]  # A cell's costs cover all waves.
    groups = ((each, headline(each, cells).of(c)) for each in whole for c in _HEADLINE_COLUMNS)
    costs = table(header, (_costs(each, group) for each, group in groups if group))
    parts = ["## SmolLM2-1.7B", speeds, costs]
    if batches := [cell for cell in cells if cell.column == CEILING]:
        rows = [[k, with_spread([c.samples[k][0] for c in batches])] for k in batches[0].samples]
        parts.append(table(["The engine's own batches", "Tokens/s"], rows))
    return parts


def _speeds(each: Headline, cells: Sequence[Cell]) -> list[str]:
    line = headline(each, cells)
    others = (headline(each, cells, TUNED), headline(each, cells, baseline=OLLAMA))
    values = [line.value_text(column) for column in _HEADLINE_COLUMNS]
    results = [one.result_text() for one in (line, *others)]
    return [each.label, *values, _ceiling(line, cells), *results]


def _ceiling(line: Line, cells: Sequence[Cell]) -> str:
    """For the least prefill with which any server on our engine did the work."""
    whole = [cell for cell in line.cells if cell.column != OLLAMA and not cell.errors]
    if not whole:
        return ""
    least = min(whole, key=lambda cell: cell.prefilled_tokens)
    work = (SHAPES[least.workload].callers, least.prefilled_tokens, least.generated_tokens)
    return with_spread([ceiling.limit(cell, *work) for cell in cells if cell.column == CEILING])


def _costs(each: Headline, cells: Sequence[Cell]) -> list[str]:
    first = cells[0]
    memory = figure(round(median(cell.front_mb + cell.engine_mb for cell in cells)))
    start = f"{median(cell.start_seconds for cell in cells):.1f}"
    # Ollama counts a prompt's tokens whether or not they were cached.
    prefilled = figure(median(c.prefilled_tokens for c in cells)) if first.column != OLLAMA else ""
    generated = figure(median(cell.generated_tokens for cell in cells))
    settings = " ".join(f"{k.removeprefix('SM_LLAMA_CPP_')}={v}" for k, v in first.tuned.items())
    if first.column == TUNED:
        settings = settings or "no change"
        settings += f", tuned on {first.tuned_on}" if first.tuned_on != first.workload else ""
    return [each.label, NAMES[first.column], memory, start, prefilled, generated, settings]


def _small_model(cells: Sequence[Cell]) -> list[str]:
    if not (measured := lines(cells)):
        return []
    optional = [each for each in (FLAGS, RELEASE) if any(cell.column == each for cell in cells)]
    header = ["Workload", "Measure", *(NAMES[each] for each in (NGINX, *optional, GATEWAY))]
    header += ["Against nginx", *["Against the release"] * (RELEASE in optional), "Memory, MB"]
    return ["## SmolLM2-135M", table(header, (_small_row(line, optional) for line in measured))]


def _small_row(line: Line, optional: list[str]) -> list[str]:
    row = line.row
    columns = [row.baseline, *optional, row.ours]
    values = [line.value_text(c) if row.ours == GATEWAY or c != RELEASE else "" for c in columns]
    if row.baseline != NGINX and values[0]:
        values[0] = f"bare engine: {values[0]}"
    results = [line.result_text(), *[line.against_release().result_text()] * (RELEASE in optional)]
    memory = " / ".join(_memory(line.of(column)) for column in columns)
    return [row.label, row.metric, *values, *results, memory]


def _memory(cells: Sequence[Cell]) -> str:
    if not cells:
        return "-"
    return f"{median(c.front_mb for c in cells):.0f}+{median(c.engine_mb for c in cells):.0f}"


def _provenance(cells: Sequence[Cell]) -> list[str]:
    commits: dict[str, set[str]] = {}
    for cell in cells:
        who = "The release column ran" if cell.column == RELEASE else "Measured at"
        commits.setdefault(who, set()).add(cell.commit)
    return [f"{who} commit {', '.join(sorted(each))}." for who, each in commits.items()]


def _cautions(cells: Sequence[Cell]) -> list[str]:
    """Whatever makes a comparison less than it seems."""
    notes = [f"Some cells ran with `{cell.options}`." for cell in cells if cell.options]
    for cell in cells:
        if WORKLOADS[cell.workload].sheds_load:
            continue
        where = f"{cell.workload}, {cell.column}, round {cell.round}"
        if cell.errors:
            notes.append(f"{where}: of {cell.requests} requests these failed: {cell.errors}.")
        peers = [c for c in cells if (c.workload, c.round) == (cell.workload, cell.round)]
        for field, name in (("generated_tokens", "tokens"), ("prompt_tokens", "prompt tokens")):
            own, most = getattr(cell, field), max(getattr(peer, field) for peer in peers)
            if own < most * (1 - _UNEQUAL):
                notes.append(f"{where}: {own} {name}, against {most} elsewhere.")
        if (together := median(cell.samples.get("events/read", [1]))) > 1.05:
            notes.append(f"{where}: events arrived {together:.2f} at a time.")
    return list(dict.fromkeys(notes))
