"""A call's place in its model: a slot with its prompt restored, or else a spare connection."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Protocol

from llama_gateway.calls.queue import Queue
from llama_gateway.calls.request import Request
from llama_gateway.replicas.crashes import CrashHistory
from llama_gateway.replicas.prompts.recent import Prompt
from llama_gateway.replicas.prompts.sharing import SharedPrompts
from llama_gateway.replicas.replica import Replica
from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.reservations import fit
from llama_gateway.scheduling.types import Demand, Outcome
from llama_gateway.telemetry.metrics import Metrics, observe
from llama_gateway.telemetry.progress import Progress
from llama_gateway.telemetry.request_log import Phase
from llama_gateway.wire.dialect import Document
from llama_gateway.wire.types import Call
from llama_gateway.wire.usage import Usage, count
from llama_supervisor.sizing.types import Adapter

_COUNT_SECONDS = 3
# Counting a prompt takes two requests. So if a generous estimate is within this share of a shared
# cache, that is reserved instead, until the first token brings the engine's count.
_UNCOUNTED_SHARE = 1 / 16
_LEAST_ROOM = 512  # After an overflow, this many tokens are reserved for the answer at least.


class CalledModel(Protocol):
    """What a call needs of its model."""

    name: str
    queue: Queue
    crashes: CrashHistory
    prompts: SharedPrompts
    adapters: Sequence[Adapter]

    @property
    def replica(self) -> Replica:
        """It speaks for the model's features. A call goes where it is admitted."""


