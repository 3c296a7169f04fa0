"""The servers that are started, in order of importance, and the loads that each of them gets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bench.gpu.traffic import Load

FRONTS, LAYOUTS, LEVERS, SMALL = (
    "The gateway beside nginx",
    "A cache for each slot, or a shared one",
    "What `tune` tries, with `CTX_SIZE=4096`",
    "A small model, where the front's own cost shows",
)

_CONTEXT = ("--ctx-size", "4096")
_SHORT_CHAT = 512  # This many tokens hold one, so that 128 slots fit on a card of 16 GB.


@dataclass(frozen=True)
class Setup:
    table: str
    label: str
    model: str
    loads: Sequence[Load]
    arguments: Sequence[str] = ()
    is_nginx: bool = False
    replicas: int | None = None
    baseline: str = ""  # the label of the setup that it is compared with


def chats(callers: int) -> Load:
    return Load(f"{callers} caller{'s' * (callers > 1)}", callers)


def full_plan(model: str, small_model: str, gpus: Sequence[str]) -> list[Setup]:
    shared = Load("Shared prompt", 32, own_words=20, shared_words=1500, tokens=(25, 75))
    rag = Load("RAG", 8, own_words=800, tokens=(25, 75))
    alone_again = Load("1 caller, after 64", 1)  # A shared cache still holds the others' tokens.
    # nginx's engine goes on with queued requests whose callers have left, so most callers are last.
    loads = [chats(1), chats(8), shared, rag, chats(64), alone_again, chats(256)]
    setups = _fronts(FRONTS, model, loads, "nothing set")
    setups += _fronts(FRONTS, model, loads, "CTX_SIZE=4096", *_CONTEXT)
    one_gpu = ("--device", gpus[0]) if gpus else ()  # A replica on each would multiply the slots.
    for slots in (32, 64, 128):
        busy = [Load("Half of the slots busy", slots // 2), Load("All slots busy", slots)]
        size = ("--parallel", str(slots), "--ctx-size", str(slots * _SHORT_CHAT), *one_gpu)
        setups.append(own := Setup(LAYOUTS, f"{slots} separate", model, busy, size))
        sharing = (*size, "--kv-unified")
        setups.append(Setup(LAYOUTS, f"{slots} shared", model, busy, sharing, baseline=own.label))
    lever = Setup(LEVERS, "", model, [chats(64)], _CONTEXT, baseline=setups[3].label)
    cards = len(gpus) or 1
    tiny_cache = (*_CONTEXT, "--cache-ram", "1")
    setups += [
        replace(lever, label="CACHE_RAM=1", loads=[rag, chats(64)], arguments=tiny_cache),
        replace(lever, label="BACKEND_SAMPLING=true", arguments=(*_CONTEXT, "--backend-sampling")),
        *(replace(lever, label=f"{n * cards} replicas", replicas=n * cards) for n in (2, 4)),
    ]
    return setups + _fronts(SMALL, small_model, [chats(64), chats(256)], "small model", *_CONTEXT)


def tiny_plan() -> list[Setup]:
    """This takes every path of the run in a few seconds of a CPU."""
    loads = [Load("2 callers", 2, shared_words=4, tokens=(20, 60))]
    return _fronts(FRONTS, "tiny", loads, "tiny", "--ctx-size", "512", "--threads", "1")


def _fronts(table: str, model: str, loads: list[Load], label: str, *arguments: str) -> list[Setup]:
    nginx = Setup(table, f"nginx, {label}", model, loads, arguments, is_nginx=True)
    return [nginx, replace(nginx, label=f"gateway, {label}", is_nginx=False, baseline=nginx.label)]
