"""One backend's queue, which admits only what the backend can hold and can answer in time.

The owner reports events by calling methods, and calls `tick` at `wake_at`. The scheduler calls
`decided` whenever it starts a grant or refuses a waiting one, even from inside `submit`.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable

from llama_gateway.errors import GatewayError
from llama_gateway.scheduling import isolation, order, refusals, reservations
from llama_gateway.scheduling.caller_timeout import CallerTimeout
from llama_gateway.scheduling.deadlines import Deadlines
from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.lengths import Lengths
from llama_gateway.scheduling.line import Line
from llama_gateway.scheduling.prefix import most_shared_tokens
from llama_gateway.scheduling.slots import Slots
from llama_gateway.scheduling.throughput import Meter
from llama_gateway.scheduling.turns import Turns
from llama_gateway.scheduling.types import Capacity, Demand, Outcome, Ticket

RECHECK_SECONDS = 0.05


class Scheduler:
    def __init__(
        self,
        size: int,
        clock: Callable[[], float],
        decided: Callable[[Grant], None],
        deadline: float | None = None,
    ) -> None:
        """`deadline` is the operator's, for requests that have none of their own."""
        self.capacity = Capacity()
        self.waiting = Line()
        self.running: dict[Grant, None] = {}  # In order of starting.
        self.handed_over: set[Grant] = set()  # These run on an engine that has been replaced.
        self.slots = Slots(0)
        self.wake_at: float | None = None
        self._size, self._clock, self._decided = size, clock, decided
        self._default_timeout = deadline or math.inf
        self._open = False
        self._closed: GatewayError | None = None
        self._in_use = 0  # The slots of the running requests.
        self._held_up = False  # The first in line lets nobody pass.
        self._meter, self._lengths, self._learned = Meter(), Lengths(), CallerTimeout()
        self._turns = Turns()
        self._isolation_seconds = isolation.brief_seconds(1)
        self._last_met: float | None = None  # The deadline of the last request that finished.

    def open(self, capacity: Capacity) -> None:
        self._closed = None
        self.capacity, self._open, self.slots = capacity, True, Slots(capacity.slots)
        for grant in self.running:  # These were sent to the previous engine.
            self._meter.forget(grant)
        replays = len(self.running) + len(self.waiting.replays)
        self._isolation_seconds = isolation.brief_seconds(replays)
        self.tick()

    def hand_over(self) -> None:
        """The running requests stay on the old engine, so they take nothing of the next one."""
        for grant in self.running:
            self._meter.forget(grant)
            grant.id_slot = None  # One that has not been sent yet goes to the next engine.
        self.handed_over.update(self.running)
        self.running, self._in_use = {}, 0

    def adjust(self, capacity: Capacity) -> None:
        """Change `placing` or `copies_prompts` for the engine that is running."""
        self.capacity = capacity
        self.tick()

    def pause(self) -> None:
        self._open, self.wake_at = False, None

    def close(self, error: GatewayError) -> None:
        self._open, self._closed, self.wake_at = False, error, None
        for grant in list(self.waiting):
            self._refuse(grant, error)

    def submit(self, ticket: Ticket) -> Grant:
        """Raise if the request is refused at once. Otherwise the grant must be released."""
        if self._closed:
            raise self._closed
        grant, line, now = Grant(ticket), self.waiting, self._clock()
        before = [*self.running, *filter(None, [line.newest])]
        self._expect_cache(grant, before)
        line.add(grant, self._lengths.left(grant) * grant.demand.slots)
        deadlines = self._deadlines(now)
        self._shed(deadlines)
        # The others were offered the free slots a moment ago, and will be again at `wake_at`.
        if len(line) == 1 or grant.leads:
            self.tick()
        elif self._has_free_slot() and not (self._held_up or line.replays) and grant in line:
            if not self._turns.are_contested(line):
                self._start_one([grant], now)
            self.wake_at = self.wake_at or now + RECHECK_SECONDS
        if grant is line.newest and not self._is_spared(grant):
            self._expect_cache(grant, before)
            if deadlines.is_too_far_back(grant, line):
                self._refuse(grant, self.too_late())
        if grant in line and len(line) > self._size and not ticket.accepted:
            self._refuse(line.surplus(grant), refusals.queue_full(self._size, self._wait()))
        if grant.refusal:
            raise grant.refusal
        return grant

    def restored(self, grant: Grant, tokens: int) -> None:
        """Its own prefill starts now, and this many tokens of its prompt are in its slot."""
        grant.sent = now = self._clock()
        grant.cached, grant.prefilled, grant.first_token = tokens, 0, None
        self._meter.begin(grant, now)

    def prefilled(self, grant: Grant, cached: float, done: float) -> None:
        """The engine's progress, as shares of the prompt. `done` includes what it found cached."""
        grant.sent = grant.sent or grant.started
        # The words before an image are done in no time, which says nothing about the image.
        if grant.first_token is None and not grant.demand.media:
            prompt, before = grant.demand.prompt, grant.prefilled
            grant.cached = int(prompt * cached)
            grant.prefilled = max(before, int(prompt * (done - cached)))
            self._meter.prefilled(grant, grant.prefilled - before, self._clock())

    def progress(self, grant: Grant, tokens: int) -> bool:
        """Count tokens that have just arrived. False means that it must leave a shared cache."""
        if grant in self.handed_over:
            return True
        now = self._clock()
        if grant.first_token is None:
            self._meter.prefilled(grant, grant.prompt_left, now)
            grant.first_token, grant.sent = now, grant.sent or grant.started
        grant.generated += tokens
        self._meter.decoded(grant, now)
        return reservations.grow(grant, self.running, self.capacity, now)

    def release(
        self,
        grant: Grant,
        outcome: Outcome,
        generated: int = 0,
        generation_seconds: float | None = None,
    ) -> None:
        """Leave the queue or the slot. The last two arguments are the engine's own figures."""
        now, ticket, finished = self._clock(), grant.ticket, outcome is Outcome.FINISHED
        if outcome is Outcome.ABANDONED and self._open and (self.waiting or len(self.running) > 1):
            self._learned.abandoned(ticket, now, had_slot=grant in self.running)
        if grant in self.running:
            if finished:
                self._meter.finished(grant, generated, generation_seconds, now)
                self._last_met = ticket.deadline
                delivered = grant.first_token if ticket.streaming else None
                self._learned.answered((delivered or now) - ticket.arrived, now)
            grant.generated = generated or grant.generated
            self._lengths.note(grant, finished=finished)
            self._meter.forget(grant)
            del self.running[grant]
            self._in_use -= grant.demand.slots
            # The engine notices a closed connection reliably only while it streams.
            was_cut = outcome in (Outcome.CANCELLED, Outcome.ABANDONED)
            self.slots.give_back(grant, now, lingers=was_cut and not ticket.reports_progress)
            self.tick()
        elif grant in self.waiting:
            self.waiting.remove(grant)
        elif grant in self.handed_over:
            self.handed_over.remove(grant)
            self._meter.forget(grant)

    def tick(self) -> None:
        """Start every request that may start."""
        now, self.wake_at = self._clock(), None
        while self.waiting and self._has_free_slot():
            deadlines, self._held_up = self._deadlines(now), False
            self._shed(deadlines)
            offers = order.candidates(self.waiting, deadlines.timeout, self._update_cache)
            if self._turns.are_contested(self.waiting):
                slots, is_busy = self.capacity.slots, bool(self.running)
                offers = iter(self._turns.allowed(offers, self.waiting, slots, is_busy=is_busy))
            if not self._start_one(offers, now):
                self.wake_at = now + RECHECK_SECONDS  # New tokens, or time alone, may free one.
                return

    def check_room(self) -> None:
        if len(self.waiting) >= self._size and self._in_use >= self.capacity.slots:
            raise refusals.queue_full(self._size, self._wait())

    def too_late(self) -> GatewayError:
        return refusals.too_late(self._wait())

    def _start_one(self, candidates: Iterable[Grant], now: float) -> bool:
        """Start the first that may, or turn away the late ones. Say whether either happened."""
        deadlines, followers = self._deadlines(now), Counter[Grant]()
        late: list[Grant] = []  # A burst becomes late all at once, so one pass takes many.
        for grant in candidates:
            self._update_cache(grant)
            if self._waits_for_a_name(grant.demand, now) or self._follows(grant, followers):
                continue
            is_hopeless = deadlines.is_hopeless(grant)
            is_late = is_hopeless and deadlines.may_turn_away(grant, self.waiting)
            if is_late and not self._is_spared(grant):
                late.append(grant)
                if grant in self.waiting.set_aside:  # The next oldest is not among the candidates.
                    break
                continue
            if late:
                break
            if is_hopeless and deadlines.yields_to_running(grant, self.waiting):
                continue
            if isolation.must_wait(grant, self.running, self._isolation_seconds, now):
                self._held_up = True
            elif not self._fits(grant, now):  # Small ones may pass, but not for ever.
                self._held_up = grant.overtaken >= self.capacity.slots
            elif deadlines.endangers(grant):
                self._held_up = order.is_starved(grant)
            elif self._could_take_a_named_slot(grant, now):
                self._held_up = True
            else:
                self._start(grant, now)
                return True
            if self._held_up:
                break
        for grant in late:
            if not self._is_spared(grant):
                self._turn_away(grant, deadlines)
        return bool(late)

    def _shed(self, deadlines: Deadlines) -> None:
        while (first := self.waiting.first) and deadlines.gives_way(first, self.waiting):
            self._turn_away(first, deadlines)

    def _turn_away(self, grant: Grant, deadlines: Deadlines) -> None:
        """Only a deadline refuses a request. One whose caller may soon leave is set aside."""
        if deadlines.is_binding(grant):
            self._refuse(grant, self.too_late())
        else:
            self.waiting.put_aside(grant)

    def _is_spared(self, grant: Grant) -> bool:
        """A guess refuses nobody who is alone before a free slot. A batch's pace is no guess."""
        is_measured = grant.ticket.bulk and grant.ticket.deadline == self._last_met
        return len(self.waiting) == 1 and self._has_free_slot() and not is_measured

    def _has_free_slot(self) -> bool:
        return self._open and self._in_use < self.capacity.slots

    def _fits(self, grant: Grant, now: float) -> bool:
        taken = self._in_use + self._learned.resting_slots(now)
        return not self.running or (
            taken + grant.demand.slots <= self.capacity.slots
            and reservations.has_room(self._reservation(grant), self.running, self.capacity)
        )

    def _waits_for_a_name(self, demand: Demand, now: float) -> bool:
        """It waits for the slot that its caller named, or briefly for one that we can name."""
        if not (self.capacity.placing and demand.placeable) or self.slots.can_place(demand):
            return False
        return demand.own_slot is not None or now < self.slots.check_until

    def _follows(self, grant: Grant, followers: Counter[Grant]) -> bool:
        return not self.capacity.copies_prompts and order.should_follow(
            grant, self.running, followers, self._lengths, self._meter.read()
        )

    def _could_take_a_named_slot(self, grant: Grant, now: float) -> bool:
        """An unplaced request waits until the placed ones have reached their slots."""
        if not self.capacity.placing or self.slots.can_place(grant.demand):
            return False
        placed = (each for each in self.running if each.id_slot is not None)
        return any(each.sent is None or now - each.sent < RECHECK_SECONDS for each in placed)

    def _start(self, grant: Grant, now: float) -> None:
        demand, capacity = grant.demand, self.capacity
        self.waiting.take(grant)
        self._turns.started(grant, now)
        if capacity.placing and self.slots.can_place(demand):
            slot = self.slots.place(grant)
            grant.id_slot = slot.number
            grant.slot_text = slot.text_for(demand)
        else:
            self.slots.leave_to_engine(grant, now, guess=not capacity.placing)
        may_be_held = capacity.copies_prompts and demand.prefix and grant.ticket.reports_progress
        grant.sent = None if may_be_held else now
        grant.started, grant.reserved = now, self._reservation(grant)
        self.running[grant] = None
        self._in_use += demand.slots
        self._meter.begin(grant, now)
        self._decided(grant)

    def _refuse(self, grant: Grant, error: GatewayError) -> None:
        self.waiting.remove(grant)
        grant.refusal = error
        self._decided(grant)

    def _expect_cache(self, grant: Grant, before: Iterable[Grant]) -> None:
        """Note how much of its prompt is stored, in an idle slot, or prefilled by those before."""
        if prefix := grant.demand.prefix:
            shared = (most_shared_tokens(prefix, each.demand.prefix) for each in before)
            grant.cached = max(grant.ticket.stored, self.slots.cached_tokens(prefix), *shared)

    def _update_cache(self, grant: Grant) -> int:
        self._expect_cache(grant, self.running if self.capacity.copies_prompts else ())
        return grant.cached

    def _reservation(self, grant: Grant) -> int:
        return reservations.first_reservation(grant, self.capacity, self._lengths.longest())

    def _deadlines(self, now: float) -> Deadlines:
        timeouts = self._learned, self._default_timeout
        return Deadlines(
            self._meter, self._lengths, *timeouts, self.running, self.capacity.slots, now
        )

    def _wait(self) -> float:
        """The seconds until the present line is expected to be gone."""
        now = self._clock()
        probe = Grant(Ticket(Demand(), now))
        return self._deadlines(now).forecast.in_line(probe, *self.waiting.ahead_of(None))
