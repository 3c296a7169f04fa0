"""Read the state of the models for the status page. It changes nothing."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import compress
from typing import Any
from urllib.parse import quote

from llama_gateway.calls.request import Request
from llama_gateway.config.keyring import Caller
from llama_gateway.models.model import Model, Phase
from llama_gateway.models.registry import Registry
from llama_gateway.models.reload import Reloader
from llama_gateway.planning.plan import total_need
from llama_gateway.replicas.replica import Replica
from llama_gateway.telemetry.history import SAMPLE_SECONDS, History
from llama_gateway.telemetry.listing import Viewer
from llama_gateway.telemetry.status import ModelStatus, ReplicaStatus, Stage, document
from llama_supervisor.process.supervisor import State
from llama_supervisor.sizing.estimate import HOST

_PHASES = {Phase.STARTING: "loading", Phase.READY: "loading", Phase.DRAINING: "draining"}
_STILL_SECONDS = 8  # An engine that holds work for this long without using the CPU is frozen.
_HEALTH_SECONDS = 3


class Monitor:
    def __init__(self, registry: Registry, reloader: Reloader) -> None:
        self.stage: Stage = "loading"
        self._began = time.monotonic()
        self.history = History(self._began)
        self.open: set[Request] = set()  # Callers' requests are here until they end.
        self._registry = registry
        self._reloader = reloader
        asyncio.get_running_loop().call_later(SAMPLE_SECONDS, self._sample)

    async def report(self, wanted: str, caller: Caller, hosted: str | None) -> dict[str, Any]:
        """`hosted` is the only model that the caller of a multi-model endpoint may see."""
        registry = self._registry
        allowed = None if caller.models is None else registry.catalog.expand(caller.models)
        viewer = Viewer(None if caller.is_admin else caller.id, hosted, allowed)
        up = [it for model in registry.models.values() for it in model.queue.open_replicas]
        answers = await asyncio.gather(*map(_is_mute, up))
        mute, memory = set(compress(up, answers)), await self.memory()
        models = [
            replace(self._status(name, memory, mute), adapters=adapters, web_ui=self._ui(name))
            for name, adapters in self._visible(viewer).items()
        ]
        now = time.monotonic()
        # A hosted model may have the name of one that was unloaded, whose requests are not its own.
        since = model.ready_at if (model := registry.ready(hosted)) else 0
        lists = self.history.lists(now, wanted, viewer, since)
        unfinished = [each.so_far(now) for each in self.open if viewer.sees(each.record)]
        reload = self._reloader.last if viewer.sees_all_models else None  # It names any model.
        uptime = now - self._began
        return document(self.stage, uptime, models, self.history, lists, reload, unfinished, wanted)

    def _sample(self) -> None:
        asyncio.get_running_loop().call_later(SAMPLE_SECONDS, self._sample)
        models = self._registry.models.values()
        running = [grant for model in models for grant in model.queue.scheduler.running]
        waiting, tokens = sum(each.waiting for each in models), sum(g.generated for g in running)
        self.history.sample(time.monotonic(), len(running), waiting, tokens)

    async def memory(self) -> dict[Replica, int]:
        replicas = [each for model in self._registry.models.values() for each in model.replicas]
        return await asyncio.to_thread(_read_memory, replicas)

    def _visible(self, viewer: Viewer) -> dict[str, list[str]]:
        """The models that it may use, directly or through an adapter, with those adapters."""
        registry, visible = self._registry, {}
        specs = {name: each.spec for name, each in registry.models.items()}
        for name, spec in {**registry.declared, **specs}.items():
            usable = (each for each in spec.all_adapters.values() if viewer.may_use(each.name))
            adapters = [name for each in usable for name in each.names]
            if viewer.hosted in (None, name) and (adapters or viewer.may_use(name)):
                visible[name] = adapters
        return visible

    def _ui(self, name: str) -> str | None:
        registry = self._registry
        spec, model = registry.declared.get(name), registry.ready(name)
        if not (spec and spec.is_engine and self.stage == "serving"):
            return None
        if not (model.features.generates if model else spec.on_demand and spec.kind is None):
            return None
        # A browser sends no key for the UI's files, and only the main engine may serve those then.
        if registry.keys.is_required and not (registry.default and registry.default.plan.api_key):
            return None
        return "./" if spec.is_default else f"ui/{quote(name, safe='')}/"

    def _status(self, name: str, memory: Mapping[Replica, int], mute: set[Replica]) -> ModelStatus:
        now, state = time.monotonic(), self._registry.state(name)
        if (model := self._registry.models.get(name)) is None:
            return ModelStatus(name, state)
        scheduler, replicas = model.queue.scheduler, self.replicas(model, memory, mute)
        arrivals = [grant.arrived for grant in scheduler.waiting]
        arrivals += [] if model.is_loaded else [request.began for request in model.requests]
        return ModelStatus(
            name=name,
            state=state,
            required=not (model.spec.optional or model.spec.on_demand),
            model=model.features.model,
            context=model.features.context,
            slots=model.slots if state in ("ready", "restarting") else 0,
            running=len(scheduler.running),
            prefilling=sum(grant.first_token is None for grant in scheduler.running),
            waiting=model.waiting,
            longest_wait_seconds=_since(min(arrivals, default=None), now),
            memory_bytes=sum(each.memory_bytes for each in replicas) or None,
            planned_memory_bytes=total_need([each.plan for each in model.replicas])[HOST] or None,
            restarts=None if model.spec.url else model.crashes.restarts,
            seconds_since_restart=_since(model.crashes.latest, now),
            replicas=replicas,
        )

    def replicas(
        self, model: Model, memory: Mapping[Replica, int], mute: Collection[Replica] = ()
    ) -> list[ReplicaStatus]:
        """One for each process, and one for each place that is empty after a failure."""
        scheduler, statuses = model.queue.scheduler, []
        for each, phase in model.replicas.items():
            state = _PHASES.get(phase, "ready" if each.state is State.READY else "restarting")
            running = [grant for grant in scheduler.running if grant.replica is each]
            silent, still = each.watchdog.silence if each.state is State.READY else (0, 0)
            is_stuck = each.engine is not None and still > _STILL_SECONDS
            devices = sorted(each.plan.need.keys() - {HOST})
            statuses.append(
                ReplicaStatus(
                    *(each.plan.index, state, devices),
                    *(each.features.slots, len(running), memory.get(each, 0)),
                    prefilling=sum(grant.first_token is None for grant in running),
                    silent_seconds=silent,
                    frozen=is_stuck or (each in mute and state == "ready"),
                )
            )
        goal, taken = self._registry.reconciler.goal(model.name), {s.index for s in statuses}
        for plan in goal.plans if goal else ():
            if goal and plan.index in goal.failed.keys() - taken:
                statuses.append(
                    ReplicaStatus(plan.index, "failed", sorted(plan.need.keys() - {HOST}))
                )
        return sorted(statuses, key=lambda each: each.index)


async def _is_mute(replica: Replica) -> bool:
    """The watchdog sees only an engine that holds work, so an idle one is asked for its health."""
    if not replica.engine or replica.is_busy:
        return False
    try:
        async with asyncio.timeout(_HEALTH_SECONDS):
            await replica.upstream.ask("/health")
    except TimeoutError:
        return True
    return False


def _read_memory(replicas: Iterable[Replica]) -> dict[Replica, int]:
    """This reads /proc, so it runs in a thread. Replicas that map the same files divide them."""
    children = {each: each.supervisor.child for each in replicas if each.supervisor}
    alive = {each: it for each, it in children.items() if it and not it.exit.done()}
    sharers, memory = Counter(each.files for each in alive), {}
    for each, child in alive.items():
        count = sharers[each.files] if each.files else 1
        others_part = child.mapped_memory() * (count - 1) // count if count > 1 else 0
        memory[each] = max(0, child.memory() - others_part)
    return memory


def _since(moment: float | None, now: float) -> float | None:
    return None if moment is None else round(now - moment, 3)
