"""The quick half of planning: divide memory and cores among engines, and plan each one.

This runs in the serving process, so it does no I/O and imports no heavy library.
"""

import logging
from collections.abc import Sequence

from llama_supervisor.machine import Machine
from llama_supervisor.models.types import ModelFiles
from llama_supervisor.plan import memory
from llama_supervisor.plan.command import build_plan
from llama_supervisor.plan.describe import capacity
from llama_supervisor.plan.memory import MIB
from llama_supervisor.plan.model_flags import model_choices, modes
from llama_supervisor.plan.slots import size_engine
from llama_supervisor.plan.types import Choice, EnginePlan, ResolvedEngine

log = logging.getLogger(__name__)


def plan_engines(
    engines: Sequence[ResolvedEngine],
    sockets: Sequence[str],
    machine: Machine,
    available: int | None,
    prompt_folder: str,
) -> list[EnginePlan]:
    """Plan each engine. Together they may use `available` bytes, or None if that is unknown."""
    shares = _divide_memory(engines, available)
    shortfall = 0 if available is None else sum(size for _, size in shares) - available
    if shortfall > 0 and machine.memory:
        log.warning(
            "The models and their context may need about %d MiB more than %s, %d MiB. If the "
            "engine is killed, lower --ctx-size, use a smaller quantization or add memory.",
            *(-(-shortfall // MIB), machine.memory_reason, machine.memory // MIB),
        )
    plans = []
    for engine, socket, threads, (sizing, size) in zip(
        engines, sockets, _threads(engines, machine), shares, strict=True
    ):
        defaults = [*model_choices(engine), *threads, *sizing]
        defaults += _gpu_layers(engine) + _short_batch(engine) + _fit(engine, sizing)
        plans.append(build_plan(engine, socket, prompt_folder, defaults, size))
        log.info("%s: %s", engine.name, capacity(plans[-1]))
    return plans


def _divide_memory(
    engines: Sequence[ResolvedEngine], available: int | None
) -> list[tuple[Sequence[Choice], int]]:
    """Return each engine's sizing flags, and the bytes that are promised to it."""
    left = (available or 0) - sum(map(_loaded_bytes, engines))
    shares: list[tuple[Sequence[Choice], int]] = []
    # The first engine is sized last, so that it gets whatever the others did not need.
    for index, engine in reversed(list(enumerate(engines))):
        unreserved = left - sum(map(_reserved_bytes, engines[: index + 1]))
        room = None if available is None else unreserved // (index + 1) + _reserved_bytes(engine)
        sizing = size_engine(engine.flags, engine.files, room, engine.gpu_memory)
        # An engine whose needs cannot be estimated is promised all of its room.
        taken = max(room or 0, 0) if sizing.needs is None else sizing.needs
        left -= taken
        shares.insert(0, (sizing.choices, _loaded_bytes(engine) + taken))
    return shares


def _loaded_bytes(engine: ResolvedEngine) -> int:
    """Weights that run on a GPU do not stay in the host's memory, so they are not counted."""
    files = ModelFiles(None) if engine.gpu_memory else engine.files
    return memory.loaded_bytes(files) + engine.adapter_bytes


def _reserved_bytes(engine: ResolvedEngine) -> int:
    """The KV cache for the user's own --ctx-size, which is set aside before memory is divided."""
    per_token = None if engine.gpu_memory else memory.token_bytes(engine.files, engine.flags)
    return (per_token or 0) * (engine.flags.number("--ctx-size") or 0)


def _threads(engines: Sequence[ResolvedEngine], machine: Machine) -> list[tuple[Choice, ...]]:
    """Divide the cores by model size, since engines that share a core run several times slower."""
    if machine.cores is None:
        return [()] * len(engines)
    sizes = [engine.files.model.size if engine.files.model else 1 for engine in engines]
    asked = [max(engine.flags.number("--threads") or 0, 0) for engine in engines]
    counts = [
        own or max(1, machine.cores * size // max(sum(sizes), 1))
        for own, size in zip(asked, sizes, strict=True)
    ]
    if unasked := [index for index, own in enumerate(asked) if not own]:
        largest = max(unasked, key=sizes.__getitem__)
        counts[largest] = max(1, counts[largest] + machine.cores - sum(counts))
    why = machine.cores_reason + (f", for {len(engines)} engines" if len(engines) > 1 else "")
    return [(Choice("--threads", (str(count),), why),) for count in counts]


def _gpu_layers(engine: ResolvedEngine) -> list[Choice]:
    if not engine.gpu_memory:
        return []
    if "'auto'" in engine.binary.options["--gpu-layers"].help:
        return [Choice("--gpu-layers", ("auto",), "as many layers as fit run on the GPU")]
    return [Choice("--gpu-layers", ("999",), "all layers run on the GPU")]


def _short_batch(engine: ResolvedEngine) -> list[Choice]:
    """Every stream waits while a batch is prefilled, which takes seconds on a CPU."""
    flags, files = engine.flags, engine.files
    # Images, embeddings and drafted tokens cannot always be split over batches.
    whole = files.projector or files.draft or flags.on("--spec-type")
    if engine.gpu_memory or whole or any(modes(flags, files.model)) or flags.on("--ubatch-size"):
        return []
    return [Choice("--batch-size", ("256",), "a long prompt pauses other streams only briefly")]


def _fit(engine: ResolvedEngine, sizing: Sequence[Choice]) -> list[Choice]:
    """--fit loads the model twice, and on a CPU all it can do is shorten an unset context."""
    fixed = engine.flags.number("--ctx-size") or any(each.flag == "--ctx-size" for each in sizing)
    if engine.binary.cpu_only and fixed and not engine.flags.on("--rpc"):
        return [Choice("--fit", ("off",), "nothing is left to fit, so the start is quicker")]
    return []
