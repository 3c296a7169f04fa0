"""Gather what /metrics shows of the models. A router asks for this twenty times a second."""

import asyncio
import math
import time
from collections.abc import Iterable, Mapping

from llama_gateway.models.model import Model
from llama_gateway.models.registry import Registry
from llama_gateway.models.status import Monitor
from llama_gateway.replicas.replica import Replica
from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.types import Capacity
from llama_gateway.telemetry import page
from llama_gateway.telemetry.exposition import Family
from llama_gateway.telemetry.page import Load, ModelSnapshot
from llama_gateway.telemetry.status import ReplicaStatus

_ENGINE_SECONDS = 0.2  # A scrape waits this long at most for an idle engine's own series.
_PROC_SECONDS = 5  # Reading /proc costs more than all the rest, so its figures are kept this long.


class Scraper:
    def __init__(self, registry: Registry, monitor: Monitor) -> None:
        self._registry = registry
        self._monitor = monitor
        self._read_at = -math.inf
        self._memory: Mapping[Replica, int] = {}
        self._process: list[Family] = []

    async def page(self, only_key: str | None) -> bytes:
        """All that waits comes first, so that the counts are those of the moment of the answer."""
        registry = self._registry
        serving = [each for model in registry.models.values() for each in model.serving]
        if readings := [it for each in serving if each.engine and (it := each.engine.refresh())]:
            await asyncio.wait(readings, timeout=_ENGINE_SECONDS)
        has_new = any(each.supervisor and each not in self._memory for each in serving)
        if has_new or time.monotonic() > self._read_at + _PROC_SECONDS:
            self._read_at, self._memory = time.monotonic(), await self._monitor.memory()
            self._process = page.read_process()
        models = [
            _snapshot(model, self._monitor.replicas(model, self._memory))
            for model in registry.models.values()
        ]
        buffered = registry.budget.bodies
        return page.render(registry.metrics, models, buffered, self._process, only_key)


def _snapshot(model: Model, replicas: list[ReplicaStatus]) -> ModelSnapshot:
    engines, features = [each.engine for each in model.serving if each.engine], model.features
    return ModelSnapshot(
        name=model.name,
        is_default=model.spec.is_default,
        generates=model.spec.is_engine and features.generates,
        model=features.model,
        context=features.context,
        slots=model.slots,
        load=_load(model),
        restarts=None if model.spec.url else model.crashes.restarts,
        engine_build=engines[-1].build if engines else "",
        series=model.series.scrape([each.series for each in engines]),
        replicas=replicas,
    )


def _load(model: Model) -> Load:
    scheduler, adapters = model.queue.scheduler, model.spec.all_adapters
    states = [each for each in scheduler.replicas.values() if each.is_open]

    def names_of(grants: Iterable[Grant]) -> set[str]:
        used = {grant.demand.adapter_name for grant in grants} if adapters else set()
        return {name for each in used & adapters.keys() for name in adapters[each].names}

    # An engine runs one adapter at a time. The picker counts names, and an adapter may have two.
    most_names = max((len(each.names) for each in adapters.values()), default=0)
    return Load(
        waiting=model.waiting,
        running=len(scheduler.running),
        is_ready=bool(states),
        cache_tokens=sum(_cache_tokens(each.capacity) for each in states),
        used_tokens=sum(grant.tokens for each in states for grant in each.running),
        most_adapters=len(states) * most_names,
        running_adapters=names_of(scheduler.running),
        waiting_adapters=names_of(scheduler.waiting),
    )


def _cache_tokens(capacity: Capacity) -> int:
    return capacity.shared_tokens or capacity.slots * capacity.context
