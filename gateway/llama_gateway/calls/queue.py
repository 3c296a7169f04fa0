"""The scheduler on the event loop: waiting for its decisions, and waking it when it asks.

A model's owner calls `open`, `pause`, `drained`, `remove` and `close`. Calls use the rest.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

from llama_gateway.errors import GatewayError
from llama_gateway.in_flight import InFlight
from llama_gateway.replicas.replica import Replica
from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.replica_state import ReplicaState
from llama_gateway.scheduling.scheduler import Scheduler
from llama_gateway.scheduling.types import RECHECK_SECONDS, Capacity, Outcome
from llama_gateway.wire.template import Template
from llama_gateway.wire.usage import Usage

_SLOW_CHECK_SECONDS = 2  # Asked any faster, the engine never notices that a caller has left.


class Queue:
    def __init__(self, size: int, deadline: float | None) -> None:
        self.scheduler = Scheduler(size, time.monotonic, self._decided, deadline)
        self._users: dict[Replica, InFlight[object]] = {}  # Grants, and calls that need no slot.
        self._checks: dict[Replica, asyncio.Task[None]] = {}
        self._sweeps: dict[Replica, asyncio.Task[None]] = {}
        self._waiters: dict[Grant, asyncio.Future[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()

    @property
    def open_replicas(self) -> list[Replica]:
        """In the order of their places."""
        states = sorted(self.scheduler.replicas.values(), key=lambda each: each.index)
        return [each.handle for each in states if each.is_open]

    def open(self, replica: Replica, capacity: Capacity) -> None:
        """The replica has started or restarted, and takes requests."""
        self._users.setdefault(replica, InFlight())
        self.scheduler.open(replica, capacity, replica.plan.index)
        self._changed.set()
        self._set_timer()

    def pause(self, replica: Replica) -> None:
        """The replica has crashed or is to drain. What it is running stays counted."""
        self.scheduler.pause(replica)
        self._set_timer()

    async def drained(self, replica: Replica) -> None:
        if users := self._users.get(replica):
            await users.drained()

    def remove(self, replica: Replica) -> None:
        """The replica will not open again, so no request waits for it."""
        for tasks in (self._checks, self._sweeps):
            if task := tasks.pop(replica, None):
                task.cancel()
        if not self._users.get(replica):
            self._users.pop(replica, None)
        self.scheduler.remove(replica)
        self._set_timer()

    def close(self, error: GatewayError) -> None:
        """Refuse every request that has not started, until the next `open`."""
        self.scheduler.close(error)
        self._changed.set()
        self._set_timer()

    def adjust(self, replica: Replica, capacity: Capacity) -> None:
        if capacity != self.scheduler.replicas[replica].capacity:
            self.scheduler.adjust(replica, capacity)
            self._set_timer()

    async def borrow(self, user: object, template: Template | None = None) -> Replica:
        """A replica for a call that needs no slot. The caller must later call `give_back`.

        It is the first that is open, so that `/slots` and `id_slot` mean the same engine. If a
        template is given, it is the first that has this template.
        """
        while not (self.scheduler.closed or self.open_replicas):
            self._changed.clear()
            await self._changed.wait()
        if self.scheduler.closed:
            raise self.scheduler.closed.copy()
        matching = (each for each in self.open_replicas if each.features.template == template)
        replica = next(matching, self.open_replicas[0])
        self._users[replica].add(user)
        return replica

    def give_back(self, replica: Replica, user: object) -> None:
        users = self._users[replica]
        users.done(user)
        if not users and replica not in self.scheduler.replicas:
            del self._users[replica]

    def submit(self, grant: Grant) -> None:
        """Unless this raises, the caller must release the grant, whatever happens next."""
        try:
            self.scheduler.submit(grant)
        finally:
            self._set_timer()

    async def until_started(self, grant: Grant) -> Replica:
        if grant.started is None and grant.refusal is None:
            self._waiters[grant] = asyncio.get_running_loop().create_future()
            await self._waiters[grant]
        if grant.refusal:
            raise grant.refusal.copy()
        replica: Replica = grant.replica
        return replica

    def release(self, grant: Grant, outcome: Outcome, usage: Usage) -> None:
        self._waiters.pop(grant, None)
        if grant in self.scheduler.running:
            self.give_back(grant.replica, grant)
        self.scheduler.release(grant, outcome, usage.generated, usage.generation_seconds)
        self._set_timer()

    def sweep(self, replica: Replica, empty: Callable[[Grant], Awaitable[bool]]) -> None:
        """Have the stale slots of a shared cache emptied, one at a time and in the background.

        The engine would empty idle slots at each new request, but the prompt store switches that
        off. A crowd's tokens would then stay for good, and slow the attention of every answer.
        """
        state, task = self.scheduler.replicas.get(replica), self._sweeps.get(replica)
        if state and state.stale_slot() is not None and (task is None or task.done()):
            self._sweeps[replica] = asyncio.create_task(self._sweep(replica, empty))

    async def _sweep(self, replica: Replica, empty: Callable[[Grant], Awaitable[bool]]) -> None:
        while grant := self.scheduler.take_stale(replica):
            is_erased = False
            try:
                is_erased = await empty(grant)
            finally:
                self.give_back(replica, grant)
                self.scheduler.release_stale(grant, is_erased=is_erased)
                self._set_timer()

    def _decided(self, grant: Grant) -> None:
        if not grant.refusal:
            self._users[grant.replica].add(grant)
        if (waiter := self._waiters.pop(grant, None)) and not waiter.done():
            waiter.set_result(None)

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if (moment := self.scheduler.wake_at) is not None:
            delay = max(0.001, moment - time.monotonic())
            self._timer = asyncio.get_running_loop().call_later(delay, self._tick)
        for replica, state in self.scheduler.replicas.items():
            check = self._checks.get(replica)
            if self._needs_check(state) and (check is None or check.done()):
                self._checks[replica] = asyncio.create_task(self._check_slots(replica, state))

    def _needs_check(self, state: ReplicaState) -> bool:
        is_open = state.is_open and not self.scheduler.closed
        return is_open and state.capacity.placing and state.slots.needs_check

    async def _check_slots(self, replica: Replica, state: ReplicaState) -> None:
        """See which slots the unplaced requests have taken, so that the rest can be named again."""
        asked = time.monotonic()
        while self._needs_check(state):
            await asyncio.sleep(RECHECK_SECONDS)
            slots, now = state.slots, time.monotonic()
            if self._needs_check(state) and (
                now < slots.check_until or now > asked + _SLOW_CHECK_SECONDS
            ):
                asked, version = now, slots.version
                listing = await replica.upstream.ask_json("/slots")
                busy = (
                    {each["id"] for each in listing if each["is_processing"]} if listing else None
                )
                slots.saw(busy, version)
                self._tick()

    def _tick(self) -> None:
        self.scheduler.tick()
        self._set_timer()
