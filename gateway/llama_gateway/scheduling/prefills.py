"""Time prefills by their first tokens, although the engine puts several prompts in one batch.

A short prompt beside a long one takes as long as the long one, so a sample covers all prompts
that may have shared batches. If the work done on one of them is unknown, the sample is a lower
bound, and can only raise the estimated cost.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.throughput import ThroughputMeter

_SMALLEST_PROMPT = 32  # Tokens. A shorter prompt's time is mostly overhead.
_SAME_BATCH_SECONDS = 0.1  # Requests that start this close together may share a batch.


@dataclass(slots=True)
class _Sample:
    since: float
    pending: set[Grant]
    tokens: int = 0
    unseen: float = 0  # Other tokens that the engine may have prefilled in the same time.


class Prefills:
    def __init__(self, meter: ThroughputMeter) -> None:
        self.last_end = -math.inf
        self._meter = meter
        self._untimed: set[Grant] = set()
        self._sample: _Sample | None = None
        self._left_behind = 0.0  # Tokens of departed requests, which may still be in a batch.

    def starts(self, grant: Grant) -> None:
        if uncached(grant) >= _SMALLEST_PROMPT:
            self._untimed.add(grant)

    def ended(self, grant: Grant, end: float, other_seconds: float = 0) -> None:
        """Record a prefill's end. `other_seconds` of its last batch went to decoding."""
        if grant in self._untimed:
            sample = self._sample_around(grant)
            self.last_end = end
            if grant.demand.media:
                sample.unseen = math.inf
            sample.tokens += uncached(grant)
            self._untimed.remove(grant)
            for other in list(filter(hides_prefill, sample.pending & self._untimed)):
                sample.unseen += _most_tokens(other)
                self._untimed.remove(other)
            self._conclude(sample, grant, max(end - other_seconds, (sample.since + end) / 2))

    def vanished(self, grant: Grant, now: float) -> None:
        """Record that a request left without showing when, or whether, its prefill ended."""
        if grant in self._untimed:
            sample = self._sample_around(grant)
            sample.unseen += _most_tokens(grant)
            self._left_behind += _most_tokens(grant)
            self._untimed.remove(grant)
            if hides_prefill(grant):  # Its time includes an unknown amount of decoding.
                sample.unseen = math.inf
            self._conclude(sample, grant, now)

    def forget(self, grant: Grant) -> None:
        if grant in self._untimed:
            self._untimed.remove(grant)
            self._sample = None

    def _sample_around(self, grant: Grant) -> _Sample:
        if self._sample is None:
            latest = max(grant.started or 0, self.last_end) + _SAME_BATCH_SECONDS
            beside = {each for each in self._untimed if (each.started or 0) < latest}
            since = max(first_start(beside), self.last_end)
            self._sample, self._left_behind = _Sample(since, beside, 0, self._left_behind), 0
        return self._sample

    def _conclude(self, sample: _Sample, last: Grant, end: float) -> None:
        if not sample.pending.isdisjoint(self._untimed):
            return
        self._sample = None
        per_token = max(0, end - sample.since) / (sample.tokens + sample.unseen)
        believed, weight = self._meter.read(end).prompt_token, sample.tokens or uncached(last)
        if sample.unseen and not believed:  # Use a lower bound for now, with little weight.
            weight = _SMALLEST_PROMPT
        if not sample.unseen or per_token > believed:
            self._meter.prefilled(weight, weight * per_token, end)


def _most_tokens(grant: Grant) -> float:
    """The most work that a prompt can be. An image's cost in text tokens has no bound."""
    return math.inf if grant.demand.media else uncached(grant)


def first_start(grants: Collection[Grant]) -> float:
    return min((each.started or math.inf for each in grants), default=math.inf)


def hides_prefill(grant: Grant) -> bool:
    """An answer that the engine sends whole has no first token to mark its prefill's end."""
    return grant.may_linger and grant.demand.limit != 0


def uncached(grant: Grant) -> int:
    tokens = max(0, grant.demand.prompt - grant.cached)
    # Embeddings have no decode to measure, so even the shortest prompts are timed.
    return max(tokens, _SMALLEST_PROMPT) if tokens and grant.demand.limit == 0 else tokens
