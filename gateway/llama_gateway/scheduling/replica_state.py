"""What the scheduler knows of one replica: its slots, its running requests and its speed."""

from collections import deque

from llama_gateway.scheduling import isolation, reservations
from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.prefix import LONG, Prefix, PrefixIndex
from llama_gateway.scheduling.slots import UNKNOWN, Slots
from llama_gateway.scheduling.throughput import Meter
from llama_gateway.scheduling.types import RECHECK_SECONDS, Capacity, Demand, Handle

# In a shared cache, attention also reads what idle slots hold, and this many tokens take about as
# long as a forward pass. An idle token therefore costs as much as its own prefill after
# `_TOKENS_IN_A_PASS / pass_tokens` decode steps.
_TOKENS_IN_A_PASS = 32_768
_LEAST_IDLE_STEPS = 256
_RECENT = 512  # This many of a replica's long prompts draw later ones to it.


class ReplicaState:
    def __init__(self, handle: Handle, index: int, meter: Meter) -> None:
        self.handle = handle
        self.index = index  # Its place in its model. A successor has the same one.
        self.meter = meter
        self.capacity = Capacity()
        self.slots = Slots(0)
        self.running: dict[Grant, int] = {}  # In order of starting, each with `steps` at that time.
        self.steps = 0  # Its decode steps so far. Only a shared cache needs them.
        self.prefixes = PrefixIndex[Grant]()  # Those of the running requests.
        # An engine's host cache may still have a prompt that has lost its slot.
        self.recent = PrefixIndex[object]()
        self._recent: deque[tuple[object, Prefix]] = deque()
        self.suspects: set[Grant] = set()  # The running requests that may have caused a crash.
        self.in_use = 0  # The slots of the running requests.
        self.reserved = 0  # Their tokens of a shared cache.
        self.is_open = False
        self.is_held = False  # A request waits for it, and lets nobody pass.
        self.last_start = 0.0
        self.adapter = ""  # The set of LoRA adapters whose turn it is.
        self.turn_began = 0.0
        self.turn_starts = 0
        self.isolation_seconds = isolation.brief_seconds(1)

    @property
    def has_free_slot(self) -> bool:
        return self.is_open and self.in_use < self.capacity.slots

    def open(self, capacity: Capacity, replays: int) -> None:
        """A grant from before a restart may still be unsent, so it keeps its slot."""
        self.capacity, self.is_open = capacity, True
        self.slots = self.slots.emptied(capacity.slots)
        self.recent, self._recent = PrefixIndex(), deque()
        for grant in self.running:
            self.meter.forget(grant)
            grant.evicted = UNKNOWN
        self.isolation_seconds = isolation.brief_seconds(len(self.running) + replays)

    def start(self, grant: Grant, reservation: int, answer: int, now: float) -> None:
        """`answer` is the expected length of its answer."""
        demand, capacity = grant.demand, self.capacity
        if demand.adapter != self.adapter:
            self.adapter, self.turn_began, self.turn_starts = demand.adapter, now, 0
        self.turn_starts += 1
        if capacity.placing and self.slots.can_place(demand):
            # Other requests come and go, so a gap lasts for about half of the answer.
            slot = self.slots.place(grant, capacity, answer / 2 * self.meter.read().pass_tokens)
            grant.id_slot, grant.evicted = slot.number, slot.held
        else:
            self.slots.leave_to_engine(grant, now, guess=not capacity.placing)
        may_be_held = capacity.copies_prompts and demand.prefix and grant.reports_progress
        grant.sent = None if may_be_held or capacity.is_divided else now
        grant.replica, grant.started = self.handle, now
        self.running[grant], self.last_start = self.steps, now
        self.prefixes.add(grant, demand.prefix)
        if len(demand.prefix) > LONG:
            self._remember(demand.prefix)
        if grant.isolated:
            self.suspects.add(grant)
        self.in_use += demand.slots
        self._reserve(grant, reservation)
        self.meter.begin(grant, now)

    def count(self, grant: Grant, prompt: int, longest_answer: int) -> None:
        """The engine's count of the prompt corrects what was reserved for it, either way."""
        before = reservations.first_reservation(grant, self.capacity, longest_answer)
        grant.counted = prompt
        after = reservations.first_reservation(grant, self.capacity, longest_answer)
        self._reserve(grant, after - before)

    def progress(self, grant: Grant, tokens: int, now: float) -> bool:
        """False means that a shared cache cannot hold the answer as it grows."""
        if grant.first_token is None:
            self.meter.prefilled(grant, grant.prompt_left, now)
            grant.first_token, grant.sent = now, grant.sent or grant.started
        grant.generated += tokens
        self.meter.decoded(grant, now)
        if not (room := self.capacity.shared_tokens):
            return True
        self._count_steps(grant)
        if (more := reservations.growth(grant, self.capacity, now)) <= 0:
            return True
        # It gets them even without room, since it holds them until it is stopped.
        self._reserve(grant, more)
        return len(self.running) == 1 or self.reserved <= room

    def end(self, grant: Grant, now: float, *, lingers: bool) -> None:
        self._count_steps(grant)
        del self.running[grant]
        self.prefixes.remove(grant, grant.demand.prefix)
        self.suspects.discard(grant)
        self.in_use -= grant.demand.slots
        self.reserved -= grant.reserved
        self.meter.forget(grant)
        self.slots.give_back(grant, now, self.steps, lingers=lingers)

    def stale_slot(self) -> int | None:
        """An idle slot whose tokens have cost the other requests more than they could save."""
        may_start = self.has_free_slot and not self.suspects
        if not (self.capacity.shared_tokens and self.capacity.placing and may_start):
            return None
        steps = max(_LEAST_IDLE_STEPS, _TOKENS_IN_A_PASS / self.meter.read().pass_tokens)
        return self.slots.idle_before(self.steps - steps)

    def fits(self, slots: int, tokens: int) -> bool:
        room = self.capacity.shared_tokens
        return not self.running or (
            self.in_use + slots <= self.capacity.slots
            and (not room or self.reserved + tokens <= room)
        )

    def must_isolate(self, grant: Grant, now: float) -> bool:
        """Whether this request, or one that is running, has to run alone."""
        if grant.isolated and len(self.running) > len(self.suspects):
            return True
        return any(isolation.runs_alone(s, self.isolation_seconds, now) for s in self.suspects)

    def waits_for_a_name(self, demand: Demand, now: float) -> bool:
        """It waits for the slot that its caller named, or briefly for one that we can name."""
        if not (self.capacity.placing and demand.placeable) or self.slots.can_place(demand):
            return False
        return demand.own_slot is not None or now < self.slots.check_until

    def could_take_a_named_slot(self, demand: Demand, now: float) -> bool:
        """An unplaced request waits until the placed ones have reached their slots."""
        if not self.capacity.placing or self.slots.can_place(demand):
            return False
        placed = (each for each in self.running if each.id_slot is not None)
        return any(each.sent is None or now - each.sent < RECHECK_SECONDS for each in placed)

    def _reserve(self, grant: Grant, more: int) -> None:
        grant.reserved += more
        self.reserved += more

    def _count_steps(self, grant: Grant) -> None:
        self.steps = max(self.steps, self.running[grant] + grant.generated // grant.demand.slots)

    def _remember(self, prefix: Prefix) -> None:
        self._recent.append(entry := (object(), prefix))
        self.recent.add(*entry)
        if len(self._recent) > _RECENT:
            self.recent.remove(*self._recent.popleft())
