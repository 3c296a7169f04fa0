"""One backend's queue: it admits only what the backend can hold, and can answer in time.

All state changes in synchronous methods, and `_assign` alone hands out slots.
"""

import asyncio
import bisect
import math
import time
from collections import deque
from dataclasses import dataclass

from llama_gateway.errors import GatewayError
from llama_gateway.proxy.admission.demand import Demand
from llama_gateway.proxy.admission.forecast import Forecast
from llama_gateway.proxy.admission.order import choose
from llama_gateway.proxy.admission.pace import Pace
from llama_gateway.proxy.admission.patience import Patience
from llama_gateway.proxy.admission.slots import Slots
from llama_gateway.proxy.admission.ticket import Ticket

_UNKNOWN_ANSWER = 256  # tokens reserved at least where there is no max_tokens
_PROBATION_SECONDS = 0.5  # that a replayed request runs alone after its first token
_ALL_PROBATIONS_SECONDS = 2  # after one crash; the backend is all but idle meanwhile
_QUIET_SECONDS = 2  # after which an idle engine has dropped every abandoned request
_RECHECK_SECONDS = 0.05


@dataclass(frozen=True)
class Capacity:
    slots: int = 1
    context: int = 0  # tokens of one request
    shared_tokens: int | None = None  # the size of the KV cache, where slots share one
    placing: bool = False  # whether we choose each request's slot


