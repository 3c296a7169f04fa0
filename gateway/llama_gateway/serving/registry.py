"""The models that are loaded, and which of them serves each route. It may be empty."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from llama_gateway.config import ModelSpec
from llama_gateway.errors import GatewayError
from llama_gateway.loading.client import resolve_in_child
from llama_gateway.loading.plan import ModelPlan, engine_specs, plan_models, socket_paths
from llama_gateway.loading.report import memory_report
from llama_gateway.routes import ROUTES, Route
from llama_gateway.serving.budget import Budget
from llama_gateway.serving.model import Model, ModelState
from llama_gateway.serving.replica import Replica
from llama_gateway.settings import Settings
from llama_gateway.telemetry.metrics import Metrics
from llama_gateway.telemetry.page import ModelSnapshot
from llama_supervisor.machine import Machine, is_in_memory

log = logging.getLogger(__name__)


class Registry:
    def __init__(
        self, settings: Settings, machine: Machine, metrics: Metrics, socket_folder: str
    ) -> None:
        self.prompt_folder = Path(socket_folder, "prompts")
        self.prompt_folder.mkdir(mode=0o700, exist_ok=True)
        in_memory = is_in_memory(self.prompt_folder.resolve())
        self.budget = Budget(machine.memory, prompts_in_memory=in_memory)
        self.models: dict[str, Model] = {}  # These are loading or ready.
        self.serving: list[Model] = []  # These are ready.
        self.default: Model | None = None  # It serves the routes that no other model declares.
        self.routes: dict[str, Route] = dict(ROUTES)
        self.keys: Sequence[str] = ()  # They still apply after their model is unloaded.
        # This is set once a model has spent its restarts.
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._settings = settings
        self._machine = machine
        self.metrics = metrics
        self._socket_path = socket_paths(socket_folder)
        self._owners: dict[str, Model] = {}
        self._draining: set[Model] = set()

    async def load(
        self, specs: Sequence[ModelSpec], on_planned: Callable[[], None] = lambda: None
    ) -> None:
        """Return once these models are ready. A loaded model of the same name is replaced.

        Models that are loaded together share the memory that is left, and begin to serve
        together. If one of them raises StartupError, nothing has changed.
        """
        engines = await resolve_in_child(engine_specs(specs), self._settings.engine)
        names = {spec.name for spec in specs}
        staying = [model.plan for model in self.models.values() if model.name not in names]
        plans = plan_models(
            *(specs, engines, staying, self._machine, self.budget.available),
            *(self._socket_path, str(self.prompt_folder), self.budget.gpus_promised),
        )
        for line in memory_report(self._machine, self.budget.set_aside, [*staying, *plans]):
            log.info("%s", line)
        new = dict(map(self._add_replica, plans))
        self._index()
        on_planned()
        try:
            await asyncio.gather(*(replica.start() for replica in new.values()))
        except BaseException:
            await asyncio.gather(*(self._retire(*each) for each in new.items()))
            raise
        old = {model: model.switch_to(replica) for model, replica in new.items()}
        self._index()
        await asyncio.gather(*(self._retire(m, r) for m, r in old.items() if r is not m.replica))

    async def unload(self, name: str) -> None:
        """Take no more requests for a model, finish those that it has, and free its memory."""
        model = self.models.pop(name)
        self._draining.add(model)
        self._index()
        try:
            await model.drain()
        finally:
            await self._stop(model)

    async def close(self) -> None:
        await asyncio.gather(*map(self._stop, [*self.models.values(), *self._draining]))

    async def snapshots(self) -> list[ModelSnapshot]:
        return await asyncio.gather(*(model.snapshot() for model in self.models.values()))

    def route(self, path: str) -> Route:
        if (route := self.routes.get(path)) is None:
            message = f"{path[:200]!r} is not a route. Use one of: {', '.join(self.routes)}."
            raise GatewayError(400, "unknown_route", message)
        return route

    def model_for(self, route: Route) -> Model | None:
        """The model for an inference route."""
        return self._owners.get(route.path, self.default)

    def owner(self, path: str) -> Model | None:
        """The model for any other path. It owns those below its routes, such as /v1/videos/ID."""
        above = [each for each in self._owners if f"{path}/".startswith(f"{each}/")]
        return self._owners[max(above, key=len)] if above else self.default

    def _add_replica(self, plan: ModelPlan) -> tuple[Model, Replica]:
        if model := self.models.get(plan.name):
            return model, model.add_replica(plan)
        model = Model(plan, self._settings, self.budget, self.metrics, self._fail)
        self.models[plan.name] = model
        self.metrics.declare(plan.name)
        return model, model.replica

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
        await model.stop()
        self._draining.discard(model)
        if model.name not in self.models:
            self.metrics.forget(model.name)

    def _index(self) -> None:
        models = self.models.values()
        self.serving = ready = [model for model in models if model.state is ModelState.READY]
        self._owners = {route.path: model for model in ready for route in model.plan.routes}
        self.routes = ROUTES | {route.path: route for each in ready for route in each.plan.routes}
        self.default = next((model for model in ready if model.plan.is_default), None)
        for model in models:  # /metrics is served while models load, so it needs the keys then.
            if model.plan.is_default and model.plan.engine:
                self.keys = model.plan.engine.api_keys

    def _fail(self, error: Exception) -> None:
        if not self.failure.done():
            self.failure.set_result(error)
