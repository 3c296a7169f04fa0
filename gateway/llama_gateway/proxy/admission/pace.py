"""Watch the running requests: how far each has come, and how fast the backend is going.

Prompts are timed by first tokens. Batches are timed by one answer, the witness, and only while
no prompt is holding it up.
"""

import math
from collections.abc import Collection
from operator import attrgetter

from llama_gateway.proxy.admission.lengths import Lengths
from llama_gateway.proxy.admission.speed import Speed, Speedometer
from llama_gateway.proxy.admission.ticket import Ticket

_SMALLEST_PROMPT = 32  # tokens: below this, time goes to overhead rather than to tokens


class Pace:
    """Must hear of a start or an end before `running` changes."""

    def __init__(self, running: Collection[Ticket]) -> None:
        self.lengths = Lengths()
        self._running = running
        self._meter = Speedometer()
        self._silent: set[Ticket] = set()  # running, with no first token yet
        self._last_prefill_end = -math.inf
        self._witness: tuple[Ticket, float, int] | None = None  # with a moment, and its length then
        self._alone: Ticket | None = None  # which has had the backend to itself

    def starts(self, ticket: Ticket) -> None:
        if self._running:
            self._observe()
        self._silent.add(ticket)
        self._alone = None if self._running else ticket

    def ends(self, ticket: Ticket, now: float, *, finished: bool) -> None:
        self._observe()
        self.lengths.note(ticket, finished=finished)
        if ticket in self._silent:
            self._time_silent(ticket, now, finished=finished)
        self.forget(ticket)

    def forget(self, ticket: Ticket) -> None:
        self._silent.discard(ticket)
        if self._witness and self._witness[0] is ticket:
            self._witness = None
        if self._alone is ticket:
            self._alone = None

    def speed(self, now: float) -> Speed:
        self._observe()
        return self._meter.read(now)

    def prompt_left(self, ticket: Ticket) -> int:
        return _uncached(ticket) if ticket.started is None or self._is_prefilling(ticket) else 0

    def seconds_into_prefill(self, tickets: Collection[Ticket], now: float) -> float:
        """The time already spent on what `prompt_left` counts for these."""
        starts = [each.started or now for each in tickets if self._is_prefilling(each)]
        return now - max(min(starts, default=now), self._last_prefill_end)

    def _is_prefilling(self, ticket: Ticket) -> bool:
        """An answer that is not streamed shows nothing, and is taken to be past its prompt."""
        return ticket in self._silent and (ticket.demand.limit == 0 or not ticket.may_linger)

    def _observe(self) -> None:
        begun = [(each.first_token, each) for each in self._silent if each.first_token]
        for moment, ticket in sorted(begun, key=lambda pair: pair[0]):
            self._time_prefill(ticket, moment)
            self._silent.remove(ticket)
            self._witness = (ticket, moment, 1)
        if any(map(self._is_prefilling, self._silent)):
            self._witness = None
        else:
            self._time_batches()

    def _time_prefill(self, ticket: Ticket, end: float) -> None:
        """Prefills overlap, so each counts only the time since the last one ended."""
        tokens = _uncached(ticket)
        if ticket.started is None or tokens < _SMALLEST_PROMPT:
            return
        seconds = max(0, end - max(ticket.started, self._last_prefill_end))
        self._last_prefill_end = end
        if not ticket.demand.media:  # an image's time says nothing of text
            answers = self._meter.read(end).step(len(self._running) - len(self._silent))
            self._meter.prefilled(tokens, max(seconds - answers, seconds / 2), end)

    def _time_batches(self) -> None:
        if self._witness:
            ticket, then, length = self._witness
            tokens, end = ticket.usage.generated - length, ticket.last_token
            if tokens > 0 and end > then:
                crowd = sum(each.demand.slots for each in self._running)
                self._meter.stepped(crowd, tokens / ticket.demand.slots, end - then, end)
        latest = max(self._running, key=attrgetter("last_token"), default=None)
        if latest and latest.first_token and latest.last_token >= self._last_prefill_end:
            self._witness = (latest, latest.last_token, latest.usage.generated)

    def _time_silent(self, ticket: Ticket, now: float, *, finished: bool) -> None:
        usage, slots = ticket.usage, ticket.demand.slots
        if self._is_prefilling(ticket) and not finished:
            # Nobody knows how far it came, so it can only show that we were too hopeful.
            expected = _uncached(ticket) * self._meter.read(now).prompt_token
            if self.seconds_into_prefill([ticket], now) > expected:
                self._time_prefill(ticket, now)
        elif finished and ticket.demand.limit == 0:
            self._time_prefill(ticket, now)
        elif ticket is self._alone and usage.generation_seconds and usage.generated > slots:
            self._time_prefill(ticket, now - usage.generation_seconds)
            self._meter.stepped(slots, usage.generated / slots - 1, usage.generation_seconds, now)


def _uncached(ticket: Ticket) -> int:
    tokens = max(0, ticket.demand.prompt - ticket.cached)
    # Embeddings have nothing else to be timed by, however short they are.
    return max(tokens, _SMALLEST_PROMPT) if tokens and ticket.demand.limit == 0 else tokens
