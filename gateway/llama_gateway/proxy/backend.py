"""A supervised child or a URL, with its client and its queue."""

import asyncio
import time
from collections.abc import Iterable

from llama_gateway.errors import shutting_down
from llama_gateway.plans import BackendPlan
from llama_gateway.proxy.admission.queue import Capacity, Queue
from llama_gateway.proxy.admission.ticket import Ticket
from llama_gateway.proxy.clients.engine import EngineClient
from llama_gateway.proxy.clients.types import Client
from llama_gateway.proxy.llama import Engine
from llama_gateway.proxy.suspects import Suspects
from llama_gateway.proxy.types import Features
from llama_gateway.proxy.upstream import Upstream
from llama_gateway.proxy.watchdog import COMPUTING_GRACE, Watchdog
from llama_gateway.settings import Settings
from llama_supervisor.process.supervisor import State, Supervisor

_OWN_CONNECTIONS = 2  # for probes and series
_SIDE_CALLS = 64
_POLL_SECONDS = 10


class Backend:
    def __init__(self, plan: BackendPlan, settings: Settings) -> None:
        self.name = plan.name
        self.plan = plan
        self.upstream = Upstream(_client(plan, settings), plan.api_key)
        self.queue = Queue(settings.queue_size)
        self.suspects = Suspects()
        self.in_flight: set[Ticket] = set()  # sent to the current run, with or without a slot
        self.watchdog = Watchdog(settings.stall_timeout)
        self.engine = Engine(plan.engine, self.upstream, self.queue) if plan.engine else None
        self.side_calls = asyncio.Semaphore(_SIDE_CALLS)  # those that take no slot
        self.supervisor: Supervisor | None = None
        self._sized = False
        self._on_trial = False  # its last crash was blamed on a request
        if plan.launch:
            self.supervisor = Supervisor(
                plan.name, plan.launch, self, settings.max_restarts, settings.stall_timeout
            )
        else:
            self.on_ready()

    @property
    def is_ready(self) -> bool:
        return self.supervisor is None or self.supervisor.state is State.READY

    @property
    def features(self) -> Features:
        return self.engine.features if self.engine else Features(self.plan.slots, model=self.name)

    async def run(self) -> None:
        """Supervise until cancelled. Raises StartupError on giving up."""
        if self.supervisor is None:
            return
        watching = asyncio.create_task(self._watch(self.supervisor))
        try:
            await self.supervisor.run()
        finally:
            watching.cancel()
            self.queue.close(shutting_down())

    async def close(self) -> None:
        if self.engine:
            self.engine.close()
        await self.upstream.close()

    async def probe(self) -> bool:
        assert self.plan.launch is not None
        if await self.upstream.ask(self.plan.launch.health_path) is None:
            return False
        if self.engine and self._on_trial:
            await self.engine.exercise()
        return self.engine is None or await self.engine.learn()

    def on_ready(self) -> None:
        capacity = self.engine.capacity if self.engine else Capacity(self.plan.slots)
        if self.engine and not self._sized:
            # Every connection holds one of the engine's threads, and one too many is stranded.
            spare = self.engine.plan.connections - capacity.slots - _OWN_CONNECTIONS
            self.side_calls, self._sized = asyncio.Semaphore(max(1, spare)), True
        self._on_trial = False
        self.watchdog.progressed()
        self.queue.open(capacity)

    def on_exit(self, run: int, killed: bool) -> Iterable[int]:
        self.queue.pause()
        bodies = [ticket.body for ticket in self.in_flight if ticket.body]
        self.in_flight.clear()
        runs = self.suspects.accuse(bodies, run, time.monotonic())
        # A kill may have come from outside, so it takes a second to convict.
        excused = runs if len(runs) > killed else set()
        self._on_trial |= bool(excused)
        return excused

    async def _watch(self, supervisor: Supervisor) -> None:
        polled = time.monotonic()
        while True:
            await asyncio.sleep(self.watchdog.interval)
            if not self.is_ready or supervisor.child is None:
                continue
            waiting = any(ticket.on_backend for ticket in self.in_flight)
            counters = self.engine.series if self.engine else None
            if verdict := self.watchdog.check(waiting, counters, supervisor.child.was_busy):
                supervisor.replace(verdict)
            if self.engine and time.monotonic() - polled > _POLL_SECONDS:
                polled = time.monotonic()
                self.engine.poll()


def _client(plan: BackendPlan, settings: Settings) -> Client:
    if plan.engine:
        return EngineClient(plan.address)
    from llama_gateway.proxy.clients.general import GeneralClient  # an engine starts sooner without

    patience = settings.stall_timeout * COMPUTING_GRACE  # a URL has no watchdog
    return GeneralClient(plan.address, read_timeout=None if plan.launch else patience)
