"""The retry loop: wait for a slot, send the call, and after a failure continue or repeat it."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from dataclasses import replace
from typing import TypeVar

from llama_gateway.calls.admission import Admission, CalledModel
from llama_gateway.calls.continuation import check_seam, continuation, members_for
from llama_gateway.calls.request import Request
from llama_gateway.calls.stream import EventReader, SaveFirstError
from llama_gateway.errors import deadline_exceeded, forget_frames
from llama_gateway.replicas.attempt import Attempt, AttemptError
from llama_gateway.replicas.crashes import Failure, may_retry, retry_pause
from llama_gateway.replicas.replica import Replica
from llama_gateway.scheduling.types import Outcome
from llama_gateway.telemetry.metrics import Metrics
from llama_gateway.telemetry.progress import Progress
from llama_gateway.wire import sse
from llama_gateway.wire.dialect import Assembly, Document, Transcript
from llama_gateway.wire.types import Call, Events, Head, KeepAlive, Outlet, Reply
from llama_gateway.wire.usage import Usage

Result = TypeVar("Result")

_KEEP_ALIVE_SECONDS = 15.0


class RetryLoop:
    def __init__(self, model: CalledModel, call: Call, request: Request, metrics: Metrics) -> None:
        self._model = model
        self._call = call
        self._request = request
        self._metrics = metrics
        self._deadline = request.deadline if call.route.queued else None
        self._admission = Admission(model, call, request, metrics)
        self._begin_answer(may_assemble=not model.replica.features.verbose)
        self._attempt: Attempt | None = None
        self._reader: EventReader | None = None  # An attempt has one if its answer is events.
        self._outlet: Outlet | None = None
        self._failures: Counter[Failure] = Counter()  # Since the answer last grew.
        self._last_error: AttemptError | None = None
        self._restarts = model.crashes.restarts
        self._writer = model.replica  # The one that wrote the partial answer.
        self._delivered = False  # The caller has part of the answer.
        self._may_continue = True  # No engine has refused to.
        self._held = 0  # The bytes that this loop has added to the request's memory.
        if request.trace and call.route.queued:
            features = model.replica.features
            request.trace.called(call.route, call.document, features.model, llama=features.llama)

    async def events(self) -> Events:
        self._request.calls.add(self._progress)
        try:
            while True:
                try:
                    starting: Awaitable[Reply | Head] = self._before_deadline(self._start())
                    if self._delivered:
                        starting = asyncio.ensure_future(starting)
                        async with aclosing(_keep_alive_during(starting)) as comments:
                            async for comment in comments:
                                yield comment
                    head = await starting
                    if isinstance(head, Reply):
                        # A slow reader of a whole answer holds memory, but no slot. The slot is
                        # released just after the write, so that the caller does not wait for it.
                        asyncio.get_running_loop().call_soon(self._release)
                        self._hold(len(head.body))
                        yield head
                        return
                    read = self._reader.read if self._reader else self._read_media
                    part = await self._before_deadline(read())
                    while part and self._reader and not sse.has_data(part):
                        yield part if self._delivered else KeepAlive(head, part)
                        part = await self._before_deadline(read())
                    if not self._delivered:
                        self._delivered, self._deadline = True, None
                        head.bypass = self._bypass_to
                        yield head
                    while part:
                        yield part
                        part = await read()
                    return
                except SaveFirstError:
                    await self._before_deadline(self._save_slot())
                except AttemptError as error:
                    self._prepare_retry(error)
        except asyncio.CancelledError:
            self._release(abandoned=not (self._delivered or self._call.bulk))
            raise
        finally:
            self._request.calls.discard(self._progress)
            self._release()
            self._hold(0)

    def _bypass_to(self, outlet: Outlet) -> None:
        self._outlet = outlet
        if self._reader:
            self._reader.outlet = outlet

    def _progress(self) -> Progress | None:
        progress, attempt, reader = self._admission.progress(), self._attempt, self._reader
        if not (progress and attempt and reader):
            return progress
        usage = reader.usage
        return replace(
            progress,
            latest=reader.last_output or progress.latest,
            prompt_tokens=usage.prompt,
            cached_tokens=usage.cached,
            generated_tokens=usage.generated,
            waits_for_caller=self._delivered and not (attempt.waits_for_backend or attempt.ended),
        )

    def _begin_answer(self, *, may_assemble: bool) -> None:
        """The transcript keeps the partial answer, and the assembly makes a whole one of it."""
        call = self._rest = self._call  # `_rest` is what the next attempt sends.
        self._assembly: Assembly | None = None
        self._transcript: Transcript | None = None
        if self._model.replica.engine and call.route.queued and call.document is not None:
            self._assembly = call.dialect.assemble(call.document) if may_assemble else None
            if (self._assembly or call.streams) and call.demand.slots == 1:
                self._transcript = call.dialect.transcribe(call.document)

    async def _start(self) -> Reply | Head:
        admission, error = self._admission, self._last_error
        if admission.grant is None:  # After its slot was saved, it still has its grant.
            if error:
                await asyncio.sleep(retry_pause(error.failure, self._failures[error.failure]))
            await admission.acquire(
                self._rest, self._deadline, is_replay=bool(error), assembles=bool(self._assembly)
            )
        replica = admission.replica
        mends: Document | None = {}
        if error and self._transcript and self._rest is not self._call:
            if not self._has_same_version(replica):
                self._begin_again(error)  # Another model must not finish this one's answer.
            elif (mends := await check_seam(self._rest, self._transcript, replica)) is None:
                self._may_continue = False
                self._begin_again(error)
        self._writer = replica
        head = await self._send(replica, admission.members | (mends or {}))
        is_refusal = isinstance(head, Reply) and head.status != 200
        if error and is_refusal and (self._delivered or self._rest is not self._call):
            self._may_continue = False
            self._begin_again(error)
            self._release(replayed=True)
            return await self._start()
        return head

    async def _send(self, replica: Replica, members: Document) -> Reply | Head:
        transcript, assembly = self._transcript, self._assembly
        members = members_for(self._rest, replica, transcript, assembly) | members
        self._attempt, self._reader = (attempt := replica.begin(self._rest)), None
        head = await attempt.start(members)
        if isinstance(head, Reply):
            # Metadata is served even while inference is stuck.
            if attempt.complete or not replica.is_busy:
                replica.watchdog.progressed()
        elif head.error_event:
            gaps = self._metrics.gap_observer(self._model.name)
            self._reader = EventReader(
                attempt, replica, self._admission, transcript, assembly, gaps
            )
            self._reader.outlet = self._outlet
            if assembly:
                return await self._reader.assemble(head, self._deadline)
        return head

    async def _read_media(self) -> bytes:
        assert self._attempt is not None
        part = await self._attempt.read()
        self._attempt.complete = not part
        if self._call.route.queued:
            self._writer.watchdog.progressed()
        return part

    def _has_same_version(self, replica: Replica) -> bool:
        adapter = self._call.adapters.name
        return replica.version_for(adapter) == self._writer.version_for(adapter)

    async def _save_slot(self) -> None:
        assert self._attempt and self._reader
        self._writer.end(self._attempt)
        if self._transcript:
            self._transcript.prefilled(self._reader.first_timings)
        await self._admission.save_slot(self._writer)

    def _release(self, *, abandoned: bool = False, replayed: bool = False) -> Usage:
        """End the attempt, if there is one, and give back its slot. Returns what it used."""
        attempt, self._attempt = self._attempt, None
        outcome, usage = Outcome.CANCELLED, Usage()
        if attempt:
            self._writer.end(attempt)
            outcome = Outcome.FINISHED if self._request.is_answered else attempt.outcome
            usage = self._reader.usage if self._reader else attempt.usage
            if self._call.route.queued:  # The caller's tokens are those of the answer that it got.
                self._request.used(Usage() if replayed else usage, attempt.first_token)
            if attempt.call.earlier_tokens:
                usage = replace(usage, generated=usage.generated - attempt.call.earlier_tokens)
        if outcome is Outcome.FINISHED:
            self._model.crashes.clear(self._call.body)
        elif outcome is Outcome.CANCELLED and abandoned:
            outcome = Outcome.ABANDONED
        self._admission.release(outcome, usage)
        return usage

    def _prepare_retry(self, error: AttemptError) -> None:
        """Continue the answer if that is possible, else begin it again, else raise."""
        failure, call, crashes = error.failure, self._call, self._model.crashes
        transcript, features = self._transcript, self._model.replica.features
        may_continue = self._may_continue and failure is not Failure.INEXACT
        loses_call = bool(transcript and transcript.holds_call)
        rest = continuation(call, transcript, features) if transcript and may_continue else None
        if rest and rest.earlier_tokens > self._rest.earlier_tokens:
            self._failures.clear()  # Only text that is kept counts as progress.
            crashes.progressed(call.body)
        if self._restarts != crashes.restarts:  # A process that has died refuses connections.
            self._restarts, self._failures[Failure.UNSENT] = crashes.restarts, 0
        self._failures[failure] += 1
        forget_frames(error)
        self._last_error = error
        if failure.label is Failure.CRASH:
            self._request.crashed()
        if not may_retry(call.route, failure, self._failures[failure]):
            raise error.error.copy() from None
        if rest:
            self._rest = rest
        else:
            self._begin_again(error)
        self._hold(0 if self._rest is call else len(self._rest.body))
        usage = self._release(replayed=True)
        starts_over = failure is Failure.PAUSED and (loses_call or not self._rest.earlier_tokens)
        if failure is Failure.OVERFLOW or starts_over:
            self._admission.overflowed(usage.generated, again=self._failures[failure] > 1)
        if failure is not Failure.UNSENT:
            self._metrics.replays.labels(self._model.name, failure.label).inc()

    def _hold(self, size: int) -> None:
        if size != self._held:
            self._request.memory.count(size - self._held)
            self._held = size

    def _begin_again(self, error: AttemptError) -> None:
        if self._delivered:
            raise error.error.copy() from None
        self._begin_answer(
            may_assemble=self._assembly is not None and error.failure is not Failure.INEXACT
        )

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


async def _keep_alive_during(task: asyncio.Future[Result]) -> AsyncGenerator[bytes, None]:
    """A large model restarts for minutes, and proxies close a stream that is silent for long."""
    try:
        while not (await asyncio.wait([task], timeout=_KEEP_ALIVE_SECONDS))[0]:
            yield b":\n\n"
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
