"""Predict the length of an answer from the lengths of recent ones."""

import bisect
from collections import deque

from llama_gateway.scheduling.grant import Grant


class Lengths:
    """Lengths are in tokens, for each of a request's slots."""

    def __init__(self) -> None:
        self._recent: deque[int] = deque(maxlen=32)
        self._sorted: list[int] = []

    def note(self, grant: Grant, *, finished: bool) -> None:
        """Record a length. An unfinished answer counts if it was already above the median."""
        length, known = _written(grant), self._sorted
        if length and (finished or (known and length > known[len(known) // 2])):
            self._recent.append(length)
            self._sorted = sorted(self._recent)

    def longest(self) -> int:
        return self._sorted[-1] if self._sorted else 0

    def expected(self, grant: Grant) -> int:
        """The median length of the recent answers that were longer than this one is so far."""
        limit, written, known = grant.demand.limit, _written(grant), self._sorted
        if limit is not None and (grant.demand.exhaustive or not known):
            return limit
        middle = (bisect.bisect(known, written) + len(known)) // 2
        length = known[middle] if middle < len(known) else written * 3 // 2
        return length if limit is None else min(length, limit)

    def left(self, grant: Grant) -> int:
        """The tokens still to decode. The first is not counted, since the prefill produces it."""
        return max(0, self.expected(grant) - max(1, _written(grant)))


def _written(grant: Grant) -> int:
    return grant.generated // grant.demand.slots
