"""How long an answer will be, judged from the last ones."""

import bisect
from collections import deque

from llama_gateway.proxy.admission.ticket import Ticket


class Lengths:
    """In tokens, for each of a request's slots."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=32)
        self._sorted: list[int] = []

    def note(self, ticket: Ticket, *, finished: bool) -> None:
        """Long answers are the ones that get cut off, so those count too, as far as they came."""
        length, known = _written(ticket), self._sorted
        if length and (finished or (known and length > known[len(known) // 2])):
            self._recent.append(length)
            self._sorted = sorted(self._recent)

    def longest(self) -> int:
        return self._sorted[-1] if self._sorted else 0

    def expected(self, ticket: Ticket) -> int:
        """The median of the answers that came as far as this one has."""
        limit, written, known = ticket.demand.limit, _written(ticket), self._sorted
        if limit is not None and (ticket.demand.exhaustive or not known):
            return limit
        middle = (bisect.bisect(known, written) + len(known)) // 2
        length = known[middle] if middle < len(known) else written * 3 // 2
        return length if limit is None else min(length, limit)

    def left(self, ticket: Ticket) -> int:
        """The first token is not counted, since it comes with the end of the prompt."""
        return max(0, self.expected(ticket) - max(1, _written(ticket)))


def _written(ticket: Ticket) -> int:
    return 0 if ticket.started is None else ticket.usage.generated // ticket.demand.slots
