"""Which cells are left to measure, in an order that favours no column, and how long they take."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from bench.compare.columns import GATEWAY, NGINX, OLLAMA, TUNED
from bench.compare.plan import WORKLOADS

Key = tuple[str, str, int]  # a cell's workload, column and round

_SLOWNESS = {OLLAMA: 1.8, NGINX: 1.2, TUNED: 0.8}
# The seconds that a start takes with the large model. A gateway's is longer, for its many slots.
_LARGE_STARTS = {GATEWAY: 15, TUNED: 15}


@dataclass(frozen=True)
class Sitting:
    """One start of a server for each column, and the workloads that then run on them."""

    workloads: tuple[str, ...]
    columns: tuple[str, ...]
    round: int

    def seconds(self, scale: float) -> float:
        """A rough estimate, for two cores and a compiled engine."""
        workloads = [WORKLOADS[name] for name in self.workloads]
        work = scale * sum(each.seconds for each in workloads)
        starts = (_LARGE_STARTS.get(each, 6) if workloads[0].large else 2 for each in self.columns)
        return sum(starts) + sum(work * _SLOWNESS.get(each, 1) for each in self.columns)


def sittings(
    names: Sequence[str], columns: Sequence[str], rounds: int, done: Container[Key] = ()
) -> Iterator[Sitting]:
    for number in range(1, rounds + 1):
        due = [name for name in names if number == 1 or not WORKLOADS[name].once]
        for shares, group in groupby(due, lambda name: WORKLOADS[name].shares_server):
            if shares:
                yield from _on_shared_servers(list(group), columns, number, done)
            else:
                for name in group:
                    yield from _on_fresh_servers(name, columns, number, done)


def _in_turn(name: str, columns: Sequence[str], number: int) -> list[str]:
    """The workload's columns. Their order rotates from round to round."""
    chosen = [each for each in WORKLOADS[name].columns if each in columns]
    shift = (number - 1) % max(1, len(chosen))
    return chosen[shift:] + chosen[:shift]


def _on_shared_servers(
    names: list[str], columns: Sequence[str], number: int, done: Container[Key]
) -> Iterator[Sitting]:
    """Their prompts differ, so none gains from another's cache. Tuned settings differ too."""
    for column in _in_turn(names[0], columns, number):
        left = tuple(name for name in names if (name, column, number) not in done)
        groups = [(name,) for name in left] if column == TUNED else [left]
        yield from (Sitting(group, (column,), number) for group in groups if group)


def _on_fresh_servers(
    name: str, columns: Sequence[str], number: int, done: Container[Key]
) -> Iterator[Sitting]:
    workload = WORKLOADS[name]
    for repeat in range((number - 1) * workload.repeats + 1, number * workload.repeats + 1):
        chosen = _in_turn(name, columns, repeat)
        left = [column for column in chosen if (name, column, repeat) not in done]
        if workload.interleaved and left:  # Samples that took turns are only good together.
            yield Sitting((name,), tuple(chosen), repeat)
        else:
            yield from (Sitting((name,), (column,), repeat) for column in left)


def merge_tuned(left: Sequence[Sitting], settings: Callable[[str], object]) -> Iterator[Sitting]:
    """Once the tuned settings are known, neighbours that have the same ones share a server."""

    def key(sitting: Sitting) -> object:
        tuned = sitting.columns == (TUNED,)
        return (sitting.round, settings(sitting.workloads[0])) if tuned else sitting

    for _, group in groupby(left, key):
        same = list(group)
        yield replace(same[0], workloads=tuple(name for each in same for name in each.workloads))
