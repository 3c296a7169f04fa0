"""The engine's throughput as three costs, and the moving averages that estimate them.

The engine works in batches. Each holds one token of every running answer, and as much of the
new prompts as fits. A batch has a fixed cost, and each token in it adds to that.
"""

import math
from dataclasses import dataclass

_FRESH_SECONDS = 60  # Measurements expire, so that a slow spell cannot refuse requests for ever.
_HALF_LIFE = 15  # A measurement loses half its weight in this many seconds.
_DECODE_TOKEN_COST = 1.5  # In prompt tokens. Assumed until several batch sizes have been measured.


@dataclass(frozen=True, slots=True)
class Throughput:
    """Each cost is in seconds, and is 0 until it has been measured."""

    prompt_token: float = 0.0
    batch: float = 0.0
    decode_token: float = 0.0

    def step(self, batch_size: int) -> float:
        """The seconds for one decode step, which is a batch without prompts."""
        return self.decode_seconds(1, batch_size)

    def decode_seconds(self, batches: int, tokens: int) -> float:
        return batches * self.batch + tokens * self.decode_token


class ThroughputMeter:
    def __init__(self) -> None:
        self._prefills = _Averages()
        self._steps = _Averages()

    def prefilled(self, tokens: float, seconds: float, now: float) -> None:
        self._prefills.add(now, tokens, seconds / tokens)

    def stepped(self, batch_size: int, steps: float, seconds: float, now: float) -> None:
        each = seconds / steps
        self._steps.add(now, steps, batch_size, each, batch_size * batch_size, batch_size * each)

    def read(self, now: float) -> Throughput:
        [prompt_token] = self._prefills.read(now) or [0.0]
        slope = _DECODE_TOKEN_COST * prompt_token
        if not (steps := self._steps.read(now)):
            return Throughput(prompt_token, 0, slope)
        # Fit step time to batch size by least squares. The assumed slope is a prior whose
        # weight equals a variance of one.
        batch_size, step, square, product = steps
        slope = (product - batch_size * step + slope) / (square - batch_size * batch_size + 1)
        slope = min(max(slope, 0), step / batch_size)
        return Throughput(prompt_token, step - slope * batch_size, slope)


class _Averages:
    """Weighted means of several values, with exponential decay."""

    def __init__(self) -> None:
        self._means: list[float] = []
        self._weight = 0.0
        self._latest = -math.inf

    def add(self, now: float, weight: float, *values: float) -> None:
        if means := self.read(now):
            self._weight = self._weight * 0.5 ** ((now - self._latest) / _HALF_LIFE) + weight
            share = weight / self._weight
            self._means = [
                old + share * (new - old) for old, new in zip(means, values, strict=True)
            ]
        else:
            self._means, self._weight = list(values), weight
        self._latest = now

    def read(self, now: float) -> list[float]:
        return self._means if now - self._latest < _FRESH_SECONDS else []
