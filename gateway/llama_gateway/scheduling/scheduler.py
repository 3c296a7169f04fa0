"""One model's queue, which admits only what its replicas can hold and can answer in time.

The owner reports events by calling methods, and calls `tick` at `wake_at`. The scheduler calls
`decided` whenever it starts a grant or refuses a waiting one, even from inside `submit`.
"""

import math
from collections.abc import Callable, Iterable

from llama_gateway.errors import GatewayError
from llama_gateway.scheduling import order, refusals, rotation
from llama_gateway.scheduling.caller_timeout import CallerTimeout
from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.lengths import Lengths
from llama_gateway.scheduling.replica_state import ReplicaState
from llama_gateway.scheduling.round import Round
from llama_gateway.scheduling.throughput import Meter
from llama_gateway.scheduling.types import (
    RECHECK_SECONDS,
    Capacity,
    Demand,
    Handle,
    Outcome,
)
from llama_gateway.scheduling.wait_queue import WaitQueue


class Scheduler:
    def __init__(
        self,
        size: int,
        clock: Callable[[], float],
        decided: Callable[[Grant], None],
        deadline: float | None = None,
    ) -> None:
        """`deadline` is the operator's, for requests that have none of their own."""
        self.replicas: dict[Handle, ReplicaState] = {}
        self.waiting = WaitQueue()
        self.running: dict[Grant, ReplicaState] = {}  # In order of starting.
        self._sweeps: dict[Grant, ReplicaState] = {}  # They hold slots, but are no requests.
        self.wake_at: float | None = None
        self.closed: GatewayError | None = None
        self._size, self._clock, self._decided = size, clock, decided
        self._default_timeout = deadline or math.inf
        self._lengths, self._learned = Lengths(), CallerTimeout()
        self._meters: dict[int, Meter] = {}  # A replica starts with the speed of its predecessor.
        self._last_met: float | None = None  # The deadline of the last request that finished.

    def open(self, replica: Handle, capacity: Capacity, index: int = 0) -> None:
        """The replica has started or restarted. `index` is its place in the model."""
        if replica not in self.replicas:
            meter = self._meters[index] = Meter(self._meters.get(index))
            self.replicas[replica] = ReplicaState(replica, index, meter)
        self.closed = None
        self.replicas[replica].open(capacity, len(self.waiting.replays))
        self.tick()

    def adjust(self, replica: Handle, capacity: Capacity) -> None:
        """Change `placing` or `copies_prompts` for an engine that is running."""
        self.replicas[replica].capacity = capacity
        self.tick()

    def pause(self, replica: Handle) -> None:
        """Start nothing more on it. Its running requests stay counted."""
        if replica in self.replicas:
            self.replicas[replica].is_open = False
            self.tick()

    def remove(self, replica: Handle) -> None:
        if state := self.replicas.pop(replica, None):
            state.is_open = False
            self.tick()

    def close(self, error: GatewayError) -> None:
        self.closed, self.wake_at = error, None
        for grant in list(self.waiting):
            self._refuse(grant, error)

    def submit(self, grant: Grant) -> None:
        """Raise if the request is refused at once. Otherwise the grant must be released."""
        if self.closed:
            raise self.closed.copy()
        if self.waiting or not self._start_alone(grant):
            self._enqueue(grant)
        if grant.refusal:
            raise grant.refusal.copy()

    def take_stale(self, handle: Handle) -> Grant | None:
        """Hold a stale slot so that it can be emptied. The grant must go to `release_stale`."""
        replica = self.replicas.get(handle)
        if self.waiting or self.closed or not replica or (slot := replica.stale_slot()) is None:
            return None
        demand = Demand(limit=1, adapter=replica.adapter, placeable=True, own_slot=slot)
        current = self._round()
        self._start(grant := Grant(demand, current.now, reports_progress=False), replica, current)
        self.stopped(grant)
        self._sweeps[grant] = self.running.pop(grant)
        return grant

    def release_stale(self, grant: Grant, *, is_erased: bool) -> None:
        replica = self._sweeps.pop(grant)
        replica.end(grant, self._clock(), lingers=False)
        if is_erased and grant.id_slot is not None:
            replica.slots.erased(grant.id_slot)
        self.tick()

    def restored(self, grant: Grant, tokens: int) -> None:
        """Its own prefill starts now, and this many tokens of its prompt are in its slot."""
        replica, now = self.running[grant], self._clock()
        # Among several scopes, only its progress proves that it has reached its slot.
        grant.sent = None if replica.capacity.is_divided and grant.reports_progress else now
        grant.cached, grant.prefilled, grant.first_token = tokens, 0, None
        replica.meter.begin(grant, now)

    def stopped(self, grant: Grant) -> None:
        """It has left its slot for a moment, so no unplaced request may start."""
        grant.sent = None

    def prefilled(self, grant: Grant, cached: float, done: float) -> None:
        """The engine's progress, as shares of the prompt. `done` includes what it found cached."""
        grant.sent = grant.sent or grant.started
        # The words before an image are done in no time, which says nothing about the image.
        if grant.first_token is None and not grant.demand.media:
            prompt, before = grant.demand.prompt, grant.prefilled
            grant.cached = int(prompt * cached)
            grant.prefilled = max(before, int(prompt * (done - cached)))
            self.running[grant].meter.prefilled(grant, grant.prefilled - before, self._clock())

    def count(self, grant: Grant, prompt: int) -> None:
        """The engine counts each of several prompts apart, so only a single one is known."""
        if grant.demand.slots == 1:
            self.running[grant].count(grant, prompt, self._lengths.longest())

    def progress(self, grant: Grant, tokens: int) -> bool:
        """Count tokens that have just arrived. False means that it must leave a shared cache."""
        return self.running[grant].progress(grant, tokens, self._clock())

    def release(
        self,
        grant: Grant,
        outcome: Outcome,
        generated: int = 0,
        generation_seconds: float | None = None,
    ) -> None:
        """Leave the queue or the slot. The last two arguments are the engine's own figures."""
        now, finished = self._clock(), outcome is Outcome.FINISHED
        is_crowded = self.waiting or len(self.running) > 1
        if outcome is Outcome.ABANDONED and is_crowded and self._round().open:
            self._learned.abandoned(grant, now, had_slot=grant in self.running)
        if replica := self.running.pop(grant, None):
            if finished:
                replica.meter.finished(grant, generated, generation_seconds, now)
                self._last_met = grant.deadline
                delivered = grant.first_token if grant.streaming else None
                self._learned.answered((delivered or now) - grant.arrived, now)
            grant.generated = generated or grant.generated
            self._lengths.note(grant, finished=finished)
            # The engine notices a closed connection reliably only while it streams.
            was_cut = outcome in (Outcome.CANCELLED, Outcome.ABANDONED)
            replica.end(grant, now, lingers=was_cut and not grant.reports_progress)
            self.tick()
        elif grant in self.waiting:
            self.waiting.remove(grant)

    def tick(self) -> None:
        """Start every request that may start."""
        self.wake_at = None
        while True:
            for replica in self.replicas.values():
                replica.is_held = False
            if not (self.waiting and (current := self._round()).free):
                return
            self._shed(current)
            offers = order.candidates(self.waiting, current.overall.timeout, current.is_cached)
            if not self._start_one(current, current.rotate(offers)):
                # New tokens, or time alone, may free one.
                self.wake_at = current.now + RECHECK_SECONDS
                return

    def check_room(self, caller: str | None = None) -> None:
        """Raise the 429 of a full queue, unless this caller would take another's place in it."""
        is_full = len(self.waiting) >= self._size and not self._has_free_slot()
        if is_full and (caller is None or not self.waiting.has_longer_than(caller)):
            raise refusals.queue_full(self._size, self._wait())

    def too_late(self) -> GatewayError:
        return refusals.too_late(self._wait())

    def _start_alone(self, grant: Grant) -> bool:
        """With nobody to overtake, most requests need no place in the queue."""
        current = self._round()
        for replica in current.open:
            if replica.adapter != grant.demand.adapter:  # Adapters take turns through the queue.
                return False
        if start := current.choose([grant], self._is_spared)[0]:
            self._start(*start, current)
        return start is not None

    def _enqueue(self, grant: Grant) -> None:
        queue, current = self.waiting, self._round()
        before = queue.newest
        current.expect_cache(grant, before)
        queue.add(grant, self._lengths.left(grant) * grant.demand.slots)
        self._shed(current)
        # The others were offered the free slots a moment ago, and will be again at `wake_at`.
        if len(queue) == 1 or grant.leads:
            self.tick()
        elif current.free and grant in queue:
            if not rotation.is_contested(current.open, queue):
                self._start_one(current, [grant])
            self.wake_at = self.wake_at or current.now + RECHECK_SECONDS
        if grant is queue.newest and not self._is_spared(grant):
            current.expect_cache(grant, before)
            if current.overall.is_too_far_back(grant, queue):
                self._refuse(grant, self.too_late())
        if grant in queue and len(queue) > self._size and not grant.accepted:
            self._refuse(queue.surplus(grant), refusals.queue_full(self._size, self._wait()))

    def _start_one(self, current: Round, candidates: Iterable[Grant]) -> bool:
        """Start the first that may, or turn away the late ones. Say whether either happened."""
        start, late = current.choose(candidates, self._is_spared)
        if start:
            self.waiting.take(start[0])
            self._start(*start, current)
        for grant in late:
            if not self._is_spared(grant):
                self._turn_away(grant, current)
        return bool(start or late)

    def _start(self, grant: Grant, replica: ReplicaState, current: Round) -> None:
        self.running[grant] = replica
        reservation, answer = current.reservation(grant, replica), self._lengths.expected(grant)
        replica.start(grant, reservation, answer, current.now)
        self._decided(grant)

    def _shed(self, current: Round) -> None:
        while (first := self.waiting.first) and current.overall.gives_way(first, self.waiting):
            self._turn_away(first, current)

    def _turn_away(self, grant: Grant, current: Round) -> None:
        """Only a deadline refuses a request. One whose caller may soon leave is set aside."""
        if current.overall.is_binding(grant):
            self._refuse(grant, self.too_late())
        else:
            self.waiting.put_aside(grant)

    def _is_spared(self, grant: Grant) -> bool:
        """A guess refuses nobody who is alone before a free slot. A batch's pace is no guess."""
        is_measured = grant.bulk and grant.deadline == self._last_met
        return len(self.waiting) <= 1 and self._has_free_slot() and not is_measured

    def _has_free_slot(self) -> bool:
        return any(each.has_free_slot for each in self.replicas.values())

    def _refuse(self, grant: Grant, error: GatewayError) -> None:
        self.waiting.remove(grant)
        grant.refusal = error
        self._decided(grant)

    def _round(self) -> Round:
        history = self._lengths, self._learned, self._default_timeout
        return Round(self.replicas.values(), self.waiting, *history, self._clock())

    def _wait(self) -> float:
        """The seconds until the present queue is expected to be gone."""
        current = self._round()
        probe = Grant(Demand(), current.now)
        return current.overall.seconds_behind(probe, *self.waiting.ahead_of(None))
