"""Estimate the callers' timeout from those who hang up before they receive anything."""

from collections import deque

_REMEMBERED_SECONDS = 30
_OUTCOMES = 32


class CallerTimeout:
    def __init__(self) -> None:
        self._waits: deque[float] = deque(maxlen=_OUTCOMES)  # An answered caller counts as 0.
        self._last = 0.0
        self._seconds = 0.0

    def abandoned(self, waited: float, now: float) -> None:
        if not self.seconds(now):
            self._waits.clear()
        self._waits.append(waited)
        self._last = now
        waits = sorted(filter(None, self._waits))
        self._seconds = waits[len(waits) // 2] if waits else 0

    def answered(self) -> None:
        self._waits.append(0)

    def seconds(self, now: float) -> float:
        """The median wait before hanging up, or 0 if no caller has hung up lately."""
        recent = now - self._last < max(_REMEMBERED_SECONDS, self._seconds)
        return self._seconds if recent else 0

    def is_widespread(self) -> bool:
        return sum(map(bool, self._waits)) >= _OUTCOMES // 8
