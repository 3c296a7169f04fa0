"""One backend's queue, which admits only what the backend can hold and can answer in time.

The owner reports events by calling methods, and calls `tick` at `wake_at`. The scheduler calls
`decided` whenever it starts a grant or refuses a waiting one, even from inside `submit`.
"""

import bisect
import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from llama_gateway.errors import GatewayError
from llama_gateway.scheduling import reservations
from llama_gateway.scheduling.caller_timeout import CallerTimeout
from llama_gateway.scheduling.forecast import Forecast
from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.order import choose
from llama_gateway.scheduling.slots import Slots
from llama_gateway.scheduling.tracker import Tracker
from llama_gateway.scheduling.types import Capacity, Demand, Isolation, Outcome, Ticket

_ISOLATION_SECONDS = 0.5  # Brief isolation lasts this long after the first token.
_TOTAL_ISOLATION_SECONDS = 2  # All replays of one crash share this, as the backend is nearly idle.
_QUIET_SECONDS = 2  # After this long, an idle engine has dropped every abandoned request.
_RECHECK_SECONDS = 0.05


def fit(demand: Demand, capacity: Capacity, *, counted: bool) -> Demand:
    """Cap a demand at what the engine can hold. `counted` means that `demand.prompt` is exact."""
    if not (context := capacity.context):
        return demand
    room = context * demand.slots // demand.choices
    if demand.choices > capacity.slots or demand.prompt > room * (1 if counted else 2):
        return Demand(limit=1, placeable=demand.placeable)  # The engine will refuse it at once.
    if demand.prompt <= room and (demand.limit or 0) <= context:
        return demand
    limit = demand.limit and min(demand.limit, context)
    return replace(demand, prompt=min(demand.prompt, room), limit=limit)


