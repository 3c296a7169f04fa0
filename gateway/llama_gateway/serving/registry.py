"""The models that are loaded, and which of them serves each route. It may be empty."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from llama_gateway.config import ModelSpec
from llama_gateway.errors import GatewayError, shutting_down
from llama_gateway.loading.client import resolve_in_child
from llama_gateway.loading.plan import (
    ModelPlan,
    engine_specs,
    plan_models,
    socket_paths,
    unresolved_plan,
)
from llama_gateway.loading.report import memory_report
from llama_gateway.routes import Route
from llama_gateway.serving.budget import Budget
from llama_gateway.serving.catalog import Catalog
from llama_gateway.serving.model import Model, ModelState
from llama_gateway.serving.prompts.store import PromptStore
from llama_gateway.serving.recovery import Recovery
from llama_gateway.serving.replica import Replica
from llama_gateway.serving.request import Request
from llama_gateway.serving.surroundings import PROMPT_FOLDER
from llama_gateway.settings import Settings
from llama_gateway.telemetry.metrics import Metrics
from llama_gateway.telemetry.page import ModelSnapshot
from llama_supervisor.errors import StartupError
from llama_supervisor.machine import Machine, is_in_memory
from llama_supervisor.plan.types import ResolvedEngine
from llama_supervisor.process.disk import FileChangedError
from llama_supervisor.process.supervisor import State

log = logging.getLogger(__name__)


class Registry:
    def __init__(
        self, settings: Settings, machine: Machine, metrics: Metrics, socket_folder: str
    ) -> None:
        self.prompt_folder = Path(socket_folder, PROMPT_FOLDER)
        self.prompt_folder.mkdir(mode=0o700, exist_ok=True)
        in_memory = is_in_memory(self.prompt_folder.resolve())
        self.budget = Budget(machine.memory, prompts_in_memory=in_memory)
        self.store = PromptStore(self.prompt_folder, self.budget)
        metrics.prompt_bytes.set_function(lambda: self.store.size)
        self.models: dict[str, Model] = {}  # These are loading or ready.
        self.catalog = Catalog()
        self.default: Model | None = None  # It serves the routes that no other model declares.
        self.keys: Sequence[str] = ()  # They still apply after their model is unloaded.
        # This is set once a model that is not optional has spent its restarts.
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._settings = settings
        self._machine = machine
        self.metrics = metrics
        self._socket_path = socket_paths(socket_folder)
        self._draining: set[Model] = set()
        self._recoveries: dict[Model, Recovery] = {}

    async def load(
        self,
        specs: Sequence[ModelSpec],
        on_planned: Callable[[], None] = lambda: None,
        *,
        may_pause: bool = False,
    ) -> None:
        """Return once these models are ready. A loaded model of the same name is replaced.

        Models that are loaded together share the memory that is left, and begin to serve
        together. If one of them raises StartupError, nothing has changed. A new optional model
        is the exception: nobody waits for its engine, and its routes answer 503 until it is up.

        With `may_pause`, a replaced model stops first if its successor needs its memory. If the
        successor then fails, the model is left without an engine.
        """
        optional = [spec for spec in specs if spec.optional and spec.name not in self.models]
        engines = await self._resolve([spec for spec in specs if spec not in optional])
        unresolved: dict[str, Exception] = {}
        for spec in optional:
            try:
                engines |= await self._resolve([spec])
            except StartupError as error:
                unresolved[spec.name] = error
        for spec in specs if may_pause else ():
            model = self.models.get(spec.name)
            if model and not _fits_beside(engines.get(spec.name), model.replica, self.budget):
                await model.make_way()
        plans = self._plan([spec for spec in specs if spec.name not in unresolved], engines)
        plans += [unresolved_plan(spec) for spec in specs if spec.name in unresolved]
        spec_of = {spec.name: spec for spec in specs}
        added = dict(self._add_replica(spec_of[plan.name], plan) for plan in plans)
        new = {model: each for model, each in added.items() if spec_of[model.name] not in optional}
        for model in added.keys() - new.keys():
            self._start_optional(model, unresolved.get(model.name))
        self._index()
        on_planned()
        try:
            await asyncio.gather(*(replica.start() for replica in new.values()))
        except BaseException:
            await asyncio.gather(*(self._retire(*each) for each in added.items()))
            raise
        for model in new:
            model.spec = spec_of[model.name]
        old = {model: model.switch_to(replica) for model, replica in new.items()}
        self._index()
        await asyncio.gather(*(self._retire(m, r) for m, r in old.items() if r is not m.replica))

    async def unload(self, name: str) -> None:
        """Take no more requests for a model, finish those that it has, and free its memory."""
        model = self.models.pop(name)
        self._draining.add(model)
        self._index()
        try:
            await self._recoveries[model].stop()
            model.refuse_if_stopped()
            await model.drain()
        finally:
            await self._stop(model)

    async def close(self) -> None:
        await asyncio.gather(*map(self._stop, [*self.models.values(), *self._draining]))

    async def snapshots(self) -> list[ModelSnapshot]:
        return await asyncio.gather(*(model.snapshot() for model in self.models.values()))

    def route(self, path: str) -> Route:
        if (route := self.catalog.routes.get(path)) is None:
            message = (
                f"{path[:200]!r} is not a route. Use one of: {', '.join(self.catalog.routes)}."
            )
            raise GatewayError(400, "unknown_route", message)
        return route

    def ready(self, name: str | None) -> Model | None:
        model = self.models.get(name) if name else None
        return model if model and model.state is ModelState.READY else None

    async def acquire(self, name: str, request: Request) -> Model | None:
        """The model of a catalog entry, which is not unloaded until the request has ended."""
        if model := self.ready(name):
            model.hold(request)
        return model

    async def _resolve(self, specs: Sequence[ModelSpec]) -> dict[str, ResolvedEngine]:
        wanted = await asyncio.to_thread(engine_specs, specs)  # This looks at the disk.
        return {each.name: each for each in await resolve_in_child(wanted, self._settings.engine)}

    def _plan(
        self, specs: Sequence[ModelSpec], engines: Mapping[str, ResolvedEngine]
    ) -> list[ModelPlan]:
        names = {spec.name for spec in specs}
        staying = [model.plan for model in self.models.values() if model.name not in names]
        in_order = [engines[spec.name] for spec in specs if spec.is_engine]
        plans = plan_models(
            *(specs, in_order, self._machine, self.budget.available),
            *(self._socket_path, str(self.prompt_folder), self.budget.gpus_promised),
        )
        for line in memory_report(self._machine, self.budget.set_aside, [*staying, *plans]):
            log.info("%s", line)
        return plans

    def _add_replica(self, spec: ModelSpec, plan: ModelPlan) -> tuple[Model, Replica]:
        if model := self.models.get(plan.name):
            return model, model.add_replica(plan)
        new = Model(
            *(spec, plan, self._settings, self.budget, self.store, self.metrics),
            *(self._index, self._on_trouble),
        )
        self.models[plan.name] = new
        self._recoveries[new] = Recovery(new, lambda: self.load([new.spec], may_pause=True))
        self.metrics.declare(plan.name)
        return new, new.replica

    def _start_optional(self, model: Model, problem: Exception | None) -> None:
        model.switch_to(model.replica)
        model.refuse_if_stopped()
        if problem:
            model.replica.ask_to_be_replaced(problem)
        else:
            self._recoveries[model].start_in_background()

    async def _retire(self, model: Model, replica: Replica) -> None:
        if replica is model.replica:  # The model has no other.
            await self._stop(model)
        else:
            await replica.drain()
            await model.remove_replica(replica)

    async def _stop(self, model: Model) -> None:
        if self.models.get(model.name) is model:
            del self.models[model.name]
            self._index()
        if recovery := self._recoveries.pop(model, None):
            await recovery.stop()
        await model.stop()
        self._draining.discard(model)
        if model.name not in self.models:
            self.metrics.forget(model.name)

    def _index(self) -> None:
        models = self.models.values()
        self.catalog = Catalog([model.entry for model in models if self.ready(model.name)])
        self.default = self.ready(self.catalog.default)
        for model in models:  # /metrics is served while models load, so it needs the keys then.
            if model.plan.is_default and model.plan.engine:
                self.keys = model.plan.engine.api_keys

    def _on_trouble(self, model: Model, trouble: Exception) -> None:
        if self.models.get(model.name) is not model:  # It is being unloaded.
            model.refuse_if_stopped()
        elif model.spec.optional or isinstance(trouble, FileChangedError):
            self._recoveries[model].begin()
        else:
            model.queue.close(shutting_down())
            if not self.failure.done():
                self.failure.set_result(trouble)


def _fits_beside(new: ResolvedEngine | None, old: Replica, budget: Budget) -> bool:
    """Whether the new engine would get as much memory as the old has, while that still serves."""
    before = old.plan.engine
    if not (new and before) or new.gpus or old.state is not State.READY:
        return False
    sizes = [files.model.size if files.model else 0 for files in (new.files, before.files)]
    needed = before.memory + max(0, sizes[0] - sizes[1])
    return budget.available is None or budget.available >= needed
