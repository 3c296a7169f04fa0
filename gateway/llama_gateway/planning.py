"""From settings to a plan for every backend: engines found, models fetched, routes shared out."""

import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from llama_gateway.config import BackendConfig, load_config
from llama_gateway.plans import BackendPlan
from llama_gateway.proxy.routes import PRIMARY, ROUTES, Api, Encoding, Route
from llama_gateway.settings import Settings
from llama_supervisor.errors import StartupError
from llama_supervisor.launch import LaunchPlan
from llama_supervisor.machine import read_machine
from llama_supervisor.plan.resolve import resolve_engines
from llama_supervisor.plan.size import plan_engines
from llama_supervisor.plan.types import EnginePlan, EngineSpec

GATEWAY_ALLOWANCE = 192 << 20
COMMAND_ALLOWANCE = 512 << 20  # for each backend that is not an engine


def plan_backends(arguments: Sequence[str], settings: Settings, sockets: str) -> list[BackendPlan]:
    """The primary engine comes first. `sockets` is a private folder."""
    environ = dict(os.environ)
    configs = load_config(settings.config) if settings.config else []
    ports = _free_ports(environ)
    others = [_other_plan(each, environ, sockets, ports) for each in configs if not each.model]
    models = [each for each in configs if each.model]

    requests = [EngineSpec(PRIMARY, tuple(arguments), environ)]
    for each in models:
        own = (_model_reference(each), *each.arguments)
        requests.append(EngineSpec(each.name, own, environ, False))
    commands = sum(plan.launch is not None for plan in others)
    resolved = resolve_engines(requests, settings.engine)
    machine = read_machine()
    allowances = GATEWAY_ALLOWANCE + commands * COMMAND_ALLOWANCE
    available = None if machine.memory is None else machine.memory - allowances
    paths = [f"{sockets}/{each.name}.sock" for each in resolved]
    primary, *engines = plan_engines(resolved, paths, machine, available)

    plans = [_engine_plan(PRIMARY, primary, ())]
    for each, engine in zip(models, engines, strict=True):
        plans.append(_engine_plan(each.name, engine, _model_routes(each, engine)))
    _check_one_owner_each([*plans, *others])
    return [*plans, *others]


def _socket(folder: str, config: BackendConfig) -> str:
    return f"{folder}/{config.name}.sock"


def _model_reference(config: BackendConfig) -> str:
    assert config.model is not None
    beside = config.folder / config.model
    return str(beside) if beside.exists() else config.model


def _engine_plan(name: str, engine: EnginePlan, routes: tuple[Route, ...]) -> BackendPlan:
    key = engine.api_keys[0] if engine.api_keys else None
    return BackendPlan(name, engine.launch.address, routes, engine.launch, engine, api_key=key)


def _model_routes(config: BackendConfig, engine: EnginePlan) -> tuple[Route, ...]:
    """Its declared routes with their other spellings, or else those that its kind implies."""
    paths = config.routes
    if not paths and (engine.reranks or engine.embeds):
        paths = ("/v1/rerank",) if engine.reranks else ("/v1/embeddings",)
    known = [path for path, route in ROUTES.items() if route.api is not Api.MEDIA]
    if not paths or set(paths).difference(known):
        raise StartupError(
            f"In LLAMA_GATEWAY_CONFIG, set the routes of [backends.{config.name}] to some that "
            f"llama-server has: {', '.join(known)}."
        )
    apis = {ROUTES[path].api for path in paths if ROUTES[path].queued}
    return tuple(
        replace(route, backend=config.name)
        for route in ROUTES.values()
        if route.path in paths or route.api in apis
    )


def _other_plan(
    config: BackendConfig, environ: Mapping[str, str], sockets: str, ports: Iterator[int]
) -> BackendPlan:
    routes = {path: ROUTES.get(path, Route(path)) for path in config.routes}
    for path in config.form_routes:
        routes[path] = replace(ROUTES.get(path, Route(path)), encoding=Encoding.FORM)
    # Nothing is known of a route of its own, so it may change state and is never replayed.
    owned = tuple(
        replace(route, backend=config.name, replayable=route.replayable and path in ROUTES)
        for path, route in routes.items()
    )
    if config.url:
        key = environ.get(config.api_key_env or "", "").strip() or None
        if config.api_key_env and not (key and key.isprintable()):
            raise StartupError(
                f"[backends.{config.name}] takes its key from {config.api_key_env}, which is "
                "not set to one line of text. Set it, or remove api_key_env."
            )
        return BackendPlan(config.name, config.url, owned, slots=config.slots, api_key=key)

    path, port = _socket(sockets, config), config.port or next(ports)
    on_socket = any("{socket}" in text for text in (*config.command, *config.env.values()))

    def fill(text: str) -> str:
        return text.replace("{port}", str(port)).replace("{socket}", path)

    launch = LaunchPlan(
        argv=tuple(map(fill, config.command)),
        env={**environ, **{name: fill(text) for name, text in config.env.items()}},
        address=path if on_socket else f"http://127.0.0.1:{port}",
        health_path=config.health,
        cwd=str(config.folder),
    )
    return BackendPlan(config.name, launch.address, owned, launch, slots=config.slots)


def _free_ports(environ: Mapping[str, str]) -> Iterator[int]:
    """Distinct free ports, within the range that SageMaker allows where it sets one."""
    low, _, high = environ.get("SAGEMAKER_SAFE_PORT_RANGE", "").partition("-")
    limited = low.isdecimal() and high.isdecimal()
    given = set()
    for candidate in range(int(low), int(high) + 1) if limited else [0] * 1000:
        try:
            with socket.create_server(("127.0.0.1", candidate)) as probe:
                port = probe.getsockname()[1]
        except OSError:
            continue
        if port not in given:
            given.add(port)
            yield port
    raise StartupError("No port is free for a backend's command. Have it listen on {socket}.")


def _check_one_owner_each(plans: Sequence[BackendPlan]) -> None:
    owners: dict[str, str] = {}
    for route in (route for plan in plans for route in plan.routes):
        if (first := owners.setdefault(route.path, route.backend)) != route.backend:
            raise StartupError(
                f"In LLAMA_GATEWAY_CONFIG, both {first} and {route.backend} serve {route.path}. "
                "Give each route to one backend."
            )
