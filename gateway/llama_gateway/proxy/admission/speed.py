"""The engine's speed as three costs, and the running averages from which they are read.

The engine works in batches. Each holds one token of every answer under way, and as much of the
new prompts as fits. A batch has a price of its own, which its tokens share.
"""

import math
from dataclasses import dataclass

_FRESH_SECONDS = 60  # then it is forgotten, so that a slow spell cannot keep everybody out for good
_HALF_LIFE = 15  # seconds, of a measurement's weight
_ANSWER_TOKEN_COST = 1.5  # in prompt tokens, until crowds of several sizes have been seen


@dataclass(frozen=True, slots=True)
class Speed:
    """In seconds. What has not been measured costs nothing."""

    prompt_token: float = 0.0
    batch: float = 0.0
    answer_token: float = 0.0

    def step(self, crowd: int) -> float:
        """A batch without prompts."""
        return self.answering(1, crowd)

    def answering(self, batches: int, tokens: int) -> float:
        return batches * self.batch + tokens * self.answer_token


class Speedometer:
    def __init__(self) -> None:
        self._prefills = _Averages()
        self._steps = _Averages()

    def prefilled(self, tokens: float, seconds: float, now: float) -> None:
        self._prefills.add(now, tokens, seconds / tokens)

    def stepped(self, crowd: int, steps: float, seconds: float, now: float) -> None:
        each = seconds / steps
        self._steps.add(now, steps, crowd, each, crowd * crowd, crowd * each)

    def read(self, now: float) -> Speed:
        [prompt_token] = self._prefills.read(now) or [0.0]
        slope = _ANSWER_TOKEN_COST * prompt_token
        if not (steps := self._steps.read(now)):
            return Speed(prompt_token, 0, slope)
        # Least squares, in which the usual slope counts as much as a variance of one.
        crowd, step, square, product = steps
        slope = (product - crowd * step + slope) / (square - crowd * crowd + 1)
        slope = min(max(slope, 0), step / crowd)
        return Speed(prompt_token, step - slope * crowd, slope)


class _Averages:
    """Weighted means of several values, in which the past fades."""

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
