"""The I/O of a start: find the engine, read the settings, get the models, and make the plans."""

import logging
from collections.abc import Sequence

from llama_supervisor.cache import cache_dir
from llama_supervisor.engine import checks, sources
from llama_supervisor.engine.describe import capacity
from llama_supervisor.engine.find import find_engine
from llama_supervisor.engine.gpu import find_nvidia, library_path
from llama_supervisor.engine.machine import cpu_flags, read_machine
from llama_supervisor.engine.memory import MIB
from llama_supervisor.engine.plan import build_plan, engine_environment
from llama_supervisor.engine.probe import Engine, probe_engine, shortcomings
from llama_supervisor.engine.settings import Settings, read_settings
from llama_supervisor.engine.sharing import Tenant, share_machine
from llama_supervisor.engine.types import Choice, EnginePlan, EngineRequest
from llama_supervisor.errors import StartupError
from llama_supervisor.models.resolve import resolve_models

log = logging.getLogger(__name__)


def prepare_engines(
    requests: Sequence[EngineRequest], binary: str | None, other_backends: int = 0
) -> list[EnginePlan]:
    """One plan for each request. `other_backends` counts the commands that run beside them."""
    environ = requests[0].environ
    nvidia = find_nvidia(environ)
    libraries = library_path(nvidia, environ)
    if nvidia and nvidia.compatibility:
        log.info("Driver %s is old, so CUDA runs on %s", nvidia.driver, nvidia.compatibility)
    path = find_engine(binary, environ)
    engine = probe_engine(path, engine_environment(environ) | libraries, nvidia)
    checks.check_config_files(engine.options, environ)

    # Every backend's settings are checked before the first download.
    settings = [_read_settings(engine, request) for request in requests]
    keys = [_api_keys(each) for each in settings]
    for warning in shortcomings(engine, cpu_flags(), nvidia):
        log.warning("%s", warning)
    tenants = [_tenant(engine, *pair) for pair in zip(requests, settings, strict=True)]

    machine = read_machine()
    sizes, shortfall = share_machine(tenants, machine, other_backends)
    if shortfall and machine.memory:
        log.warning(
            "The models and their context may need about %d MiB more than %s, %d MiB. If the "
            "engine is killed, lower --ctx-size, use a smaller quantization or add memory.",
            *(-(-shortfall // MIB), machine.memory_reason, machine.memory // MIB),
        )

    plans = []
    for request, tenant, size, api_keys in zip(requests, tenants, sizes, keys, strict=True):
        defaults = [*_file_choices(tenant), *size, *_offloading(engine, tenant)]
        defaults += _fitting(engine, tenant.settings, size)
        env = engine_environment(request.environ) | libraries
        plan = build_plan(
            str(path), request.socket, env, tenant.settings, tenant.files, defaults, api_keys
        )
        log.info("%s: %s", request.name, capacity(plan))
        plans.append(plan)
    return plans


def _read_settings(engine: Engine, request: EngineRequest) -> Settings:
    try:
        variables = request.environ if request.primary else {}
        settings = read_settings(engine.options, request.arguments, variables)
        checks.check_settings(settings)
    except StartupError as error:
        if request.primary:
            raise
        raise StartupError(f"Backend {request.name}: {error}") from None
    return settings


def _api_keys(settings: Settings) -> list[str]:
    keys = [key for value in settings.values("--api-key") for key in checks.split_commas(value)]
    for path in checks.named_files(settings, "--api-key-file"):
        data = path.read_bytes()
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        lines = [line.strip() for line in data.decode(encoding, "replace").splitlines()]
        listed = [line for line in lines if line and not line.startswith("#")]
        if not listed or "\0" in "".join(listed):  # going on would leave the endpoint open
            raise StartupError(f"The key file {path} holds no API key. Put one on each line.")
        keys += listed
    # A header cannot carry the newline that a mounted secret often ends in.
    keys = list(dict.fromkeys(filter(None, map(str.strip, keys))))
    if (setting := settings.get("--api-key")) and not keys:
        raise StartupError(f"{setting.origin} holds no API key. Give it one, or remove it.")
    if not all(map(str.isprintable, keys)):
        raise StartupError(
            "An API key holds a line break or another control character, which no header can "
            "carry. Separate several keys with commas."
        )
    return keys


def _tenant(engine: Engine, request: EngineRequest, settings: Settings) -> Tenant:
    files = resolve_models(sources.model_request(settings, request.environ, request.primary))
    declined = settings.text("--gpu-layers") == "0" or settings.text("--device") == "none"
    return Tenant(
        settings=sources.without_sources(settings, files),
        files=files,
        gpu_memory=0 if declined else engine.gpu_memory,
        adapter_bytes=checks.adapter_bytes(settings),
    )


def _file_choices(tenant: Tenant) -> list[Choice]:
    choices = sources.file_choices(tenant.settings, tenant.files)
    if url := tenant.settings.text("--model-url"):
        downloads = cache_dir() / "urls"
        downloads.mkdir(exist_ok=True)
        choices += sources.url_choices(url, downloads)
    return choices


def _offloading(engine: Engine, tenant: Tenant) -> list[Choice]:
    if not tenant.gpu_memory:
        return []
    if "'auto'" in engine.options["--gpu-layers"].help:
        return [Choice("--gpu-layers", ("auto",), "as many layers as fit run on the GPU")]
    return [Choice("--gpu-layers", ("999",), "all layers run on the GPU")]


def _fitting(engine: Engine, settings: Settings, size: Sequence[Choice]) -> list[Choice]:
    """To fit a model the engine loads it twice. On a CPU, that can only shorten a context."""
    fixed = settings.number("--ctx-size") or any(each.flag == "--ctx-size" for each in size)
    if engine.cpu_only and fixed and not settings.on("--rpc"):
        return [Choice("--fit", ("off",), "nothing is left to fit, so the start is quicker")]
    return []
