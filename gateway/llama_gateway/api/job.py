"""A request as the API modules see it, and how they call a model for it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import orjson
from multidict import CIMultiDict

from llama_gateway.api import adapters, defaults
from llama_gateway.api.answers import engine_errors
from llama_gateway.api.answers.min_tokens import length_check
from llama_gateway.api.answers.observers import Observer, observed
from llama_gateway.api.answers.single_call import single_call
from llama_gateway.api.body import documents
from llama_gateway.api.demand import demand_of, scope_of
from llama_gateway.api.schemas.answers import schema_check
from llama_gateway.api.workers import offload
from llama_gateway.calls.metering import metered
from llama_gateway.calls.request import Request
from llama_gateway.config.settings import Settings
from llama_gateway.config.specs import AdapterSpec
from llama_gateway.errors import GatewayError
from llama_gateway.models.model import Model
from llama_gateway.models.registry import Registry
from llama_gateway.routes import Route
from llama_gateway.scheduling.types import Demand
from llama_gateway.wire.dialect import Dialect, Document
from llama_gateway.wire.template import Template
from llama_gateway.wire.types import Call, Events, Features, Reply, read_whole

JSON = "application/json"
_NO_DEMAND = Demand()


@dataclass(frozen=True, slots=True)
class Session:
    id: str
    key: str  # This is the id of the key that opened it. No other can use it.
    expires: float  # This is a Unix time.
    model: str | None
    opening: bytes  # Its messages and tools, as JSON. Parsed, they would take several times more.
    cache_salt: str | None = None


@dataclass(eq=False, repr=False)
class Job:
    registry: Registry
    settings: Settings
    request: Request
    headers: CIMultiDict[str]  # These are end-to-end fields only, and the job may change them.
    read_body: Callable[[], Awaitable[bytes]]
    path: str = ""
    query: str = ""
    method: str = "POST"
    size: int = 0  # The bytes that it holds so far, which decide what is worth a thread.
    # The items of one batch share these, so that together they take at most a model's slots.
    slots: dict[Model, asyncio.Semaphore] | None = None
    hosted: Model | None = None  # A multi-model endpoint names it in the path, whatever the body.
    session: Session | None = None
    cache_salt: object = None  # It holds for every call that the job makes.
    add_header: Callable[[str, str], None] = lambda name, value: None  # An error gets it too.
    adapter: AdapterSpec | None = None
    template: Template | None = None  # Its chat has been fitted to this one.
    # Only a job that `to` has returned has these.
    model: Model = field(init=False)
    route: Route = field(init=False)
    dialect: Dialect = field(init=False)

    @property
    def features(self) -> Features:
        return self.model.features

    def to(
        self, model: Model, route: Route, dialect: Dialect, adapter: AdapterSpec | None = None
    ) -> "Job":
        """This job, as it goes to a model on one of its routes."""
        return self._with(model=model, route=route, dialect=dialect, adapter=adapter)

    def on(self, route: Route, dialect: Dialect) -> "Job":
        """This job on another route of the same model."""
        return self._with(route=route, dialect=dialect)

    def _with(self, **changes: object) -> "Job":
        other = object.__new__(Job)  # `replace` would drop the fields that `to` has set.
        other.__dict__ = self.__dict__ | changes
        return other

    def check_admin(self) -> None:
        self.registry.keys.check_admin(self.request.caller)

    def reserve(self, size: int) -> None:
        """Count bytes that were inflated, fetched or converted. Raises if there is no room."""
        self.request.memory.reserve(size)
        self.size += size

    def in_bulk(self, model: Model | None) -> "Job":
        """The job from which a batch's items are made."""
        if self.slots is not None:
            return self
        if model:
            model.check_room()
        return self._with(slots={})

    @contextmanager
    def item(self, size: int = 0) -> Iterator["Job"]:
        with self.request.item() as request:
            item = self._with(request=request, headers=self.headers.copy(), size=size)
            item.headers.popall("Accept-Encoding", None)  # We read the answer ourselves.
            yield item

    @contextmanager
    def aside(self) -> Iterator["Job"]:
        with self.request.aside() as request:
            yield self._with(request=request, headers=CIMultiDict(), size=0)

    async def parse(self, text: bytes) -> Any:
        value, size = await offload(len(text), documents.parse, text)
        self.reserve(size)
        return value

    async def serialize(self, document: Any) -> bytes:
        body = await offload(self.size, orjson.dumps, document)
        self.reserve(len(body))
        return body

    def open(
        self,
        body: bytes,
        document: Document | None = None,
        content_type: str | None = JSON,
        observer: Observer | None = None,
        *,
        blames: bool = False,
    ) -> Events:
        if content_type:
            self.headers["Content-Type"] = content_type
        model, route, features = self.model, self.route, self.features
        # Every call passes here, so no way of asking gets round the cap.
        if document and defaults.cap(document, route, model.spec.max_tokens, features):
            body = orjson.dumps(document)
            self.reserve(len(body))
        demand, chosen = _NO_DEMAND, adapters.selection(model, self.adapter, document)
        if route.queued and features.llama:
            sessions_salt = self.session and self.session.cache_salt
            scope = scope_of(self.request.key, self.cache_salt or sessions_salt)
            demand = demand_of(self.dialect, document, features, chosen, scope)
        call = Call(
            route,
            self.dialect,
            body,
            self.headers,
            document,
            demand,
            self.method,
            self.query,
            bulk=self.slots is not None,
            authorized=self.request.authorized,
            adapters=chosen,
            template=self.template,
        )
        events = model.open(call, self.request)
        # Renaming edits the bytes, so it comes before the observers that parse them.
        renaming = adapters.renaming(features.model, chosen.name) if chosen.name else None
        checks = (single_call, schema_check, length_check) if document and features.llama else ()
        observers = [renaming, *(check(document or {}) for check in checks), observer]
        events = observed(events, list(filter(None, observers)), blames=blames and features.llama)
        if route.queued and (quota := self.request.caller.quota):
            estimate = demand if features.llama else demand_of(self.dialect, document, features)
            answers = call.choices if self.dialect.generates else 1
            events = metered(events, self.request, quota, answers, estimate.prompt)
        if self.slots is None:
            return events
        slots = self.slots.setdefault(model, asyncio.Semaphore(max(1, model.slots)))
        return _within(slots, events)

    def pass_on(
        self,
        body: bytes,
        document: Document | None = None,
        content_type: str | None = None,
        observer: Observer | None = None,
    ) -> Events:
        """Send a body as it is. An engine's 500 for the caller's own mistake becomes a 400."""
        return self.open(body, document, content_type, observer, blames=True)

    async def ask(self, document: Document) -> Any:
        """Send a request of our own making, and parse its answer."""
        reply = await read_whole(self.open(await self.serialize(document), document))
        engine_errors.check_status(reply)
        try:
            return await offload(len(reply.body), orjson.loads, reply.body)
        except orjson.JSONDecodeError:
            raise GatewayError(502, "backend_error", "The backend's answer is not JSON.") from None


def own_reply(value: Any) -> Reply:
    return Reply(200, CIMultiDict({"Content-Type": JSON}), orjson.dumps(value))


def width(model: Model | None) -> int:
    """How many items to work on at once: one for each slot, and one more to be ready."""
    return (model.slots if model else 1) + 1


async def _within(slots: asyncio.Semaphore, events: Events) -> Events:
    async with slots, aclosing(events):
        async for event in events:
            yield event