class Queue:
    def __init__(self, size: int) -> None:
        self.capacity = Capacity()
        self.waiting: list[Ticket] = []  # in order of arrival, replays first
        self.running: set[Ticket] = set()
        self._size = size
        self._open = False
        self._closed: GatewayError | None = None
        self._slots = Slots(0)
        self._lingering = False  # an abandoned request may still run, in a slot that looks idle
        self._patience = Patience()
        self._pace = Pace(self.running)
        self._probation = _PROBATION_SECONDS
        self._recheck: asyncio.TimerHandle | None = None
        self._last_release = 0.0
        self._retry_after, self._retry_after_at = 1, -math.inf
        self._turned_away: deque[float] = deque(maxlen=64)  # when, for a deadline

    def open(self, capacity: Capacity) -> None:
        self.capacity, self._open = capacity, True
        self._slots, self._lingering = Slots(capacity.slots), False
        for ticket in self.running:  # sent to the last run, and about to fail
            ticket.slot, ticket.placed = None, False
        replays = len(self.running) + sum(each.crashes > 0 for each in self.waiting)
        self._probation = min(_PROBATION_SECONDS, _ALL_PROBATIONS_SECONDS / max(1, replays))
        self._assign()

    def pause(self) -> None:
        self._open = False

    def close(self, error: GatewayError) -> None:
        self._open, self._closed = False, error
        for ticket in list(self.waiting):
            self._refuse(ticket, error)

    async def acquire(self, ticket: Ticket) -> None:
        """Wait for a slot. Whatever happens here, the caller must then call `release`."""
        if self._closed:
            raise self._closed
        now = time.monotonic()
        ticket.started = ticket.first_token = None
        if ticket.deadline is not None:
            self._check_deadline(ticket, ticket.deadline - now, now)
        ticket.turn = asyncio.get_running_loop().create_future()
        bisect.insort(self.waiting, ticket, key=_place_in_line)
        self._assign()
        if not ticket.turn.done() and not ticket.accepted and len(self.waiting) > self._size:
            self._refuse(ticket, self._full())
        ticket.accepted = True
        await ticket.turn

    def release(self, ticket: Ticket, *, finished: bool = False, gave_up: bool = False) -> None:
        """Leave the queue or the slot. `gave_up`: the caller hung up with nothing received."""
        now = time.monotonic()
        if gave_up and self._open and (self.waiting or len(self.running) > 1):
            self._patience.gave_up(now - ticket.arrived, now)
        elif finished:
            self._patience.answered()
        if ticket in self.running:
            if self._open:
                self._pace.ends(ticket, now, finished=finished)
            else:  # a crash says nothing of speed
                self._pace.forget(ticket)
            self.running.remove(ticket)
            self._last_release = now
            self._lingering |= ticket.may_linger
            if ticket.slot:
                held = ticket.demand if ticket.usage.generated else Demand()
                self._slots.give_back(ticket.slot, held.text, held.prefix)
        elif ticket in self.waiting:
            self.waiting.remove(ticket)
        self._assign()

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

    def _assign(self) -> None:
        now = time.monotonic()
        while self._open and self.waiting and self._slots_in_use() < self.capacity.slots:
            patience = self._patience.seconds(now)
            ticket = choose(self.waiting, self.running, self._slots, self._pace, patience, now)
            if ticket is None:
                self._assign_soon()
                return
            assert ticket.turn is not None
            if ticket.turn.done():  # cancelled, and not yet released
                self.waiting.remove(ticket)
            elif ticket.deadline and self._forecast(now).misses_deadline(ticket):
                self._refuse(ticket, self.too_late())
            elif self._may_start(ticket, patience, now):
                self._start(ticket, now)
                ticket.turn.set_result(None)
            else:
                self._assign_soon()
                return

    def _assign_soon(self) -> None:
        """Tokens and time change who may start, without any event of the queue's own."""
        if self._recheck:
            self._recheck.cancel()
        self._recheck = asyncio.get_running_loop().call_later(_RECHECK_SECONDS, self._assign)

    def _start(self, ticket: Ticket, now: float) -> None:
        place = self.waiting.index(ticket)
        for earlier in self.waiting[:place]:
            earlier.overtaken += 1
        del self.waiting[place]
        if not self.running and now - self._last_release > _QUIET_SECONDS:
            self._lingering = False
        # Naming a slot that turns out to be busy would leave the request waiting for that one.
        known = not self._lingering and all(each.placed for each in self.running)
        ticket.placed = self.capacity.placing and ticket.demand.placeable and known
        demand, slots = ticket.demand, self._slots
        ticket.slot = slots.place(demand.text) if ticket.placed else slots.guess(demand.prefix)
        ticket.started = now
        self._pace.starts(ticket)
        self.running.add(ticket)

    def _refuse(self, ticket: Ticket, error: GatewayError) -> None:
        self.waiting.remove(ticket)
        if ticket.turn and not ticket.turn.done():
            ticket.turn.set_exception(error)

    def _may_start(self, ticket: Ticket, patience: float, now: float) -> bool:
        if not self.running:
            return True
        if any(_on_probation(each, self._probation, now) for each in self.running):
            return False
        if ticket.crashes and not all(each.crashes for each in self.running):
            return False
        room = self.capacity.shared_tokens
        if room and sum(map(self._reserved, (ticket, *self.running))) > room:
            return False
        if not self._patience.is_widespread():
            patience = 0
        forecast = self._forecast(now)
        return not (
            forecast.endangers(ticket, patience) or forecast.would_be_abandoned(ticket, patience)
        )

    def _reserved(self, ticket: Ticket) -> int:
        demand, context = ticket.demand, self.capacity.context
        answer = demand.limit
        if answer is None:
            grown = ticket.usage.generated * 3 // 2
            answer = max(_UNKNOWN_ANSWER, self._pace.lengths.longest(), grown)
        answer = max(answer, ticket.least_answer)
        return min(demand.prompt + answer * demand.slots, context * demand.slots)

    def _slots_in_use(self) -> int:
        return sum(ticket.demand.slots for ticket in self.running)

    def _forecast(self, now: float) -> Forecast:
        return Forecast(self._pace, self.running, self.capacity.slots, now)

    def _check_deadline(self, ticket: Ticket, allowed: float, now: float) -> None:
        ticket.cached = self._slots.cached_tokens(ticket.demand.prefix)
        rivals = sum(now - moment < allowed for moment in self._turned_away)
        if self._forecast(now).seconds_in_line(ticket, self.waiting, rivals) > allowed:
            self._turned_away.append(now)
            raise self.too_late()

    def _too_busy(self, code: str, message: str) -> GatewayError:
        now = time.monotonic()
        if now - self._retry_after_at > _RECHECK_SECONDS:  # refusals come in crowds
            ahead = (*self.running, *self.waiting)
            wait = self._forecast(now).seconds(Ticket(Demand(), now), ahead)
            self._retry_after, self._retry_after_at = min(60, max(1, math.ceil(wait))), now
        return GatewayError(429, code, message, retry_after=self._retry_after)


def _place_in_line(ticket: Ticket) -> tuple[int, float]:
    """Replays go first, and of them the newest, which most likely caused the crash."""
    return (0, -ticket.arrived) if ticket.crashes else (1, ticket.arrived)


def _on_probation(ticket: Ticket, seconds: float, now: float) -> bool:
    """A request that ran in a crash runs alone, so that a second crash takes nobody with it."""
    if ticket.crashes == 1 and ticket.first_token:
        return now - ticket.first_token < seconds
    return ticket.crashes > 0
