"""The run as one Markdown document."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from bench.gpu.plan import FRONTS
from bench.gpu.run import Ceiling, Outcome
from llama_gateway.tools.load.output import figure, table


def render(about: str, outcomes: Sequence[Outcome], ceiling: Ceiling) -> str:
    ran = [each for each in outcomes if not each.failure]
    parts = ["# The gateway on this machine", about]
    parts.append(
        "A cell has the tokens a second, their ratio to the setup that the row is compared with, "
        "and the median time to the first token. Each is one short sample. One with errors is "
        "compared with nothing."
    )
    for title in dict.fromkeys(each.setup.table for each in ran):
        parts += [f"## {title}", _speeds(title, ran)]
        if title == FRONTS and ceiling.speeds:
            parts += ["## The ceiling of one engine", _ceiling(ran, ceiling.speeds)]
    parts += ["## Plan against memory taken", _memory(ran)]
    parts.append(
        "The host's plan includes caches that a short run does not fill, and a GPU's includes the "
        "engine's margin of 1,024 MiB."
    )
    for each in ran:
        if kill := each.kill:
            pause = f"The longest pause, for the restart, was {kill.longest_pause:.2f} s."
            parts.append("## A kill under streams")
            parts.append(f"{kill.whole} of {kill.answers} answers were whole. {pause}")
    if problems := [*_problems(outcomes, ceiling)]:
        parts += ["## Problems", "\n".join(f"- {each}" for each in problems)]
    return "\n\n".join(parts) + "\n"


def _speeds(title: str, outcomes: Sequence[Outcome]) -> str:
    by_label = {each.setup.label: each for each in outcomes}
    own = [each for each in outcomes if each.setup.table == title]
    loads = [*dict.fromkeys(name for each in own for name in each.speeds)]

    def cell(outcome: Outcome, load: str) -> str:
        if (speed := outcome.speeds.get(load)) is None:
            return ""
        text, baseline = figure(speed.tokens_per_second), by_label.get(outcome.setup.baseline)
        if speed.errors:
            text += " (with errors)"
        elif baseline and (other := baseline.speeds[load]).tokens_per_second and not other.errors:
            text += f" ({speed.tokens_per_second / other.tokens_per_second:.2f}x)"
        return f"{text}, {figure(1000 * speed.first_token)} ms" if speed.first_token else text

    rows = ([e.setup.label, *(cell(e, load) for load in loads), e.setup.baseline] for e in own)
    return table(["Setup", *loads, "Compared with"], rows)


def _ceiling(outcomes: Sequence[Outcome], ceiling: Mapping[str, float]) -> str:
    rows = [["`llama-batched-bench`, tokens a second", *map(figure, ceiling.values())]]
    for each in outcomes:
        if each.setup.table == FRONTS:
            shares = (each.speeds[load].tokens_per_second / most for load, most in ceiling.items())
            rows.append([each.setup.label, *(f"{share:.0%}" for share in shares)])
    return table(["Setup", *ceiling], rows)


def _memory(outcomes: Sequence[Outcome]) -> str:
    devices = [*dict.fromkeys(device for each in outcomes for device in each.memory)]
    header = ["Setup", "A request may use", "Start, s"]
    header += [f"{device}: MiB taken of planned" for device in devices]
    rows = []
    for each in (each for each in outcomes if each.memory):
        sizes = ("{1:,} of {0:,}".format(*each.memory.get(name, (0, 0))) for name in devices)
        rows.append([each.setup.label, each.layout, f"{each.start_seconds:.1f}", *sizes])
    return table(header, rows)


def _problems(outcomes: Sequence[Outcome], ceiling: Ceiling) -> Iterator[str]:
    if ceiling.failure:
        yield f"The ceiling was not measured: {ceiling.failure}"
    for each in outcomes:
        if each.failure:
            yield f"{each.setup.label} did not run: {each.failure}"
        for load, speed in each.speeds.items():
            for error, count in Counter(speed.errors).most_common(3):
                yield f"{each.setup.label}, {load}: {count} requests ended with: {error[:200]}"
