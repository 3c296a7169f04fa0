"""The retry loop: wait for a slot, send the call, and send it again where that can be hidden."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace
from typing import Protocol, TypeVar

from llama_gateway import sse
from llama_gateway.errors import deadline_exceeded
from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.scheduler import fit
from llama_gateway.scheduling.types import Outcome, Ticket
from llama_gateway.serving.attempt import Attempt
from llama_gateway.serving.crashes import CrashHistory, Failure, may_retry, retry_pause
from llama_gateway.serving.queue import Queue
from llama_gateway.serving.replica import Replica
from llama_gateway.serving.request import Request
from llama_gateway.serving.transfer import AttemptError
from llama_gateway.serving.types import Call, Events, Head, KeepAlive, Reply
from llama_gateway.serving.usage import Usage
from llama_gateway.telemetry.metrics import Metrics

Result = TypeVar("Result")

_COUNT_SECONDS = 3
_LEAST_ROOM = 256  # After an overflow, twice this many tokens are reserved at least.


class Source(Protocol):
    """What the loop needs of its model. The replica can change between two attempts."""

    name: str
    queue: Queue
    crashes: CrashHistory
    replica: Replica


class RetryLoop:
    def __init__(self, model: Source, call: Call, request: Request, metrics: Metrics) -> None:
        self._model = model
        self._call = call
        self._request = request
        self._metrics = metrics
        self._observe_gap = metrics.of(metrics.token_gap, model.name).observe
        self._arrived = time.monotonic()
        self._deadline = request.deadline if call.route.queued else None
        self._failures: Counter[Failure] = Counter()
        self._least_answer = 0
        self._pause = 0.0
        self._delivered = False  # The caller has part of the answer.
        # The current attempt holds a grant or, if it needs no slot, one of the spare connections.
        self._attempt: Attempt | None = None
        self._grant: Grant | None = None
        self._spare_connections: asyncio.Semaphore | None = None
        self._submitted = 0.0

    async def events(self) -> Events:
        held = 0
        try:
            while True:
                try:
                    attempt, head = await self._before_deadline(self._start())
                    if isinstance(head, Reply):
                        # A slow reader of a whole answer holds memory, but no slot. The slot is
                        # released just after the write, so that the caller does not wait for it.
                        asyncio.get_running_loop().call_soon(self._release)
                        self._request.memory.count(held := len(head.body))
                        yield head
                        return
                    part = await self._before_deadline(attempt.read())
                    while part and attempt.is_event_stream and not sse.has_data(part):
                        yield KeepAlive(head, part)
                        part = await self._before_deadline(attempt.read())
                    self._delivered = True
                    yield head
                    while part:
                        yield part
                        part = await attempt.read()
                    return
                except AttemptError as error:
                    self._prepare_retry(error)
        except asyncio.CancelledError:
            left_empty_handed = not (self._delivered or self._call.bulk)
            self._release(abandoned=left_empty_handed)
            raise
        finally:
            self._release()
            self._request.memory.count(-held)

    async def _start(self) -> tuple[Attempt, Reply | Head]:
        if not self._failures:
            await self._measure()
        elif self._pause:
            await asyncio.sleep(self._pause)
        call, assembly = self._call, None
        may_assemble = self._model.replica.engine and Failure.INEXACT not in self._failures
        if may_assemble and call.route.queued and call.document is not None:
            assembly = call.dialect.assemble(call.document)
        await self._admit(reports_progress=call.streams or assembly is not None)
        replica = self._model.replica
        self._attempt = attempt = Attempt(replica, call, assembly, self._deadline, self._on_tokens)
        return attempt, await attempt.start(self._grant.id_slot if self._grant else None)

    async def _measure(self) -> None:
        """Fit the demand to the engine. In a shared cache, an estimated prompt could overflow."""
        call, replica = self._call, self._model.replica
        if not (replica.engine and call.route.queued and call.dialect.generates):
            return
        capacity = self._model.queue.scheduler.capacity
        demand, counted = call.demand, False
        if capacity.shared_tokens:
            with suppress(TimeoutError):
                async with asyncio.timeout(_COUNT_SECONDS), replica.spare_connections:
                    demand, counted = await replica.engine.count_prompt(call)
        if (demand := fit(demand, capacity, counted=counted)) is not call.demand:
            self._call = replace(call, demand=demand)

    async def _admit(self, *, reports_progress: bool) -> None:
        model, call, now = self._model, self._call, time.monotonic()
        is_replay = bool(self._failures)
        isolation = model.crashes.isolation(call.body, now, is_replay=is_replay)
        if not call.route.queued:
            await model.queue.until_open()
            spare_connections = model.replica.spare_connections
            await spare_connections.acquire()
            self._spare_connections = spare_connections
            return
        ticket = Ticket(
            call.demand,
            self._arrived,
            self._deadline,
            streaming=call.streams,
            reports_progress=reports_progress,
            bulk=call.bulk,
            accepted=call.bulk or is_replay,
            isolation=isolation,
            least_answer=self._least_answer,
        )
        self._request.waited(0)  # A request that is refused at once still went to the queue.
        self._submitted, self._grant = now, model.queue.submit(ticket)
        await model.queue.until_started(self._grant)
        self._metrics.of(self._metrics.queue_wait, model.name).observe(time.monotonic() - now)

    def _release(self, *, abandoned: bool = False, replayed: bool = False) -> Usage:
        """End the attempt, if there is one, and give back its slot."""
        attempt, grant, spare_connections = self._attempt, self._grant, self._spare_connections
        self._attempt = self._grant = self._spare_connections = None
        usage = attempt.usage if attempt else Usage()
        if attempt:
            attempt.close()
        if spare_connections:
            spare_connections.release()
        if grant:
            outcome = attempt.outcome if attempt else Outcome.CANCELLED
            if outcome is Outcome.CANCELLED and abandoned:
                outcome = Outcome.ABANDONED
            elif outcome is Outcome.FINISHED:
                self._model.crashes.clear(self._call.body)
            self._request.waited((grant.started or time.monotonic()) - self._submitted)
            self._model.queue.release(grant, outcome, usage)
            if attempt and not replayed:  # The caller's tokens are those of the answer it got.
                self._request.used(usage, attempt.first_token)
        return usage

    def _prepare_retry(self, error: AttemptError) -> None:
        """Raise the caller's error if the call must not be sent again."""
        failure = error.failure
        self._failures[failure] += 1
        if failure is Failure.CRASH:
            self._request.crashed()
        if self._delivered or not may_retry(self._call.route, failure, self._failures[failure]):
            raise error.error from None
        usage = self._release(replayed=True)
        if failure is Failure.OVERFLOW:  # It first gets room to grow, and then the whole cache.
            doubled = 2 * max(usage.generated, _LEAST_ROOM)
            whole = self._model.queue.scheduler.capacity.context
            self._least_answer = doubled if self._failures[failure] == 1 else whole
        self._pause = retry_pause(failure, self._failures[failure])
        if failure is not Failure.UNSENT:
            self._metrics.replays.labels(self._model.name, failure).inc()

    async def _before_deadline(self, step: Awaitable[Result]) -> Result:
        if self._deadline is None:
            return await step
        try:
            async with asyncio.timeout(self._deadline - time.monotonic()):
                return await step
        except TimeoutError:
            if self._attempt is None:
                raise self._model.queue.scheduler.too_late() from None
            raise deadline_exceeded() from None

    def _on_tokens(self, tokens: int, seconds: float | None) -> None:
        if self._grant:
            self._model.queue.scheduler.progress(self._grant, tokens)
        if seconds is not None:
            for _ in range(tokens):  # Tokens that arrive together share the gap equally.
                self._observe_gap(seconds / tokens)
