"""LoRA adapters take turns at an engine.

The engine computes only one set of adapters in a batch, and stays with the set of its lowest busy
slot. A request under another set would hold a slot and get nothing, for as long as traffic lasts.
So only one set runs at a time, round robin. While others wait, its turn is for the requests that
were waiting when the turn began.
"""

from collections.abc import Iterable

from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.line import Line

_ROUNDS = 2  # A turn fills the slots at most this often. Longer turns leave fewer slots idle.


class Turns:
    def __init__(self) -> None:
        self.adapter = ""
        self._began = 0.0
        self._started = 0

    def are_contested(self, line: Line) -> bool:
        return line.adapters[self.adapter] < len(line)

    def allowed(
        self, candidates: Iterable[Grant], line: Line, slots: int, *, is_busy: bool
    ) -> list[Grant]:
        """Those of the candidates that may start now, in their order."""
        offered = list(candidates)
        others = {each.demand.adapter for each in offered} - {self.adapter}
        if not others:
            return offered
        own = [
            each
            for each in offered
            if each.demand.adapter == self.adapter and each.ticket.arrived <= self._began
        ]
        if own and self._started < _ROUNDS * slots:
            return own
        if is_busy:
            return []
        chosen = next(adapter for adapter in line.adapters if adapter in others)
        return [each for each in offered if each.demand.adapter == chosen]

    def started(self, grant: Grant, now: float) -> None:
        if grant.demand.adapter != self.adapter:
            self.adapter, self._began, self._started = grant.demand.adapter, now, 0
        self._started += 1