class Admission:
    """It is acquired and released once for each attempt."""

    def __init__(self, model: CalledModel, call: Call, request: Request, metrics: Metrics) -> None:
        self.grant: Grant | None = None
        self.replica = model.replica  # Where the call is admitted, or was last.
        self.members: Document = {}  # The fields that put the call into its slot.
        self._model = model
        self._call = self._rest = call
        self._request = request
        self._metrics = metrics
        self._arrived = self._submitted = time.monotonic()
        self._demand = call.demand
        self._prompt: Prompt | None = None
        self._least_answer = 0
        self._is_borrowing = False
        self._spare_connections: asyncio.Semaphore | None = None

    async def acquire(
        self, rest: Call, deadline: float | None, *, is_replay: bool, assembles: bool
    ) -> None:
        """`rest` is the call itself, or the one that continues its answer."""
        model, call, self._rest, self.members = self._model, self._call, rest, {}
        isolation = model.crashes.isolation(call.body, time.monotonic(), is_replay=is_replay)
        if not call.route.queued:
            self.replica, self._is_borrowing = await model.queue.borrow(self, call.template), True
            spare_connections = self.replica.spare_connections
            await spare_connections.acquire()
            self._spare_connections = spare_connections
            return
        caller, reports_progress = self._request.key or call.user, call.streams or assembles
        self._request.waited(0)  # A request that is refused at once still went to the queue.
        if call.dialect.generates and model.replica.engine and self._prompt is None:
            if not (call.bulk or is_replay):  # Counting its tokens would be wasted.
                model.queue.scheduler.check_room(caller)
            self._demand = await self._measure(reports_progress=reports_progress)
            self._prompt = model.prompts.notice(call)
        for replica in filter(_keeps_prompts, model.queue.open_replicas):
            model.prompts.privacy(replica).notice(call.demand.scope)
            model.queue.adjust(replica, model.prompts.capacity(replica))
        demand = self._demand
        if tokens := rest.earlier_tokens:  # They have become part of the prompt.
            demand = replace(demand, prompt=demand.prompt + tokens, limit=rest.demand.limit)
        grant = Grant(
            demand,
            self._arrived,
            deadline,
            streaming=call.streams,
            reports_progress=reports_progress,
            bulk=call.bulk,
            accepted=call.bulk or is_replay,
            isolation=isolation,
            interrupted=is_replay and self._request.record.crashes > 0,
            culprit_of=model.crashes.culprit_of(call.body),
            least_answer=self._least_answer,
            caller=caller,
            needs=self._needs(rest),
            stored=model.prompts.stored(call, model.replica) if self._prompt else 0,
        )
        self._submitted = time.monotonic()
        model.queue.submit(grant)
        self.grant = grant
        self.replica = await model.queue.until_started(grant)
        waited = time.monotonic() - self._submitted
        observe(self._metrics.of(self._metrics.queue_wait, model.name), waited)
        tokens, is_own = 0, False
        if self._prompt:
            vacate = model.queue.scheduler.running[grant].slots.vacate
            tokens, is_own = await model.prompts.prepare(
                self._prompt, call, grant, self.replica, vacate
            )
        await self._enter_slot(grant, tokens, is_own=is_own)

    def progress(self) -> Progress | None:
        if (grant := self.grant) is None:
            return None
        starts: list[tuple[Phase, float]] = [("queue", self._submitted)]
        if grant.started is None:
            return Progress(starts, self._submitted)
        starts.append(("prefill", grant.started))
        if grant.first_token:
            starts.append(("decode", grant.first_token))
        latest = starts[-1][1] if grant.reports_progress else None
        return Progress(starts, latest, replica=self.replica.plan.index)

    def on_prefill(self, cached: float, done: float) -> None:
        if self.grant:
            self._model.queue.scheduler.prefilled(self.grant, cached, done)

    def on_first_token(self, timings: Document, replica: Replica) -> bool:
        """Say whether the slot should be saved before the answer goes on."""
        model, prompt, grant = self._model, self._prompt, self.grant
        if prompt is None or grant is None:
            return False
        tokens = count(timings, "cache_n") + count(timings, "prompt_n")
        if replica.engine and grant.demand.margin and tokens > grant.most_prompt:
            replica.engine.distrust_estimates()
        model.queue.scheduler.count(grant, tokens)
        # A request that has named no slot could take this one while it is idle.
        is_safe = not model.queue.scheduler.running[grant].slots.needs_check
        if model.prompts.prefilled(prompt, self._call, grant, timings, replica) and is_safe:
            return True
        model.prompts.finish(prompt)
        return False

    def on_tokens(self, tokens: int) -> bool:
        """False means that the answer has no room to grow in a shared cache."""
        return self.grant is None or self._model.queue.scheduler.progress(self.grant, tokens)

    async def save_slot(self, replica: Replica) -> None:
        prompts, grant = self._model.prompts, self.grant
        assert self._prompt and grant and grant.id_slot is not None
        self._model.queue.scheduler.stopped(grant)
        await prompts.save(self._call.demand, self._call, grant.id_slot, replica)
        prompts.finish(self._prompt)
        await self._enter_slot(grant, grant.demand.prompt, is_own=True)

    def overflowed(self, generated: int, *, again: bool) -> None:
        """Reserve more next time: first room to grow, and then the whole cache."""
        whole = self.replica.capacity.context
        self._least_answer = whole if again else max(2 * generated, _LEAST_ROOM)

    def release(self, outcome: Outcome, usage: Usage) -> None:
        grant, spare_connections = self.grant, self._spare_connections
        self.grant = self._spare_connections = None
        if spare_connections:
            spare_connections.release()
        if self._is_borrowing:
            self._is_borrowing = False
            self._model.queue.give_back(self.replica, self)
        if self._prompt:
            self._model.prompts.finish(self._prompt)
        if grant:
            # An answer that the gateway has ended itself still runs in its slot for a moment.
            is_idle = outcome is Outcome.FINISHED and not self._request.is_answered
            if is_idle and grant.id_slot is not None:
                privacy, context = (
                    self._model.prompts.privacy(self.replica),
                    self.replica.features.context,
                )
                privacy.finished(grant.id_slot, usage.generated, context)
            self._account(grant, usage)
            self._model.queue.release(grant, outcome, usage)
            if (plan := self.replica.plan.engine) and plan.shared_cache and plan.saves_prompts:
                empty = partial(self._model.prompts.empty, self._call, self.replica)
                self._model.queue.sweep(self.replica, empty)

    async def _enter_slot(self, grant: Grant, cached: int, *, is_own: bool) -> None:
        replica, call, slot = self.replica, self._rest, grant.id_slot
        self.members = {} if slot is None else {"id_slot": slot}
        if (plan := replica.plan.engine) and plan.generates:
            privacy = self._model.prompts.privacy(replica)
            may = await privacy.may_use_cache(replica, call, slot, is_own=is_own)
            if call.dialect.extensible and (plan.caches_if_asked or not may):
                wanted = (call.document or {}).get("cache_prompt") is not False
                self.members["cache_prompt"] = may and wanted
            cached *= may
        self._model.queue.scheduler.restored(grant, cached)

    def _needs(self, rest: Call) -> tuple[Callable[[Replica], bool], ...]:
        """Replicas can differ, above all while a reload replaces them one at a time."""
        call, demand, needs = self._call, self._demand, []
        if rest is not call:
            version = self.replica.version_for(call.adapters.name)
            needs.append(lambda replica: replica.version_for(call.adapters.name) == version)
        if name := call.adapters.name:
            needs.append(lambda replica: any(each.name == name for each in replica.adapters))
            # An outdated replica may hold other weights under this name, even a deleted adapter's.
            declared = {each for each in self._model.adapters if each.name == name}
            needs.append(lambda replica: declared.issubset(replica.adapters))
        if fitted := call.template:
            needs.append(lambda replica: fitted.has_source_of(replica.features.template))
        if demand.own_slot is not None:
            needs.append(lambda replica: replica.plan.index == 0)
        tokens = (demand.prompt * demand.choices) // demand.slots + (demand.limit or 0)
        return (*needs, lambda replica: replica.features.context >= tokens)

    def _account(self, grant: Grant, usage: Usage) -> None:
        """Tell the request how its time was divided between queue, prefill and decode."""
        request, now = self._request, time.monotonic()
        started = grant.started or now
        request.waited(started - self._submitted)
        request.spent("queue", self._submitted, started)
        if grant.started:
            # An answer that came whole shows no first token, but the engine has timed its decode.
            first_token = grant.first_token or max(started, now - (usage.generation_seconds or 0))
            request.spent("prefill", started, first_token)
            if first_token < now:
                request.spent("decode", first_token, now)

    async def _measure(self, *, reports_progress: bool) -> Demand:
        """Fit the demand to the engine. In a shared cache, an estimated prompt could overflow."""
        replicas = self._model.queue.open_replicas or [self._model.replica]
        replica = max(replicas, key=lambda each: each.features.context)
        capacity = replica.capacity
        demand, counted = self._call.demand, False
        if capacity.shared_tokens and replica.engine:
            gets_count = reports_progress and demand.slots == 1
            most = replica.engine.most_tokens(self._call)
            if gets_count and most and most <= capacity.shared_tokens * _UNCOUNTED_SHARE:
                demand = replace(demand, margin=most - demand.prompt)
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_COUNT_SECONDS), replica.spare_connections:
                        demand, counted = await replica.engine.count_prompt(self._call)
        return fit(demand, capacity, counted=counted)


def _keeps_prompts(replica: Replica) -> bool:
    return replica.plan.engine is not None and replica.plan.engine.generates
