"""What a running llama-server tells of itself: features, token counts and series."""

import asyncio
import time
from typing import Any

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families

from llama_gateway.proxy.admission.demand import MEDIA_TOKENS, Demand
from llama_gateway.proxy.admission.queue import Capacity, Queue
from llama_gateway.proxy.routes import Api
from llama_gateway.proxy.types import Call, Features
from llama_gateway.proxy.upstream import Upstream
from llama_supervisor.plan.types import EnginePlan

_TEMPLATE_TOKENS = 128  # an allowance for what a template adds, where we cannot apply it
_BUSY_POLL_SECONDS = 2  # any faster, and the engine never notices that a caller has left
_IDLE_WAIT_SECONDS = 0.2


class Engine:
    def __init__(self, plan: EnginePlan, upstream: Upstream, queue: Queue) -> None:
        self.plan = plan
        self.features = Features(slots=1, llama=True)
        self.build = ""
        self.allows_any_origin = False
        self.listing: dict[str, Any] = {}  # its /v1/models
        self.series: list[Metric] = []
        self.cache_usage: float | None = None
        self.stale = True  # it has worked since `series` was read
        self._upstream = upstream
        self._queue = queue
        self._poll: asyncio.Task[None] | None = None
        self._polled = 0.0

    async def learn(self) -> bool:
        props = await self._upstream.ask_json("/props")
        if not isinstance(props, dict):
            return False
        self.listing = await self._upstream.ask_json("/v1/models") or {}
        self.allows_any_origin = await self._reflects_origin()
        caps = dict(props.get("chat_template_caps") or {})
        if props.get("chat_template_tool_use"):  # a second template, used when there are tools
            caps |= {"supports_tools": True, "supports_tool_calls": True}
        modalities = props.get("modalities") or {}
        self.build = props.get("build_info", "")
        self.features = Features(
            slots=props.get("total_slots", 1),
            llama=True,
            model=props.get("model_alias", ""),
            context=props.get("default_generation_settings", {}).get("n_ctx", 0),
            vision=bool(modalities.get("vision")),
            audio=bool(modalities.get("audio")),
            template_caps=caps,
        )
        self.stale = True
        self.poll()
        return True

    @property
    def capacity(self) -> Capacity:
        slots, context = self.features.slots, self.features.context
        if not self.plan.generates:
            # These end in one batch, so keep the next batch waiting inside the engine.
            return Capacity(max(slots, min(2 * slots, self.plan.connections - 4)), context)
        shared = self.plan.cache_tokens or context if self.plan.shared_cache else None
        return Capacity(slots, context, shared if slots > 1 else None, self.plan.places_requests)

    async def count_prompt(self, call: Call, demand: Demand) -> bool:
        """Replace the estimate with the engine's count. Returns whether it is now exact."""
        text, extra = demand.text, _TEMPLATE_TOKENS + demand.media * MEDIA_TOKENS
        if not text:
            return False
        if call.route.api is Api.CHAT and not demand.media:
            rendered = await self._upstream.ask_json("/apply-template", call.document)
            if rendered:
                text, extra = rendered["prompt"], 0
        elif call.route.api in (Api.COMPLETION, Api.NATIVE) and not demand.media:
            extra = 0
        counted = await self._upstream.ask_json("/tokenize", {"content": text, "add_special": True})
        if counted:
            demand.prompt = len(counted["tokens"]) + extra
        return bool(counted) and not extra and call.route.path != "/infill"

    async def exercise(self) -> None:
        """The smallest inference, which shows whether any request at all would crash it."""
        path = "/completion" if self.plan.generates else "/v1/embeddings"
        await self._upstream.ask(path, {"prompt": "Hi", "n_predict": 1, "input": "Hi"}, 60)

    def poll(self) -> asyncio.Task[None] | None:
        """Start reading the engine's series in the background, if they may have changed."""
        busy = bool(self._queue.running)
        due = time.monotonic() - self._polled > _BUSY_POLL_SECONDS if busy else self.stale
        if due and (self._poll is None or self._poll.done()):
            self.stale, self._polled = busy, time.monotonic()
            self._poll = asyncio.create_task(self._read_series())
        return self._poll

    async def freshen(self) -> None:
        """For a scrape, which may wait a moment for an idle engine but never for a busy one."""
        poll = self.poll()
        if poll and not poll.done() and not self._queue.running:
            await asyncio.wait([poll], timeout=_IDLE_WAIT_SECONDS)

    def close(self) -> None:
        if self._poll:
            self._poll.cancel()

    async def _reflects_origin(self) -> bool:
        origin = "https://origin.invalid"
        try:
            async with asyncio.timeout(5):
                response = await self._upstream.send("GET", "/health", {"Origin": origin}, [])
        except OSError:
            return False
        response.close()
        return response.headers.get("Access-Control-Allow-Origin") in (origin, "*")

    async def _read_series(self) -> None:
        props = await self._upstream.ask_json("/props")
        if not props or props.get("is_sleeping"):  # the other two routes would wake it
            return
        if page := await self._upstream.ask("/metrics", seconds=60):
            self.series = list(text_string_to_metric_families(page.decode(errors="replace")))
        slots = await self._upstream.ask_json("/slots", seconds=60) or []
        # Only newer engines say how full a slot is.
        if any("n_prompt_tokens" in slot for slot in slots):
            held = sum(slot["n_prompt_tokens"] for slot in slots if slot["is_processing"])
            total = self.capacity.shared_tokens or sum(slot["n_ctx"] for slot in slots)
            self.cache_usage = min(1.0, held / total)
