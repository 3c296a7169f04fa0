"""Admit a call, send it, and send it again where the caller need never know."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from llama_gateway.errors import GatewayError
from llama_gateway.proxy.admission.demand import Demand, check_length, demand_of, fit
from llama_gateway.proxy.admission.ticket import Ticket
from llama_gateway.proxy.attempt import Attempt, RetryableError
from llama_gateway.proxy.backend import Backend
from llama_gateway.proxy.buffers import Allowance
from llama_gateway.proxy.lease import Lease
from llama_gateway.proxy.reassembly import can_reassemble
from llama_gateway.proxy.relay import Relay
from llama_gateway.proxy.router import Router
from llama_gateway.proxy.routes import GENERATIVE, Route
from llama_gateway.proxy.types import Call, Features, Reply
from llama_gateway.telemetry.exchange import Exchange
from llama_gateway.telemetry.metrics import Metrics

# How often a call is sent again, by why it failed.
_RETRIES = {"unsent": 3, "crash": 1, "broken": 1, "overflow": 3, "inexact": 1}
_COUNT_SECONDS = 3


class CallerPipeline:
    """The pipeline as one caller's request sees it. Implements `types.Pipeline`."""

    def __init__(
        self,
        router: Router,
        metrics: Metrics,
        exchange: Exchange,
        relay: Relay,
        allowance: Allowance,
        *,
        authorized: bool,
    ) -> None:
        self.route = router.route
        self.reserve = allowance.reserve
        self._router = router
        self._metrics = metrics
        self._exchange = exchange
        self._relay = relay
        self._allowance = allowance
        self._authorized = authorized

    def features(self, route: Route) -> Features:
        return self._router.backends[route.backend].features

    def check_room(self, route: Route) -> None:
        self._router.backends[route.backend].queue.check_room()

    async def fetch(self, call: Call) -> Reply:
        async with self.open(call) as reply:
            if reply.chunks:
                reply.body = b"".join([chunk async for chunk in reply.chunks])
                reply.chunks = None
            return reply

    @asynccontextmanager
    async def open(self, call: Call) -> AsyncIterator[Reply]:
        backend = self._router.backends[call.route.backend]
        self._address(call, backend)
        lease = Lease(backend, call, self._ticket(call, backend), self._metrics, self._exchange)
        held = 0
        try:
            reply = await self._answer(lease)
            if reply.chunks is None:
                # A slow reader of a whole answer holds memory, not a slot. Others need not wait
                # for the bookkeeping.
                asyncio.get_running_loop().call_soon(lease.end)
                self._allowance.count(held := len(reply.body))
            yield reply
        except asyncio.CancelledError:
            lease.end(cancelled=True)
            raise
        finally:
            lease.end()
            self._allowance.count(-held)

    def _address(self, call: Call, backend: Backend) -> None:
        exchange, headers = self._exchange, call.headers
        if exchange.backend == "none":
            exchange.backend = backend.name
            if exchange.route == "/invocations":
                exchange.route = call.route.path
        if not call.bulk:
            self._relay.api = call.route.api
        # The caller's key is for the gateway. Each backend gets its own, or none.
        if backend.engine is None or backend.upstream.credentials:
            headers.popall("Authorization", None)
            headers.popall("X-Api-Key", None)
        if self._authorized:
            headers.update(backend.upstream.credentials)
        if call.route.queued:
            headers.popall("Accept-Encoding", None)  # the answer has to be read

    def _ticket(self, call: Call, backend: Backend) -> Ticket:
        queued, document = call.route.queued, call.document
        demand = demand_of(call.route.api, document) if queued and backend.engine else Demand()
        if backend.engine and call.route.api in GENERATIVE:
            check_length(
                "The prompt", demand.chars // demand.slots, backend.engine.features.context
            )
        return Ticket(
            demand,
            arrived=time.monotonic(),
            deadline=self._exchange.deadline if queued else None,
            streaming=document is not None and document.get("stream") is True,
            bulk=call.bulk,
            accepted=call.bulk,
            body=call.body,
        )

    async def _answer(self, lease: Lease) -> Reply:
        ticket = lease.ticket
        if ticket.deadline is None:
            return await self._try_until_answered(lease)
        try:
            async with asyncio.timeout(ticket.deadline - time.monotonic()):
                return await self._try_until_answered(lease)
        except TimeoutError:
            if ticket.started is None:
                raise lease.backend.queue.too_late() from None
            raise GatewayError(
                504,
                "deadline_exceeded",
                "The answer was not ready by its deadline. Stream it, ask for fewer tokens, or "
                "allow longer (the timeout= custom attribute, or LLAMA_GATEWAY_DEADLINE).",
            ) from None

    async def _try_until_answered(self, lease: Lease) -> Reply:
        backend, call, ticket = lease.backend, lease.call, lease.ticket
        reassemble = backend.engine is not None and can_reassemble(call)
        passes_comments = not (self._exchange.invocation or call.bulk)
        on_gap = self._metrics.of(self._metrics.token_gap, backend.name).observe
        if backend.engine and call.route.queued and call.route.api in GENERATIVE:
            capacity, counted = backend.queue.capacity, False
            if capacity.shared_tokens:  # where an estimate could overflow the cache
                with suppress(TimeoutError):
                    async with asyncio.timeout(_COUNT_SECONDS), backend.side_calls:
                        counted = await backend.engine.count_prompt(call, ticket.demand)
            ticket.demand = fit(ticket.demand, capacity.slots, capacity.context, counted=counted)
        failures: Counter[str] = Counter()
        while True:
            await lease.begin()
            keep_alive = self._relay.keep_alive if passes_comments else None
            lease.attempt = Attempt(backend, call, ticket, on_gap, keep_alive)
            try:
                return await lease.attempt.start(reassemble=reassemble)
            except RetryableError as failure:
                reason = failure.reason
                failures[reason] += 1
                self._exchange.crashes += reason == "crash"
                safe = call.route.replayable or reason == "unsent"
                if not safe or failures[reason] > _RETRIES[reason]:
                    raise failure.error from None
            if reason == "overflow":  # first with room to grow, then with the cache to itself
                doubled = 2 * max(ticket.usage.generated, ticket.least_answer, 256)
                whole = backend.queue.capacity.context
                ticket.least_answer = doubled if failures[reason] == 1 else whole
            reassemble = reassemble and reason != "inexact"
            lease.end(replayed=True)
            if reason == "unsent":  # a full backlog, or a death that we have yet to hear of
                await asyncio.sleep(0.1 * failures[reason] ** 2)
            else:
                self._metrics.replays.labels(backend.name, reason).inc()
