"""The handlers that the table of endpoints names."""

from dataclasses import dataclass

import orjson
from multidict import CIMultiDict

from llama_gateway.api import names
from llama_gateway.api.answers.observers import Observer, Output
from llama_gateway.api.job import Job
from llama_gateway.api.openai import models
from llama_gateway.api.pipeline import batch
from llama_gateway.api.pipeline.dispatch import dispatch
from llama_gateway.api.spec import PLAIN
from llama_gateway.api.table import named_route
from llama_gateway.errors import BackendError, GatewayError, unavailable
from llama_gateway.http import status, unknown_paths
from llama_gateway.http.attributes import CUSTOM_ATTRIBUTES, Attributes, custom_attributes
from llama_gateway.models.model import Model
from llama_gateway.models.reload import Reloader
from llama_gateway.models.scrape import Scraper
from llama_gateway.models.status import Monitor
from llama_gateway.routes import SAFE_METHODS, Route, passthrough
from llama_gateway.sagemaker import adapter_components, multi_model, sessions
from llama_gateway.sagemaker.hosted import HostedModels
from llama_gateway.sagemaker.invocations import for_sagemaker
from llama_gateway.sagemaker.session_store import Sessions
from llama_gateway.telemetry import page
from llama_gateway.wire.types import Answer, Reply, json_reply

_OWN_STREAM = ("/v1/stream", "/v1/streams/lookup")  # These concern only a caller's own answer.
_NO_ATTRIBUTES = Attributes()
_OF_SLOT = ("id", "n_ctx", "speculative", "is_processing")


@dataclass(frozen=True, slots=True)
class Services:
    """What the handlers share for as long as the gateway runs."""

    sessions: Sessions
    hosted: HostedModels
    monitor: Monitor
    scraper: Scraper
    reloader: Reloader


def owner(job: Job) -> str | None:
    """The backend for a path that the gateway only passes on.

    A browser sends no key with a CORS preflight. The default engine answers such a one for
    any path, so that no other backend is reached without the key.
    """
    if job.method == "OPTIONS" and not job.request.authorized:
        return job.registry.catalog.default
    return job.registry.catalog.for_path(job.path)


def _named_owner(job: Job) -> str | None:
    """`?model=` chooses among engines. Below a route of a command or URL, it is that server's."""
    catalog, backend = job.registry.catalog, owner(job)
    name = None
    # The web UI at / reads `?model=` itself. The path as sent tells that one from /ui/NAME/.
    is_home = job.request.record.path == "/" and backend is not None
    if backend == catalog.default and job.request.authorized and not is_home:
        name = names.asked_for(job)
    if adapter := catalog.find_adapter(name):
        names.check_allowed(job, adapter.name, name)
        return adapter.backend
    if name is not None:
        named = catalog.find(name) or names.for_unknown(job, name) or backend
        if named and not catalog.entries[named].spec.is_engine:
            raise names.wrong_model(named, job.path)
        backend = named
    if backend:
        names.check_allowed(job, backend, name)
    return backend


async def _acquire_owner(job: Job) -> Model | None:
    backend = _named_owner(job)
    return await job.registry.acquire(backend, job.request) if backend else None


def _attributes(job: Job) -> Attributes:
    text = job.headers.get(CUSTOM_ATTRIBUTES)
    return custom_attributes(text) if text else _NO_ATTRIBUTES


def _check_quota(job: Job, route: Route | None) -> None:
    """Count a request against its key's limits, unless its route takes no slot."""
    if (quota := job.request.caller.quota) is None or (route and not route.queued):
        return
    try:
        quota.enter()
        job.request.on_end(lambda _: quota.leave())
    finally:
        for name, value in quota.headers().items():
            job.add_header(name, value)


async def _read(job: Job) -> bytes:
    job.request.allow(_attributes(job).timeout or job.settings.deadline)
    return await job.read_body()


async def health(job: Job, services: Services) -> Reply:
    for model in job.registry.models.values():
        if model.is_down and not (model.spec.optional or model.spec.on_demand):
            message = f"Backend '{model.name}' is restarting. Requests wait for it."
            raise unavailable("restarting", message)
    return json_reply(b'{"status":"ok"}')


async def metrics(job: Job, services: Services) -> Reply:
    registry, caller = job.registry, job.request.caller
    # A key without a name is the operator's own, as is the one that Prometheus is given.
    sees_all = caller.is_admin or (job.request.authorized and not caller.name)
    text = await services.scraper.page(None if sees_all else caller.name)
    headers = CIMultiDict({"Content-Type": page.CONTENT_TYPE})
    if registry.default and (engine := registry.default.replica.engine):
        headers.update(engine.series.headers)
    return Reply(200, headers, text)


async def reload(job: Job, services: Services) -> Reply:
    report = await services.reloader.ask()
    if not report.ok:
        message = f"The reload failed, so the models are unchanged. {report.error}"
        raise GatewayError(409, "reload_failed", message)
    return json_reply(orjson.dumps({"changes": report.changes}))


async def status_page(job: Job, services: Services) -> Reply:
    return status.page_file(job.path, job.request.record.path)


async def to_status(job: Job, services: Services) -> Reply:
    return Reply(302, CIMultiDict({"Location": "status", "Cache-Control": "no-store"}))


async def to_ui(job: Job, services: Services) -> Reply:
    name = job.request.record.path.rpartition("/")[2]
    return Reply(308, CIMultiDict({"Location": f"./{name}/"}))


