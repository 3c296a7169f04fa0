"""The workloads, and the report's rows with their targets."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from bench.compare import overhead, traffic
from bench.compare.columns import (
    BARE,
    CEILING,
    DEADLINE,
    FLAGS,
    GATEWAY,
    NGINX,
    OLLAMA,
    RELEASE,
    TUNED,
    Setup,
)
from bench.compare.natural import SHAPES, WARM
from bench.compare.trial import Workload
from bench.models import large_model
from tests.support.real_models import embedding_model

_CONTEXT = ("CTX_SIZE", "4096")
_LARGE = Setup(large_model, memory=16 * 2**30)
_STAND_IN = Setup(stand_in=True)
_SLOT_COUNTS = (2, 4, 8, 16)
_FRONTS = (NGINX, RELEASE, GATEWAY)
# nginx has no deadline to set, so its cells serve both overload rows.
_OVERLOADED = (NGINX, FLAGS, RELEASE, GATEWAY, DEADLINE)
CEILING_WORKLOAD = "1.7b-ceiling"


def _headline(name: str, seconds: float) -> Workload:
    columns = (OLLAMA, NGINX, RELEASE, GATEWAY, TUNED)
    return Workload(
        SHAPES[name].steps, seconds, _LARGE, columns, shares_server=True, counts_prefill=True
    )


def _documents_in(slots: int) -> Workload:
    setup = Setup(settings=(("CTX_SIZE", str(4096 * slots)), ("PARALLEL", str(slots))))
    return Workload(traffic.shared_documents, 17, setup, _FRONTS, once=True)


WORKLOADS = {
    "1.7b-16-callers": _headline("1.7b-16-callers", 54),
    "1.7b-rag": _headline("1.7b-rag", 33),
    "1.7b-one-caller": _headline("1.7b-one-caller", 13),
    "1.7b-shared-prompt": _headline("1.7b-shared-prompt", 35),
    CEILING_WORKLOAD: Workload(None, 40, _LARGE, (CEILING,)),
    # nginx's four slots share the context, and need this much for four such prompts.
    "shared-prompt": Workload(
        traffic.shared_prompt, 17, Setup(settings=(("CTX_SIZE", "8192"),)), counts_prefill=True
    ),
    "long-prompt": Workload(traffic.long_prompt, 20, columns=_FRONTS, interleaved=True),
    "distinct": Workload(traffic.distinct_prompts, 22, columns=_FRONTS, interleaved=True),
    "16-callers": Workload(traffic.sixteen_callers, 13),
    "documents": Workload(traffic.shared_documents, 17, counts_prefill=True),
    "chats": Workload(traffic.multi_turn, 8),
    "overload": Workload(traffic.overload, 35, columns=_OVERLOADED, sheds_load=True),
    "overload-long": Workload(
        partial(traffic.overload, length=500), 35, columns=_OVERLOADED, sheds_load=True, once=True
    ),
    "one-cpu": Workload(traffic.one_cpu, 15, Setup(one_cpu=True), interleaved=True),
    "hop": Workload(overhead.hop, 2, _STAND_IN, (BARE, *_FRONTS), interleaved=True),
    "events": Workload(overhead.events, 4, _STAND_IN, _FRONTS, interleaved=True),
    "ping": Workload(overhead.ping_in_burst, 4, sheds_load=True),
    "start": Workload(overhead.start, 0, columns=(BARE, *_FRONTS), repeats=4),
    "soak": Workload(overhead.soak, 90, _STAND_IN, (GATEWAY,), once=True),
    "few-callers": Workload(traffic.few_callers, 7, interleaved=True),
    "mixed": Workload(traffic.mixed_lengths, 14),
    "embeddings": Workload(
        traffic.embeddings,
        5,
        Setup(embedding_model, (_CONTEXT, ("EMBEDDINGS", "true"))),
        path="/v1/embeddings",
        interleaved=True,
    ),
    "no-max-tokens": Workload(
        traffic.no_max_tokens,
        13,
        Setup(settings=(_CONTEXT, ("KV_UNIFIED", "true"))),
        interleaved=True,
    ),
    **{f"documents-{slots}": _documents_in(slots) for slots in _SLOT_COUNTS},
}
GROUPS = {
    "headline": [name for name, each in WORKLOADS.items() if each.large],
    "small": [name for name, each in WORKLOADS.items() if not each.large],
}


@dataclass(frozen=True)
class Bound:
    at_least: float | None = None
    at_most: float | None = None


@dataclass(frozen=True)
class Row:
    """`ours` is compared with `baseline` sample by sample, or judged alone as a `value`."""

    label: str
    workload: str
    metric: str
    kind: Literal["ratio", "difference", "value"] = "ratio"
    target: Bound | None = None
    guard: Bound | None = None  # for the ratio to the release
    ours: str = GATEWAY
    baseline: str = NGINX


@dataclass(frozen=True)
class Headline:
    """The targets are multiples of nginx's generated tokens a second."""

    label: str
    workload: str
    default: float | None = None
    tuned: float | None = None
    metric: str = "tokens/s"


