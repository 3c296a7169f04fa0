"""What a running llama-server tells of itself: its features, token counts and metrics."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from llama_gateway.replicas.template import (
    added_bytes,
    chat_preamble,
    check_template,
    continues_unasked,
    continues_when_asked,
    identify,
)
from llama_gateway.scheduling.types import Capacity, Demand
from llama_gateway.telemetry.engine_series import EngineSeries
from llama_gateway.wire.projector import image_tokens_of
from llama_gateway.wire.types import Call, Features
from llama_gateway.wire.upstream import Upstream
from llama_supervisor.models.segments import has_twins
from llama_supervisor.sizing.types import EnginePlan

_TEMPLATE_TOKENS = 128  # This allows for what a chat template adds, where we cannot apply it.
# A template may write text of any length for these members.
_EXPANDED = ("tools", "documents", "chat_template_kwargs", "reasoning_effort")
_BUSY_POLL_SECONDS = 2  # Polled any faster, the engine never notices that a caller has left.
_BEFORE_SLEEP_SECONDS = 0.3  # An engine can fall asleep after one idle second.
_SOFTMAX_RERANKERS = ("qwen3", "qwen3vl")
_LIMIT_FLAGS = ("--predict", "--n-predict")
_VERBOSE_FLAGS = ("--verbose", "--log-verbose")
_LEVEL_FLAGS = ("--verbosity", "--log-verbosity")


class Engine:
    def __init__(self, plan: EnginePlan, upstream: Upstream, is_busy: Callable[[], bool]) -> None:
        self.plan = plan
        self.features = Features(
            1, llama=True, generates=plan.generates, embeds=plan.embeds, reranks=plan.reranks
        )
        self.build = ""
        self.listing: dict[str, Any] = {}  # This is its answer to /v1/models.
        self.series = EngineSeries()
        self._added_bytes: int | None = None  # Without this, no prompt is estimated.
        self._stale = True  # It has worked since `series` was read.
        self._upstream = upstream
        self._is_busy = is_busy
        self._poll: asyncio.Task[None] | None = None
        self._polled = 0.0
        self._sleeps = any(each.flag == "--sleep-idle-seconds" for each in plan.choices)
        self._last_poll: asyncio.TimerHandle | None = None

    async def learn(self) -> bool:
        """Read the features of an engine that has just started. False means try again."""
        props = await self._upstream.ask_json("/props")
        if not isinstance(props, dict):
            return False
        self.listing = await self._upstream.ask_json("/v1/models") or {}
        caps = dict(props.get("chat_template_caps") or {})
        if props.get("chat_template_tool_use"):  # The engine uses this template for tools.
            caps |= {"supports_tools": True, "supports_tool_calls": True}
        caps["supports_documents"] = "documents" in props.get("chat_template", "")
        if self.plan.generates:
            await check_template(self._upstream, self.plan)
            caps["continues_unasked"] = await continues_unasked(self._upstream)
            if self.plan.shared_cache:
                self._added_bytes = await added_bytes(self._upstream)
        (listed, *_) = self.listing.get("data") or [{}]
        model = self.plan.files.model
        modalities = props.get("modalities") or {}
        self.build = props.get("build_info", "")
        features = replace(
            self.features,
            slots=props.get("total_slots", 1),
            model=props.get("model_alias", ""),
            context=props.get("default_generation_settings", {}).get("n_ctx", 0),
            vision=bool(modalities.get("vision")),
            image_tokens=image_tokens_of(self.plan),
            audio=bool(modalities.get("audio")),
            scores_are_probabilities=bool(model and model.architecture in _SOFTMAX_RERANKERS),
            has_twins=bool(model and has_twins(model)),
            template=identify(props, self.plan),
            template_caps=caps,
            vocabulary=(listed.get("meta") or {}).get("n_vocab", 0),
            adapters=sum(not each.name for each in self.plan.adapters),
            verbose=self._is_verbose(),
            shows_special_tokens=any(each.flag == "--special" for each in self.plan.choices),
            continues=await self._can_continue(),
            chat_preamble=await chat_preamble(self._upstream) if self.plan.generates else "",
            default_limit=self._default_limit(),
            allows_any_origin=await self._allows_any_origin(),
        )
        if await self._upstream.ask("/health") is None:
            return False  # It died meanwhile, so each question that failed would count as a "no".
        self.features = features
        self.worked()
        self.poll()
        return True

    @property
    def capacity(self) -> Capacity:
        slots, context = self.features.slots, self.features.context
        if not self.plan.generates:
            # Embeddings end in one batch, so keep the next batch waiting inside the engine.
            return Capacity(max(slots, min(2 * slots, self.plan.connections - 4)), context)
        shared = self.plan.cache_tokens or context if self.plan.shared_cache else None
        return Capacity(slots, context, shared if slots > 1 else None, self.plan.places_requests)

    def most_tokens(self, call: Call) -> int | None:
        """A generous estimate of the prompt that takes no request: one token for each byte."""
        is_plain = not (call.demand.media or any(map((call.document or {}).get, _EXPANDED)))
        if self._added_bytes is None or not is_plain:
            return None
        return len(call.body) + self._added_bytes + _TEMPLATE_TOKENS

    def distrust_estimates(self) -> None:
        """A prompt was longer than `most_tokens`, so this template adds text in other ways."""
        self._added_bytes = None

    async def count_prompt(self, call: Call) -> tuple[Demand, bool]:
        """Return the demand with the engine's count of its prompt, and whether that is exact."""
        demand, render, exact = call.demand, call.dialect.render, None
        if not demand.text:
            return demand, False
        if render and call.document and not demand.media:
            exact = await render(self._upstream, call.document, demand.text)
        request = {"content": exact or demand.text, "add_special": True}
        if not (counted := await self._upstream.ask_json("/tokenize", request)):
            return demand, False
        extra = 0 if exact else _TEMPLATE_TOKENS + demand.media_tokens
        return replace(demand, prompt=len(counted["tokens"]) + extra), bool(exact)

    async def self_test(self) -> None:
        """Run the smallest inference, which shows whether any request at all would crash it."""
        path = "/completion" if self.plan.generates else "/v1/embeddings"
        await self._upstream.ask(path, {"prompt": "Hi", "n_predict": 1, "input": "Hi"}, 60)

    def worked(self) -> None:
        self._stale = True
        if self._sleeps and self._last_poll is None:
            loop = asyncio.get_running_loop()
            self._last_poll = loop.call_later(_BEFORE_SLEEP_SECONDS, self._poll_before_sleep)

    def poll(self) -> asyncio.Task[None] | None:
        """Start reading the engine's metrics in the background, if they may have changed."""
        busy = self._is_busy()
        due = time.monotonic() - self._polled > _BUSY_POLL_SECONDS if busy else self._stale
        if due and (self._poll is None or self._poll.done()):
            self._stale, self._polled = busy, time.monotonic()
            self._poll = asyncio.create_task(self._read_series())
        return self._poll

    def refresh(self) -> asyncio.Task[None] | None:
        """The reading for which a scrape may wait. A busy engine's would take too long."""
        poll = self.poll()
        return poll if poll and not poll.done() and not self._is_busy() else None

    def close(self) -> None:
        if self._poll:
            self._poll.cancel()
        if self._last_poll:
            self._last_poll.cancel()

    def _poll_before_sleep(self) -> None:
        """A sleeping engine is not asked, so read the counts of its last work while it is awake."""
        self._last_poll = None
        if not self._is_busy():
            self.poll()
            if self._stale:  # An earlier reading is still under way.
                self.worked()

    async def _can_continue(self) -> bool:
        grammars = ("--grammar", "--grammar-file", "--json-schema", "--json-schema-file")
        if not self.plan.generates or any(each.flag in grammars for each in self.plan.choices):
            return False
        return await continues_when_asked(self._upstream)

    def _is_verbose(self) -> bool:
        return any(
            each.flag in _VERBOSE_FLAGS or (each.flag in _LEVEL_FLAGS and float(each.values[0]) > 9)
            for each in self.plan.choices
        )

    def _default_limit(self) -> int | None:
        limits = [int(each.values[-1]) for each in self.plan.choices if each.flag in _LIMIT_FLAGS]
        return max(1, limits[-1]) if limits and limits[-1] >= 0 else None

    async def has_web_ui(self) -> bool:
        """A build may lack it, and `--no-webui` switches it off."""
        try:
            async with asyncio.timeout(5):
                response = await self._upstream.send("GET", "/", {"Accept-Encoding": "gzip"}, [])
        except OSError:
            return False
        response.close()
        return response.status == 200

    async def _allows_any_origin(self) -> bool:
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
        if not props or props.get("is_sleeping"):  # Asking for its metrics would wake it.
            return
        if answer := await self._upstream.ask_with_headers("/metrics", seconds=60):
            self.series.read(*answer)