class Scheduler:
    def __init__(
        self, size: int, clock: Callable[[], float], decided: Callable[[Grant], None]
    ) -> None:
        self.capacity = Capacity()
        self.waiting: list[Grant] = []  # In order of arrival, with replays first.
        self.running: set[Grant] = set()
        self.wake_at: float | None = None
        self._size, self._clock, self._decided = size, clock, decided
        self._open = False
        self._closed: GatewayError | None = None
        self._slots = Slots(0)
        self._lingering = False  # An abandoned request may still run in a slot that looks idle.
        self._caller_timeout = CallerTimeout()
        self._tracker = Tracker(self.running)
        self._isolation_seconds = _ISOLATION_SECONDS
        self._last_release = 0.0
        self._retry_after, self._retry_after_at = 1, -math.inf
        self._rejections: deque[float] = deque(maxlen=64)  # When deadlines were last refused.

    def open(self, capacity: Capacity) -> None:
        self._closed = None
        self.capacity, self._open = capacity, True
        self._slots, self._lingering = Slots(capacity.slots), False
        for grant in self.running:  # These were sent to the previous engine, and will fail.
            grant.slot, grant.placed = None, False
        replays = len(self.running) + sum(each.isolated for each in self.waiting)
        self._isolation_seconds = min(
            _ISOLATION_SECONDS, _TOTAL_ISOLATION_SECONDS / max(1, replays)
        )
        self.tick()

    def adjust(self, capacity: Capacity) -> None:
        """Change `placing` or `copies_prompts` for the engine that is running."""
        self.capacity = capacity
        self.tick()

    def pause(self) -> None:
        self._open, self.wake_at = False, None

    def close(self, error: GatewayError) -> None:
        self._open, self._closed, self.wake_at = False, error, None
        while self.waiting:
            self._refuse(self.waiting[0], error)

    def submit(self, ticket: Ticket) -> Grant:
        """Raise if the request is refused at once. Otherwise the grant must be released."""
        if self._closed:
            raise self._closed
        grant, now = Grant(ticket), self._clock()
        if ticket.deadline is not None:
            self._check_deadline(grant, ticket.deadline - now, now)
        bisect.insort(self.waiting, grant, key=_place_in_line)
        self.tick()
        if not ticket.accepted and len(self.waiting) > self._size and grant in self.waiting:
            self._refuse(grant, self._full())
        if grant.refusal:
            raise grant.refusal
        return grant

    def restored(self, grant: Grant, tokens: int) -> None:
        """Its own prefill starts now, and this many tokens of its prompt are in its slot."""
        grant.cached = tokens

    def progress(self, grant: Grant, tokens: int) -> bool:
        """Count tokens that have just arrived. False means that it must leave a shared cache."""
        grant.last_token = now = self._clock()
        grant.generated += tokens
        if grant.first_token is None:
            grant.first_token = now
        return reservations.grow(grant, self.running, self.capacity, now)

    def release(
        self,
        grant: Grant,
        outcome: Outcome,
        generated: int = 0,
        generation_seconds: float | None = None,
    ) -> None:
        """Leave the queue or the slot. The last two arguments are the engine's own figures."""
        now, finished = self._clock(), outcome is Outcome.FINISHED
        grant.generated, grant.generation_seconds = generated or grant.generated, generation_seconds
        grant.may_linger &= outcome in (Outcome.CANCELLED, Outcome.ABANDONED)
        if outcome is Outcome.ABANDONED and self._open and (self.waiting or len(self.running) > 1):
            self._caller_timeout.abandoned(now - grant.ticket.arrived, now)
        elif finished:
            self._caller_timeout.answered()
        if grant in self.running:
            if self._open:
                self._tracker.ends(grant, now, finished=finished)
            else:  # A request that ends in a crash is no measure of throughput.
                self._tracker.forget(grant)
            self.running.remove(grant)
            self._last_release = now
            self._lingering |= grant.may_linger
            if grant.slot:
                held = grant.demand if grant.generated else Demand()
                self._slots.give_back(grant.slot, held.text, held.prefix, held.adapter)
        elif grant in self.waiting:
            self.waiting.remove(grant)
        self.tick()

    def tick(self) -> None:
        """Start every request that may start. No other method hands out slots."""
        now, self.wake_at = self._clock(), None
        while self._open and self.waiting and self._slots_in_use() < self.capacity.slots:
            timeout = self._caller_timeout.seconds(now)
            copies = self.capacity.copies_prompts
            grant = choose(
                self.waiting, self.running, self._slots, self._tracker, timeout, now, copies
            )
            if grant and grant.ticket.deadline and self._forecast(now).misses_deadline(grant):
                self._refuse(grant, self.too_late())
            elif grant and self._may_start(grant, timeout, now):
                self._start(grant, now)
                self._decided(grant)
            else:  # A slot is free, and new tokens or time alone may let a request take it.
                self.wake_at = now + _RECHECK_SECONDS
                return

    def check_room(self) -> None:
        if len(self.waiting) >= self._size and self._slots_in_use() >= self.capacity.slots:
            raise self._full()

    def too_late(self) -> GatewayError:
        message = (
            "This request cannot be answered within its deadline at the present load. Retry "
            "later, ask for fewer tokens, or allow longer (the timeout= custom attribute, or "
            "LLAMA_GATEWAY_DEADLINE)."
        )
        return self._too_busy("deadline_unreachable", message)

    def _full(self) -> GatewayError:
        message = (
            f"{self._size} requests are already waiting. Retry later or add instances; "
            "LLAMA_GATEWAY_QUEUE_SIZE sets the limit."
        )
        return self._too_busy("queue_full", message)

    def _start(self, grant: Grant, now: float) -> None:
        place = self.waiting.index(grant)
        for earlier in self.waiting[:place]:
            earlier.overtaken += 1
        del self.waiting[place]
        if not self.running and now - self._last_release > _QUIET_SECONDS:
            self._lingering = False
        # Naming a slot that turns out to be busy would leave the request waiting for that one.
        known = not self._lingering and all(each.placed for each in self.running)
        grant.placed = self.capacity.placing and grant.demand.placeable and known
        demand, slots = grant.demand, self._slots
        grant.slot = slots.place(demand.text) if grant.placed else slots.guess(demand.prefix)
        if grant.placed and grant.slot and grant.slot.adapter == demand.adapter:
            grant.slot_text = grant.slot.text
        grant.started, grant.reserved = now, self._reservation(grant)
        self._tracker.starts(grant)
        self.running.add(grant)

    def _refuse(self, grant: Grant, error: GatewayError) -> None:
        self.waiting.remove(grant)
        grant.refusal = error
        self._decided(grant)

    def _may_start(self, grant: Grant, caller_timeout: float, now: float) -> bool:
        if not self.running:
            return True
        if any(_runs_alone(each, self._isolation_seconds, now) for each in self.running):
            return False
        if grant.isolated and not all(each.isolated for each in self.running):
            return False
        if not reservations.has_room(self._reservation(grant), self.running, self.capacity):
            return False
        if not self._caller_timeout.is_widespread():
            caller_timeout = 0
        forecast = self._forecast(now)
        return not (
            forecast.endangers(grant, caller_timeout)
            or forecast.would_be_abandoned(grant, caller_timeout)
        )

    def _reservation(self, grant: Grant) -> int:
        return reservations.first_reservation(grant, self.capacity, self._tracker.lengths.longest())

    def _slots_in_use(self) -> int:
        return sum(grant.demand.slots for grant in self.running)

    def _forecast(self, now: float) -> Forecast:
        return Forecast(self._tracker, self.running, self.capacity.slots, now)

    def _check_deadline(self, grant: Grant, allowed: float, now: float) -> None:
        grant.cached = max(self._slots.cached_tokens(grant.demand.prefix), grant.ticket.stored)
        recent_rejections = sum(now - moment < allowed for moment in self._rejections)
        if self._forecast(now).seconds_in_line(grant, self.waiting, recent_rejections) > allowed:
            self._rejections.append(now)
            raise self.too_late()

    def _too_busy(self, code: str, message: str) -> GatewayError:
        now = self._clock()
        if now - self._retry_after_at > _RECHECK_SECONDS:  # Refusals come in bursts.
            ahead = (*self.running, *self.waiting)
            wait = self._forecast(now).seconds(Grant(Ticket(Demand(), now)), ahead)
            self._retry_after, self._retry_after_at = min(60, max(1, math.ceil(wait))), now
        return GatewayError(429, code, message, retry_after=self._retry_after)


def _place_in_line(grant: Grant) -> tuple[int, float]:
    """Replays go first, and the newest of them leads, since it most likely caused the crash."""
    return (0, -grant.ticket.arrived) if grant.isolated else (1, grant.ticket.arrived)


def _runs_alone(grant: Grant, seconds: float, now: float) -> bool:
    """A request that ran in a crash runs alone, so that a second crash takes nobody with it."""
    if grant.ticket.isolation is Isolation.BRIEF and grant.first_token:
        return now - grant.first_token < seconds
    return grant.isolated
