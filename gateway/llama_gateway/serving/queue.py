"""The scheduler on the event loop: waiting for its decisions, and waking it when it asks."""

import asyncio
import time

from llama_gateway.errors import GatewayError
from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.scheduler import Scheduler
from llama_gateway.scheduling.types import Capacity, Outcome, Ticket
from llama_gateway.serving.usage import Usage


class Queue:
    def __init__(self, size: int) -> None:
        self.scheduler = Scheduler(size, time.monotonic, self._decided)
        self._waiters: dict[Grant, asyncio.Future[None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._unpaused = asyncio.Event()
        self._closed: GatewayError | None = None

    def open(self, capacity: Capacity) -> None:
        self._closed = None
        self._unpaused.set()
        self.scheduler.open(capacity)
        self._set_timer()

    def adjust(self, capacity: Capacity) -> None:
        self.scheduler.adjust(capacity)
        self._set_timer()

    def pause(self) -> None:
        if not self._closed:
            self._unpaused.clear()
        self.scheduler.pause()

    def close(self, error: GatewayError) -> None:
        self._closed = error
        self._unpaused.set()
        self.scheduler.close(error)
        self._set_timer()

    async def until_open(self) -> None:
        """For calls that need no slot, but must still wait for a start or a restart."""
        await self._unpaused.wait()
        if self._closed:
            raise self._closed

    def submit(self, ticket: Ticket) -> Grant:
        """Whatever happens next, the caller must release the grant."""
        grant = self.scheduler.submit(ticket)
        self._set_timer()
        return grant

    async def until_started(self, grant: Grant) -> None:
        if grant.started is None and grant.refusal is None:
            self._waiters[grant] = asyncio.get_running_loop().create_future()
            await self._waiters[grant]
        if grant.refusal:
            raise grant.refusal

    def release(self, grant: Grant, outcome: Outcome, usage: Usage) -> None:
        self._waiters.pop(grant, None)
        self.scheduler.release(grant, outcome, usage.generated, usage.generation_seconds)
        self._set_timer()

    def _decided(self, grant: Grant) -> None:
        if (waiter := self._waiters.pop(grant, None)) and not waiter.done():
            waiter.set_result(None)

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if (moment := self.scheduler.wake_at) is not None:
            delay = max(0.001, moment - time.monotonic())
            self._timer = asyncio.get_running_loop().call_later(delay, self._tick)

    def _tick(self) -> None:
        self.scheduler.tick()
        self._set_timer()
