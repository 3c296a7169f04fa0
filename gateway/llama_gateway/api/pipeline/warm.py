"""Turn each body of a model's warm file into the prompt that a caller's request would run."""

import logging
import time
from dataclasses import replace

from multidict import CIMultiDict

from llama_gateway.api import adapters
from llama_gateway.api.demand import demand_of
from llama_gateway.api.job import Job
from llama_gateway.api.pipeline import batch
from llama_gateway.api.pipeline.forward import as_sent
from llama_gateway.api.pipeline.infer_route import is_for_anthropic
from llama_gateway.api.pipeline.render import prompts_of
from llama_gateway.api.table import APIS
from llama_gateway.calls.request import Request
from llama_gateway.config.settings import Settings
from llama_gateway.config.specs import ANY_NAME, AdapterSpec, ModelSpec
from llama_gateway.errors import GatewayError
from llama_gateway.models.catalog import Catalog, Entry
from llama_gateway.models.model import Model
from llama_gateway.models.registry import Registry
from llama_gateway.planning.budget import Lease
from llama_gateway.replicas.prompts.warm import prefix_for
from llama_gateway.replicas.replica import Replica
from llama_gateway.routes import RENDERS, ROUTES, Route
from llama_gateway.telemetry.request_log import RequestRecord
from llama_gateway.wire.dialect import Document
from llama_gateway.wire.types import Call
from llama_supervisor.errors import StartupError

log = logging.getLogger(__name__)

_PATHS = [route.renders for route in RENDERS.values()]


async def warm(
    registry: Registry, settings: Settings, model: Model, spec: ModelSpec, replica: Replica
) -> None:
    """Fill the store for a replica that has just started. `spec` is what it is to serve."""
    assert replica.plan.engine and replica.plan.found and replica.plan.found.warm
    file = replica.plan.found.warm
    if not replica.plan.engine.saves_prompts:
        raise StartupError(
            f"The warm file {file.name} needs the prompt store, which is off for '{spec.name}'. "
            "It is off with a draft model, --swa-full, --cache-ram 0, --no-cache-prompt or a "
            "--slot-... flag, and for embeddings. Remove that, or the warm file."
        )
    # No caller may reach the replica yet, so it answers our questions through a model of its own.
    private = Model(
        replace(spec, on_demand=False), settings, registry.store, registry.metrics, lambda *_: None
    )
    private.scales = model.scales
    private.serve(replica)
    began, total = time.monotonic(), 0
    for line, text in file.bodies:
        request = Request(RequestRecord(f"warm/{line}", "POST"), Lease(registry.budget))
        request.authorized = True
        job = Job(registry, settings, request, CIMultiDict(), _no_body)
        try:
            call, tokens = await _prompt(job, private, await job.parse(text.encode()))
            if prefix_for(call):
                await model.prompts.keep_warm(call, tokens, replica)
                total += len(tokens)
            else:
                log.warning("Line %d of %s has too little text to be kept warm.", line, file.name)
        except (GatewayError, StartupError) as error:
            raise file.fault(line, error) from None
        finally:
            request.finish(200, "ok")
    seconds = time.monotonic() - began
    log.info("Backend '%s' has %d warm tokens, after %.1f s.", spec.name, total, seconds)


async def _prompt(job: Job, model: Model, body: Document) -> tuple[Call, list[int]]:
    route, body = _routed(body)
    adapter = _adapter(model, body.get("model"))
    job, sent = await as_sent(job.to(model, route, APIS[route.api], adapter), body)
    tokens, *others = await prompts_of(job, sent)
    if others:
        raise StartupError("It has several prompts. Give each a line of its own.")
    if len(tokens) >= (context := job.features.context):
        raise StartupError(f"It has {len(tokens):,} tokens, and the context is {context:,}.")
    chosen = adapters.selection(model, adapter, sent)
    demand = demand_of(job.dialect, sent, job.features, chosen)
    own = await job.serialize(sent)
    return Call(job.route, job.dialect, own, job.headers, sent, demand, adapters=chosen), tokens


def _routed(body: Document) -> tuple[Route, Document]:
    """A body's keys decide its route, as on /invocations. OpenAI's batch records name theirs."""
    path = None
    if batch.is_openai_record(body):
        path, body = body.get("url"), body["body"]
    if path is None and body.get("messages") is not None:
        path = "/v1/messages" if is_for_anthropic(body) else "/v1/chat/completions"
    elif path is None and (body.get("prompt") or body.get("input")):
        path = "/v1/completions" if body.get("prompt") else "/v1/responses"
    if path not in _PATHS:
        raise StartupError(f"It must have messages, prompt or input, for {', '.join(_PATHS)}.")
    return ROUTES[path], body


def _adapter(model: Model, name: object) -> AdapterSpec | None:
    """As with a request, any name means the model itself, unless it may be a misspelt adapter."""
    spec, catalog = model.spec, Catalog([Entry(model.spec, engine_names=(model.features.model,))])
    if adapter := catalog.find_adapter(name):
        return adapter
    if name and spec.adapters and not (catalog.find(name) or ANY_NAME in spec.aliases):
        known = ", ".join([spec.name, *spec.all_adapters])
        raise StartupError(f"Its model is {str(name)[:200]!r}. Name one of {known}, or none.")
    return None


async def _no_body() -> bytes:
    return b""