async def status_json(job: Job, services: Services) -> Reply:
    return await status.report(services.monitor, job.query, job.request.caller)


async def _status_invocation(job: Job, services: Services, query: str, hosted: str | None) -> Reply:
    """SageMaker lets only invocations through, so `route=/status.json` is one."""
    request = job.request
    request.arrive(status.JSON_PATH, request.caller, authorized=request.authorized)
    services.monitor.open.discard(request)
    await _read(job)
    # IAM may allow a caller only one model of a multi-model endpoint, so it sees no other.
    only = None if hosted is None else services.hosted.find(hosted).name
    return await status.report(services.monitor, query, request.caller, only)


async def execution_parameters(job: Job, services: Services) -> Reply:
    model = job.registry.default
    parameters = batch.execution_parameters(model.slots if model else 1)
    return json_reply(orjson.dumps(parameters))


async def invocations(job: Job, services: Services, hosted: str | None = None) -> Answer:
    named = _attributes(job).route
    if named and named.partition("?")[0] == status.JSON_PATH:
        return for_sagemaker(
            await _status_invocation(job, services, named.partition("?")[2], hosted)
        )
    route = named_route(job.registry, named) if named else None
    _check_quota(job, route)
    body = await _read(job)
    if hosted is not None:
        job.hosted = await job.registry.acquire(services.hosted.find(hosted).name, job.request)
    return for_sagemaker(await sessions.invoke(job, services.sessions, route, body))


async def invoke_hosted(job: Job, services: Services) -> Answer:
    name, _, action = job.path.removeprefix("/models/").rpartition("/")
    if action != "invoke":
        raise GatewayError(404, "not_found", "To call a model, POST to /models/NAME/invoke.")
    # The name in the path is SageMaker's own. Only this header says what the caller asked for.
    job.request.targeted(job.headers.get("X-Amzn-SageMaker-Target-Model", ""))
    return await invocations(job, services, name)


async def list_hosted(job: Job, services: Services) -> Reply:
    return multi_model.list_models(services.hosted, job.query)


async def describe_hosted(job: Job, services: Services) -> Reply:
    return multi_model.describe(services.hosted, job.path.removeprefix("/models/"))


async def load_hosted(job: Job, services: Services) -> Reply:
    body = await _read(job)
    return await multi_model.load(job, services.hosted, body)


async def unload_hosted(job: Job, services: Services) -> Reply:
    return await multi_model.unload(services.hosted, job.path.removeprefix("/models/"))


async def post_only(job: Job, services: Services) -> Reply:
    raise GatewayError(405, "method_not_allowed", "Send a POST to /invocations.")


async def inference(job: Job, services: Services) -> Answer:
    route = job.registry.route(job.path)
    _check_quota(job, route)
    body = await _read(job)
    sessions.join(job, services.sessions)
    return await dispatch(job, route, body, invocation=False)


async def list_models(job: Job, services: Services) -> Reply:
    await _read(job)
    return await models.list_models(job)


async def retrieve_model(job: Job, services: Services) -> Reply:
    await _read(job)
    return await models.retrieve_model(job, job.path.removeprefix("/v1/models/"))


async def add_adapter(job: Job, services: Services) -> Reply:
    return await adapter_components.register(job, await _read(job))


async def remove_adapter(job: Job, services: Services) -> Reply:
    name = job.path.removeprefix("/adapters/")
    return await adapter_components.unregister(job.registry, name)


async def list_adapters(job: Job, services: Services) -> Reply:
    return adapter_components.list_adapters(job)


async def describe_adapter(job: Job, services: Services) -> Reply:
    return adapter_components.describe(job, job.path.removeprefix("/adapters/"))


async def pass_through(job: Job, services: Services) -> Answer:
    """Any write to an engine that is not known to be harmless counts as a change of state."""
    entry = job.registry.catalog.entries.get(_named_owner(job) or "")
    is_harmless = job.method in SAFE_METHODS or job.path in _OWN_STREAM
    if entry and entry.spec.is_engine and not is_harmless:
        job.check_admin()
    body = await _read(job)
    if (model := await _acquire_owner(job)) is None:
        message = f"Nothing loaded serves {job.path[:200]!r}. /v1/models lists what is."
        raise GatewayError(404, "not_found", message)
    job.request.memory.check(0)  # Answers that wait for slow readers may fill the budget.
    observer = None
    if job.path == "/slots" and job.registry.keys.hides_others_from(job.request.caller):
        job.headers.popall("Accept-Encoding", None)
        observer = Observer(_without_requests) if model.features.llama else None
    job = job.to(model, passthrough(job.path, job.method), PLAIN)
    events = job.open(body, None, None, observer)
    return unknown_paths.explained(events, job.method, job.path, job.registry.catalog.routes)


async def _without_requests(output: Output) -> Output:
    """/slots describes each slot's last request, down to the text that its answer began with."""
    if isinstance(output, Reply) and output.status == 200 and output.body:
        slots = orjson.loads(output.body)
        output.body = orjson.dumps([{name: each.get(name) for name in _OF_SLOT} for each in slots])
    return output


async def slot_action(job: Job, services: Services) -> Answer:
    """Where the engine's folder holds our saved prompts, answer as an engine without one does."""
    model = await _acquire_owner(job)
    if model and model.plan.engine and model.plan.engine.saves_prompts:
        message = "This server does not support slots action. Set SM_LLAMA_CPP_SLOT_SAVE_PATH."
        raise BackendError({"code": 501, "message": message, "type": "not_supported_error"})
    return await pass_through(job, services)
