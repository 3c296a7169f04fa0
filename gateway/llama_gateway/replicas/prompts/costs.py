"""Whether copying a prompt is cheaper than computing it again, as measured on this instance."""

import time
from collections import deque
from statistics import median

SMALLEST_GAIN = 16
LARGE = 200  # A time for fewer tokens is mostly overhead, so it makes each token look costly.
_REQUEST_SECONDS = 0.005  # The extra request that a copy takes, apart from the copying.
_MARGIN = 2
FORGET_SECONDS = 600  # Measurements expire, so that a slow spell cannot end copying for good.


class Rate:
    """The seconds that one token has lately taken, or 0 if that is unknown."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=7)
        self._latest = self._median = 0.0
        self._is_rough = False  # Its samples are small ones, which serve until a large one comes.

    def add(self, milliseconds: float, tokens: int) -> None:
        is_rough = tokens < LARGE
        if tokens < SMALLEST_GAIN or (is_rough and self.seconds and not self._is_rough):
            return
        if is_rough != self._is_rough or not self.seconds:
            self._samples.clear()
        self._samples.append(milliseconds / 1000 / tokens)
        self._median = median(self._samples)
        self._latest, self._is_rough = time.monotonic(), is_rough

    @property
    def seconds(self) -> float:
        return self._median if time.monotonic() - self._latest < FORGET_SECONDS else 0


class Costs:
    def __init__(self) -> None:
        self.prefill, self.save, self.restore = Rate(), Rate(), Rate()

    def restoring_pays(self, gain: int, size: int) -> bool:
        """`gain` is the tokens that need no prefill, and `size` the tokens that are copied."""
        return self._pays(gain, size * self.restore.seconds)

    def saving_pays(self, gain: int, size: int) -> bool:
        return self._pays(gain, size * (self.save.seconds + self.restore.seconds))

    def _pays(self, gain: int, seconds: float) -> bool:
        if gain < SMALLEST_GAIN:
            return False
        prefill = self.prefill.seconds
        return not prefill or gain * prefill > _MARGIN * (seconds + _REQUEST_SECONDS)
