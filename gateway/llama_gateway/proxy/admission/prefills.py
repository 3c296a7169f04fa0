"""Time prompts by their first tokens, although the engine works on several in one batch.

A short prompt beside a long one takes as long as that does. So a sample covers all the prompts
that may have shared its batches. Where the work on one of them cannot be seen, the sample can
only show that we were too hopeful.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from llama_gateway.proxy.admission.speed import Speedometer
from llama_gateway.proxy.admission.ticket import Ticket

_SMALLEST_PROMPT = 32  # tokens: below this, time goes to overhead rather than to tokens
_SAME_BATCH_SECONDS = 0.1  # between two starts


@dataclass(slots=True)
class _Sample:
    since: float
    pending: set[Ticket]
    tokens: int = 0
    unseen: float = 0  # tokens that may have been worked on too


class Prefills:
    def __init__(self, meter: Speedometer) -> None:
        self.last_end = -math.inf
        self._meter = meter
        self._untimed: set[Ticket] = set()
        self._sample: _Sample | None = None
        self._left_behind = 0.0  # tokens on which the engine may go on, to the end of its batch

    def starts(self, ticket: Ticket) -> None:
        if uncached(ticket) >= _SMALLEST_PROMPT:
            self._untimed.add(ticket)

    def ended(self, ticket: Ticket, end: float, other_seconds: float = 0) -> None:
        """`other_seconds` of its batch went to answers."""
        if ticket in self._untimed:
            sample = self._sample_around(ticket)
            self.last_end = end
            if ticket.demand.media:
                sample.unseen = math.inf
            sample.tokens += uncached(ticket)
            self._untimed.remove(ticket)
            for other in list(filter(shows_nothing, sample.pending & self._untimed)):
                sample.unseen += _most_tokens(other)
                self._untimed.remove(other)
            self._conclude(sample, ticket, max(end - other_seconds, (sample.since + end) / 2))

    def vanished(self, ticket: Ticket, now: float) -> None:
        """It is gone, and nobody knows when its prompt ended, or if it did."""
        if ticket in self._untimed:
            sample = self._sample_around(ticket)
            sample.unseen += _most_tokens(ticket)
            self._left_behind += _most_tokens(ticket)
            self._untimed.remove(ticket)
            if shows_nothing(ticket):  # its time went to its answer too
                sample.unseen = math.inf
            self._conclude(sample, ticket, now)

    def forget(self, ticket: Ticket) -> None:
        if ticket in self._untimed:
            self._untimed.remove(ticket)
            self._sample = None

    def _sample_around(self, ticket: Ticket) -> _Sample:
        if self._sample is None:
            latest = max(ticket.started or 0, self.last_end) + _SAME_BATCH_SECONDS
            beside = {each for each in self._untimed if (each.started or 0) < latest}
            since = max(first_start(beside), self.last_end)
            self._sample, self._left_behind = _Sample(since, beside, 0, self._left_behind), 0
        return self._sample

    def _conclude(self, sample: _Sample, last: Ticket, end: float) -> None:
        if not sample.pending.isdisjoint(self._untimed):
            return
        self._sample = None
        per_token = max(0, end - sample.since) / (sample.tokens + sample.unseen)
        believed, weight = self._meter.read(end).prompt_token, sample.tokens or uncached(last)
        if sample.unseen and not believed:  # better than nothing, but soon outweighed
            weight = _SMALLEST_PROMPT
        if not sample.unseen or per_token > believed:
            self._meter.prefilled(weight, weight * per_token, end)


def _most_tokens(ticket: Ticket) -> float:
    """An image's time says nothing of text."""
    return math.inf if ticket.demand.media else uncached(ticket)


def first_start(tickets: Collection[Ticket]) -> float:
    return min((each.started or math.inf for each in tickets), default=math.inf)


def shows_nothing(ticket: Ticket) -> bool:
    """An answer that the engine sends whole has no first token to be timed by."""
    return ticket.may_linger and ticket.demand.limit != 0


def uncached(ticket: Ticket) -> int:
    tokens = max(0, ticket.demand.prompt - ticket.cached)
    # Embeddings have nothing else to be timed by, however short they are.
    return max(tokens, _SMALLEST_PROMPT) if tokens and ticket.demand.limit == 0 else tokens
