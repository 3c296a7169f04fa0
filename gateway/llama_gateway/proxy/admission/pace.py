"""Watch the running requests: how far each has come, and how fast the backend is going.

Batches are timed by one answer, the witness, and only while no prompt is holding it up.
"""

from collections.abc import Collection
from operator import attrgetter

from llama_gateway.proxy.admission.lengths import Lengths
from llama_gateway.proxy.admission.prefills import Prefills, first_start, shows_nothing, uncached
from llama_gateway.proxy.admission.speed import Speed, Speedometer
from llama_gateway.proxy.admission.ticket import Ticket


class Pace:
    """Must hear of a start or an end before `running` changes."""

    def __init__(self, running: Collection[Ticket]) -> None:
        self.lengths = Lengths()
        self._running = running
        self._meter = Speedometer()
        self._silent: set[Ticket] = set()  # running, with no first token yet
        self._prefills = Prefills(self._meter)
        self._witness: tuple[Ticket, float, int] | None = None  # with a moment, and its length then
        self._alone: Ticket | None = None  # which has had the backend to itself

    def starts(self, ticket: Ticket) -> None:
        if self._running:
            self._observe()
        self._silent.add(ticket)
        self._prefills.starts(ticket)
        self._alone = None if self._running else ticket

    def ends(self, ticket: Ticket, now: float, *, finished: bool) -> None:
        self._observe()
        self.lengths.note(ticket, finished=finished)
        if ticket in self._silent:
            self._time_silent(ticket, now, finished=finished)
        self.forget(ticket)

    def forget(self, ticket: Ticket) -> None:
        self._silent.discard(ticket)
        self._prefills.forget(ticket)
        if self._witness and self._witness[0] is ticket:
            self._witness = None
        if self._alone is ticket:
            self._alone = None

    def speed(self, now: float) -> Speed:
        self._observe()
        return self._meter.read(now)

    def prompt_left(self, ticket: Ticket) -> int:
        return uncached(ticket) if ticket.started is None or self._is_prefilling(ticket) else 0

    def seconds_into_prefill(self, tickets: Collection[Ticket], now: float) -> float:
        """The time already spent on what `prompt_left` counts for these."""
        began = first_start(list(filter(self._is_prefilling, tickets)))
        return max(0, now - max(began, self._prefills.last_end))

    def _is_prefilling(self, ticket: Ticket) -> bool:
        """One that shows nothing is taken to be past its prompt."""
        return ticket in self._silent and not shows_nothing(ticket)

    def _observe(self) -> None:
        begun = [(each.first_token, each) for each in self._silent if each.first_token]
        answering = len(self._running) - len(self._silent)
        for moment, ticket in sorted(begun, key=lambda pair: pair[0]):
            self._prefills.ended(ticket, moment, self._meter.read(moment).step(answering))
            self._silent.remove(ticket)
            self._witness = (ticket, moment, 1)
        if any(map(self._is_prefilling, self._silent)):
            self._witness = None
        else:
            self._time_batches()

    def _time_batches(self) -> None:
        if self._witness:
            ticket, then, length = self._witness
            tokens, end = ticket.usage.generated - length, ticket.last_token
            if tokens > 0 and end > then:
                crowd = sum(each.demand.slots for each in self._running)
                self._meter.stepped(crowd, tokens / ticket.demand.slots, end - then, end)
        latest = max(self._running, key=attrgetter("last_token"), default=None)
        if latest and latest.first_token and latest.last_token >= self._prefills.last_end:
            self._witness = (latest, latest.last_token, latest.usage.generated)

    def _time_silent(self, ticket: Ticket, now: float, *, finished: bool) -> None:
        usage, slots = ticket.usage, ticket.demand.slots
        if finished and ticket.demand.limit == 0:
            self._prefills.ended(ticket, now)
        elif ticket is self._alone and usage.generation_seconds and usage.generated > slots:
            self._prefills.ended(ticket, now - usage.generation_seconds)
            self._meter.stepped(slots, usage.generated / slots - 1, usage.generation_seconds, now)
        else:
            self._prefills.vanished(ticket, now)
