"""The table of endpoints: which handler answers a request, and which key it needs."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto

from llama_gateway.api.job import Job
from llama_gateway.config.settings import Settings
from llama_gateway.http import handlers, status
from llama_gateway.models.registry import Registry
from llama_gateway.routes import ENGINE_SETTINGS, RENDERS
from llama_gateway.wire.types import Answer


class Key(Enum):
    """Whether a caller needs the API key, where one is set."""

    NONE = auto()
    REQUIRED = auto()
    SCRAPER = auto()  # As REQUIRED, unless LLAMA_GATEWAY_PUBLIC_METRICS is set.
    # The default engine decides on requests that only read, since its web UI is public.
    ENGINE = auto()
    # It changes state, so where any key is set, only the admin key will do.
    ADMIN = auto()
    OPERATOR = auto()  # As ADMIN, and where no key is set, the caller must be on this machine.


@dataclass(frozen=True)
class Endpoint:
    method: str  # ANY leaves out OPTIONS, since the engine answers CORS preflights.
    paths: tuple[str, ...]
    handler: Callable[[Job, handlers.Services], Awaitable[Answer]]
    key: Key
    below: str = ""  # It also matches every path that begins with this.
    routine: bool = False  # It is not logged while all is well.
    always_open: bool = False  # It also answers while models load and while the gateway stops.
    label: str = ""  # Its route in logs and metrics, where the path holds a caller's text.


ANY, ALL = "any but OPTIONS", "all"
INFERENCE = ("a route of the registry",)

# The first row that matches is used.
ENDPOINTS = (
    Endpoint("POST", ("/invocations",), handlers.invocations, Key.REQUIRED),
    Endpoint("POST", ENGINE_SETTINGS, handlers.inference, Key.ADMIN),
    Endpoint("POST", ("/adapters",), handlers.add_adapter, Key.ADMIN),
    Endpoint(
        "DELETE", (), handlers.remove_adapter, Key.ADMIN, below="/adapters/", label="/adapters"
    ),
    Endpoint("GET", ("/adapters",), handlers.list_adapters, Key.REQUIRED),
    Endpoint(
        "GET", (), handlers.describe_adapter, Key.REQUIRED, below="/adapters/", label="/adapters"
    ),
    Endpoint("POST", INFERENCE, handlers.inference, Key.REQUIRED),
    Endpoint("POST", ("/reload",), handlers.reload, Key.OPERATOR),
    Endpoint(ANY, ("/ping", "/health", "/v1/health"), handlers.health, Key.NONE, routine=True),
    Endpoint(ANY, ("/metrics",), handlers.metrics, Key.SCRAPER, routine=True, always_open=True),
    Endpoint(
        ANY, status.PAGE_PATHS, handlers.status_page, Key.NONE, routine=True, always_open=True
    ),
    Endpoint(
        ANY, (status.JSON_PATH,), handlers.status_json, Key.REQUIRED, routine=True, always_open=True
    ),
    Endpoint(ANY, ("/execution-parameters",), handlers.execution_parameters, Key.NONE),
    Endpoint(ANY, ("/invocations",), handlers.post_only, Key.ENGINE),
    Endpoint("GET", ("/v1/models", "/models"), handlers.list_models, Key.ENGINE),
    Endpoint("GET", (), handlers.retrieve_model, Key.ENGINE, below="/v1/models/"),
    Endpoint("POST", (), handlers.slot_action, Key.ADMIN, below="/slots/"),
    Endpoint(ALL, ("/", "/slots"), handlers.pass_through, Key.ENGINE, below="/"),
)
# On a multi-model endpoint, these come first. SageMaker lists the models after every ping.
MULTI_MODEL = (
    Endpoint(
        "POST", (), handlers.invoke_hosted, Key.REQUIRED, below="/models/", label="/invocations"
    ),
    Endpoint("GET", ("/models",), handlers.list_hosted, Key.NONE, routine=True),
    Endpoint("POST", ("/models",), handlers.load_hosted, Key.ADMIN),
    Endpoint("GET", (), handlers.describe_hosted, Key.REQUIRED, below="/models/", label="/models"),
    Endpoint("DELETE", (), handlers.unload_hosted, Key.ADMIN, below="/models/", label="/models"),
)
# A browser that asks for / gets this while no engine can serve its web UI there.
TO_STATUS = Endpoint("GET", ("/",), handlers.to_status, Key.NONE, routine=True, always_open=True)
TO_UI = Endpoint("GET", (), handlers.to_ui, Key.NONE, routine=True, always_open=True)
_NAMED = {path for each in ENDPOINTS for path in each.paths}
# A router asks every worker to render each request.
ROUTINE = {*RENDERS, *(path for each in ENDPOINTS for path in each.paths if each.routine)}


def find(method: str, path: str, registry: Registry, settings: Settings) -> Endpoint:
    methods = (method, ALL) if method == "OPTIONS" else (method, ALL, ANY)
    for each in MULTI_MODEL + ENDPOINTS if settings.multi_model else ENDPOINTS:
        if each.method in methods:
            paths = registry.catalog.routes if each.paths is INFERENCE else each.paths
            if path in paths or (each.below and path.startswith(each.below)):
                return each
    raise AssertionError("The last row matches every request.")


def label(path: str, registry: Registry) -> str:
    """The path for logs and metrics. Callers must not be able to create label values."""
    return path if path in _NAMED or path in registry.catalog.routes else "other"
