"""The workloads, and the report's rows with their targets."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from bench.compare import overhead, traffic
from bench.compare.columns import BARE, DEADLINE, FLAGS, GATEWAY, NGINX, Setup
from bench.compare.trial import Workload
from tests.support.real_models import embedding_model

_CONTEXT = ("CTX_SIZE", "4096")
_STAND_IN = Setup(stand_in=True)
_SLOT_COUNTS = (2, 4, 8, 16)
# nginx has no deadline to set, so its cells serve both overload rows.
_OVERLOADED = (NGINX, FLAGS, GATEWAY, DEADLINE)


def _documents_in(slots: int) -> Workload:
    setup = Setup(settings=(("CTX_SIZE", str(4096 * slots)), ("PARALLEL", str(slots))))
    return Workload(traffic.shared_documents, setup, (NGINX, GATEWAY), once=True)


WORKLOADS = {
    "one-caller": Workload(traffic.one_caller, interleaved=True),
    "16-callers": Workload(traffic.sixteen_callers),
    "documents": Workload(traffic.shared_documents),
    "overload": Workload(traffic.overload, columns=_OVERLOADED, sheds_load=True),
    "overload-long": Workload(
        partial(traffic.overload, length=500), columns=_OVERLOADED, sheds_load=True, once=True
    ),
    "one-cpu": Workload(traffic.one_cpu, Setup(one_cpu=True), interleaved=True),
    "hop": Workload(overhead.hop, _STAND_IN, (BARE, NGINX, GATEWAY), interleaved=True),
    "events": Workload(overhead.events, _STAND_IN, (NGINX, GATEWAY), interleaved=True),
    "ping": Workload(overhead.ping_in_burst, sheds_load=True),
    "start": Workload(overhead.start, columns=(BARE, NGINX, FLAGS, GATEWAY), repeats=4),
    "soak": Workload(overhead.soak, _STAND_IN, (GATEWAY,), once=True),
    "few-callers": Workload(traffic.few_callers, interleaved=True),
    "mixed": Workload(traffic.mixed_lengths),
    "chats": Workload(traffic.multi_turn),
    "embeddings": Workload(
        traffic.embeddings,
        Setup(embedding_model, (_CONTEXT, ("EMBEDDINGS", "true"))),
        path="/v1/embeddings",
        interleaved=True,
    ),
    "no-max-tokens": Workload(
        traffic.no_max_tokens, Setup(settings=(_CONTEXT, ("KV_UNIFIED", "true"))), interleaved=True
    ),
    **{f"documents-{slots}": _documents_in(slots) for slots in _SLOT_COUNTS},
}


@dataclass(frozen=True)
class Row:
    """`ours` is compared with `baseline` sample by sample, or judged alone as a `value`."""

    label: str
    workload: str
    metric: str
    kind: Literal["ratio", "difference", "value"] = "ratio"
    at_least: float | None = None
    at_most: float | None = None
    ours: str = GATEWAY
    baseline: str = NGINX


ROWS = [
    Row("One caller", "one-caller", "tokens/s", at_least=0.98),
    Row("One caller, streaming", "one-caller", "streamed tokens/s", at_least=0.98),
    Row("One caller, streaming", "one-caller", "first token ms", "difference", at_most=2),
    Row("16 callers", "16-callers", "tokens/s", at_least=1.9),
    Row("Shared documents", "documents", "answers/s", at_least=1.8),
    Row("Overload, deadline set", "overload", "answers in time", at_least=6, ours=DEADLINE),
    Row("Overload, nothing set", "overload", "answers in time", at_least=6),
    Row("Long prompts, deadline set", "overload-long", "answers in time", "value", ours=DEADLINE),
    Row("Long prompts, nothing set", "overload-long", "answers in time", "value"),
    Row("One CPU", "one-cpu", "answers/s", at_least=1.35),
    Row("The hop", "hop", "median ms", "difference", at_most=0.5),
    Row("The hop, against no front", "hop", "median ms", "difference", baseline=BARE),
    Row("CPU for a stream", "events", "µs/event", at_most=3.5),
    Row("CPU for a whole answer", "events", "µs/token", "difference"),
    Row("/ping in a burst of 500", "ping", "p99 ms", "value", at_most=50),
    Row("Start to ready", "start", "seconds", "difference", at_most=0.7, baseline=BARE),
    Row("The front's memory", "start", "idle MB", "value", at_most=80),
    Row("100,000 requests", "soak", "growth MB", "value", at_most=2),
    Row("4 callers, streaming", "few-callers", "tokens/s", at_least=0.95),
    Row("Mixed lengths", "mixed", "tokens/s", at_least=0.95),
    Row("Multi-turn chats", "chats", "tokens/s", at_least=0.95),
    Row("Embeddings", "embeddings", "answers/s", at_least=0.95),
    Row("No max_tokens, shared cache", "no-max-tokens", "tokens/s", at_least=0.95),
    *(
        Row(f"Shared documents, {slots} slots", f"documents-{slots}", "answers/s", at_least=0.95)
        for slots in _SLOT_COUNTS
    ),
]