HEADLINES = [
    Headline("16 callers", "1.7b-16-callers", 1.2),
    Headline("16 callers, second wave", "1.7b-16-callers", metric=WARM),
    Headline("RAG", "1.7b-rag", 1.0),
    Headline("One caller", "1.7b-one-caller", 0.95, 0.95),
    Headline("Shared system prompt", "1.7b-shared-prompt", 2.1, 2.6),
]

KEPT = Bound(at_least=0.9)  # within a tenth of the release
_NO_DEARER = Bound(at_most=1.1)
_EVEN = Bound(at_least=0.95)


def _speed(label: str, workload: str, metric: str, target: float, ours: str = GATEWAY) -> Row:
    guard = KEPT if ours == GATEWAY else None  # The release column sets no deadline.
    return Row(label, workload, metric, "ratio", Bound(target), guard, ours)


ROWS = [
    _speed("Shared system prompt", "shared-prompt", "tokens/s", 1.9),
    Row("Shared system prompt", "shared-prompt", "tokens prefilled", "value", Bound(at_most=2000)),
    Row("A long prompt among streams", "long-prompt", "pause ms", target=Bound(at_most=1 / 3)),
    Row("A long prompt among streams", "long-prompt", "prefill tokens/s", target=_EVEN),
    Row("A long prompt alone", "long-prompt", "lone prefill tokens/s", target=_EVEN),
    Row("Prompts that share nothing", "distinct", "answers/s", guard=Bound(0.98)),
    _speed("16 callers", "16-callers", "tokens/s", 1.9),
    _speed("Shared documents", "documents", "answers/s", 1.8),
    Row("Shared documents", "documents", "tokens prefilled", guard=_NO_DEARER),
    _speed("Multi-turn chats", "chats", "tokens/s", 0.95),
    _speed("Overload, deadline set", "overload", "answers in time", 6, DEADLINE),
    _speed("Overload, nothing set", "overload", "answers in time", 6),
    Row("Long prompts, deadline set", "overload-long", "answers in time", "value", ours=DEADLINE),
    Row("Long prompts, nothing set", "overload-long", "answers in time", "value", guard=KEPT),
    _speed("One CPU", "one-cpu", "answers/s", 1.35),
    Row("Added latency", "hop", "median ms", "difference"),
    Row("Added latency, against no front", "hop", "median ms", "difference", baseline=BARE),
    Row("CPU for a stream", "events", "µs/event", "ratio", Bound(at_most=3.5), _NO_DEARER),
    Row("CPU for a whole answer", "events", "µs/token", "difference"),
    Row("/ping in a burst of 500", "ping", "p99 ms", "value", Bound(at_most=50)),
    Row("Start to ready", "start", "seconds", "difference", baseline=BARE),
    Row("The front's memory", "start", "idle MB", "value", Bound(at_most=80), _NO_DEARER),
    Row("100,000 requests", "soak", "growth MB", "value", Bound(at_most=2)),
    _speed("4 callers, streaming", "few-callers", "tokens/s", 0.95),
    _speed("Mixed lengths", "mixed", "tokens/s", 0.95),
    _speed("Embeddings", "embeddings", "answers/s", 0.95),
    _speed("No max_tokens, shared cache", "no-max-tokens", "tokens/s", 0.95),
    *(
        _speed(f"Shared documents, {slots} slots", f"documents-{slots}", "answers/s", 0.95)
        for slots in _SLOT_COUNTS
    ),
]
