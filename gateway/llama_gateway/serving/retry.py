"""The retry loop: wait for a slot, send the call, and after a failure continue or repeat it."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import replace
from typing import Protocol, TypeVar

from llama_gateway import sse
from llama_gateway.errors import deadline_exceeded, unavailable
from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.reservations import fit
from llama_gateway.scheduling.types import Demand, Outcome, Ticket
from llama_gateway.serving.attempt import Attempt
from llama_gateway.serving.crashes import CrashHistory, Failure, retry_pause
from llama_gateway.serving.draft import Draft
from llama_gateway.serving.prompts.recent import Prompt
from llama_gateway.serving.prompts.sharing import SharedPrompts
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
    prompts: SharedPrompts
    replica: Replica


class _SaveFirstError(Exception):
    """Stops an attempt at its first token, because the engine can save only an idle slot."""


class RetryLoop:
    def __init__(self, model: Source, call: Call, request: Request, metrics: Metrics) -> None:
        self._model = model
        self._call = call
        self._request = request
        self._metrics = metrics
        self._observe_gap = metrics.of(metrics.token_gap, model.name).observe
        self._arrived = time.monotonic()
        self._deadline = request.deadline if call.route.queued else None
        self._draft = Draft(call, on_engine=model.replica.engine is not None)
        self._failures: Counter[Failure] = Counter()  # Since the answer last grew.
        self._last_error: AttemptError | None = None
        self._prompt: Prompt | None = None
        self._restarts = model.crashes.restarts
        self._may_assemble = True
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
                        if self._last_error and self._delivered:  # It refused to continue.
                            raise self._last_error.error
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
                    if not self._delivered:
                        self._delivered = True
                        yield head
                    while part:
                        yield part
                        part = await attempt.read()
                    return
                except _SaveFirstError:
                    await self._before_deadline(self._save_slot())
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
        model, draft = self._model, self._draft
        if self._grant is None:
            if self._pause:
                await asyncio.sleep(self._pause)
            await self._admit(await self._measure(draft.call))
            await self._fill_slot()
        self._attempt = Attempt(
            model.replica, draft, self._deadline, self._on_tokens, self._on_prefill
        )
        id_slot = self._grant.id_slot if self._grant else None
        return self._attempt, await self._attempt.start(id_slot)

    async def _fill_slot(self) -> None:
        model, grant, tokens = self._model, self._grant, 0
        if grant and self._prompt:
            tokens = await model.prompts.prepare(self._prompt, self._call, grant, model.replica)
        if grant:
            model.queue.scheduler.restored(grant, tokens)

    async def _save_slot(self) -> None:
        attempt, grant, prompt, model = self._attempt, self._grant, self._prompt, self._model
        assert attempt and grant and prompt
        attempt.close()
        if self._draft.transcript:
            self._draft.transcript.prefilled(attempt.first_timings)
        await model.prompts.save(prompt, self._call, grant, attempt.replica)

    async def _measure(self, call: Call) -> Demand:
        """Fit the demand to the engine. In a shared cache, an estimated prompt could overflow."""
        replica = self._model.replica
        if not (replica.engine and call.route.queued and call.dialect.generates):
            return call.demand
        capacity = self._model.queue.scheduler.capacity
        demand, counted = call.demand, False
        if capacity.shared_tokens:
            if self._last_error:  # Only an engine that is up can count.
                await self._model.queue.until_open()
            with suppress(TimeoutError):
                async with asyncio.timeout(_COUNT_SECONDS), replica.spare_connections:
                    demand, counted = await replica.engine.count_prompt(call)
        return fit(demand, capacity, counted=counted)

    async def _admit(self, demand: Demand) -> None:
        model, call, now = self._model, self._call, time.monotonic()
        is_replay = self._last_error is not None
        isolation = model.crashes.isolation(call.body, now, is_replay=is_replay)
        if not call.route.queued:
            await model.queue.until_open()
            spare_connections = model.replica.spare_connections
            await spare_connections.acquire()
            self._spare_connections = spare_connections
            return
        if call.dialect.generates and model.replica.engine:
            self._prompt = self._prompt or model.prompts.notice(call)
            model.queue.adjust(model.prompts.capacity(model.replica))
        ticket = Ticket(
            demand,
            self._arrived,
            None if self._delivered else self._deadline,
            streaming=call.streams,
            reports_progress=call.streams or self._draft.assembly is not None,
            bulk=call.bulk,
            accepted=call.bulk or is_replay,
            isolation=isolation,
            least_answer=self._least_answer,
            caller=self._request.key or call.user,
            stored=model.prompts.stored(self._prompt, model.replica) if self._prompt else 0,
        )
        self._request.waited(0)  # A request that is refused at once still went to the queue.
        self._submitted, self._grant = now, model.queue.submit(ticket)
        await model.queue.until_started(self._grant)
        self._metrics.of(self._metrics.queue_wait, model.name).observe(time.monotonic() - now)

    def _release(self, *, abandoned: bool = False, replayed: bool = False) -> Usage:
        """End the attempt, if there is one, and give back its slot."""
        attempt, grant, spare_connections = self._attempt, self._grant, self._spare_connections
        self._attempt = self._grant = self._spare_connections = None
        earlier = attempt.earlier_tokens if attempt else 0
        usage = attempt.usage if attempt else Usage()
        if attempt:
            attempt.close()
        if self._prompt:
            self._model.prompts.finish(self._prompt)
        if spare_connections:
            spare_connections.release()
        if grant:
            outcome = attempt.outcome if attempt else Outcome.CANCELLED
            if outcome is Outcome.CANCELLED and abandoned:
                outcome = Outcome.ABANDONED
            elif outcome is Outcome.FINISHED:
                self._model.crashes.clear(self._call.body)
            self._request.waited((grant.started or time.monotonic()) - self._submitted)
            own = replace(usage, generated=usage.generated - earlier) if earlier else usage
            self._model.queue.release(grant, outcome, own)
            if attempt:  # The caller's tokens are those of the answer that it got.
                self._request.used(Usage() if replayed else usage, attempt.first_token)
        return usage

    def _prepare_retry(self, error: AttemptError) -> None:
        """Continue the answer if that is possible, else begin it again, else raise."""
        failure, call, crashes = error.failure, self._call, self._model.crashes
        if self._draft.has_grown:
            self._failures.clear()
            crashes.progressed(call.body)
        if self._restarts != crashes.restarts:  # A process that has died refuses connections.
            self._restarts, self._failures[Failure.UNSENT] = crashes.restarts, 0
        self._failures[failure] += 1
        self._last_error = error
        if failure is Failure.CRASH:
            self._request.crashed()
        if not crashes.may_retry(call.route, call.body, failure, self._failures[failure]):
            raise error.error from None
        features = self._model.replica.features
        if failure is Failure.INEXACT or not self._draft.resume(features):
            if self._delivered:
                raise error.error from None
            self._may_assemble &= failure is not Failure.INEXACT
            self._draft = Draft(call, on_engine=features.llama, may_assemble=self._may_assemble)
        usage = self._release(replayed=True)
        if failure in (Failure.OVERFLOW, Failure.PAUSED):
            # It first gets room to grow, and then the whole cache.
            doubled = 2 * max(usage.generated, _LEAST_ROOM)
            whole = self._model.queue.scheduler.capacity.context
            self._least_answer = doubled if self._failures[failure] == 1 else whole
        self._pause = retry_pause(failure, self._failures[failure])
        if failure is not Failure.UNSENT:
            self._metrics.replays.labels(self._model.name, failure).inc()

    async def _before_deadline(self, step: Awaitable[Result]) -> Result:
        if self._deadline is None or self._delivered:
            return await step
        try:
            async with asyncio.timeout(self._deadline - time.monotonic()):
                return await step
        except TimeoutError:
            if self._attempt is None:
                raise self._model.queue.scheduler.too_late() from None
            raise deadline_exceeded() from None

    def _on_prefill(self, cached: float, done: float) -> None:
        if self._grant:
            self._model.queue.scheduler.prefilled(self._grant, cached, done)

    def _on_tokens(self, tokens: int, seconds: float | None) -> None:
        model, attempt, grant = self._model, self._attempt, self._grant
        if seconds is not None:
            for _ in range(tokens):  # Tokens that arrive together share the gap equally.
                self._observe_gap(seconds / tokens)
        elif attempt and (prompt := self._prompt):
            save_first = model.prompts.prefilled(prompt, attempt.first_timings, attempt.replica)
            if save_first:
                raise _SaveFirstError
        if grant and not model.queue.scheduler.progress(grant, tokens):
            message = (
                "This answer has outgrown its part of the shared context, and cannot be paused. "
                "Set max_tokens, which reserves room for it, and send the request again."
            )
            raise AttemptError(Failure.PAUSED, unavailable("context_full", message))
