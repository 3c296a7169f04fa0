"""The models that are loaded, and which of them serves each route. It may be empty."""

import asyncio
from collections.abc import Callable, Sequence

from llama_gateway.config import ModelSpec
from llama_gateway.errors import GatewayError
from llama_gateway.loading.client import resolve_in_child
from llama_gateway.loading.plan import ModelPlan, engine_specs, plan_models, socket_paths
from llama_gateway.routes import ROUTES, Route
from llama_gateway.serving.budget import Budget
from llama_gateway.serving.model import Model
from llama_gateway.settings import Settings
from llama_gateway.telemetry.metrics import Metrics
from llama_gateway.telemetry.page import ModelSnapshot
from llama_supervisor.machine import Machine


class Registry:
    def __init__(
        self, settings: Settings, machine: Machine, metrics: Metrics, socket_folder: str
    ) -> None:
        self.budget = Budget(machine.memory)
        self.models: dict[str, Model] = {}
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
        self._changing = asyncio.Lock()

    async def load(
        self, specs: Sequence[ModelSpec], on_planned: Callable[[], None] = lambda: None
    ) -> None:
        """Return once these models are ready. A loaded model of the same name is replaced.

        Models that are loaded together share the memory that is left. Raises StartupError,
        and then none of the new models remains.
        """
        async with self._changing:
            engines = await resolve_in_child(engine_specs(specs), self._settings.engine)
            names = {spec.name for spec in specs}
            staying = [model.plan for model in self.models.values() if model.name not in names]
            plans = plan_models(
                specs, engines, staying, self._machine, self.budget.available, self._socket_path
            )
            replacements = [plan for plan in plans if plan.name in self.models]
            added = [self._add(plan) for plan in plans if plan.name not in self.models]
            self._index()
            on_planned()
            starts = [asyncio.create_task(model.start()) for model in added]
            try:
                await asyncio.gather(*starts)
                for plan in replacements:
                    await self.models[plan.name].replace(plan)
            except BaseException:
                for start in starts:
                    start.cancel()
                await asyncio.gather(*map(self._remove, added))
                raise
            finally:
                self._index()

    async def unload(self, name: str) -> None:
        """Take no more requests for a model, finish those that it has, and free its memory."""
        async with self._changing:
            model = self.models.pop(name)
            self._index()
            try:
                await model.drain()
            finally:
                await self._remove(model)

    async def close(self) -> None:
        await asyncio.gather(*map(self._remove, list(self.models.values())))
        self._index()

    async def snapshots(self) -> list[ModelSnapshot]:
        return await asyncio.gather(*(model.snapshot() for model in self.models.values()))

    def route(self, path: str) -> Route:
        if (route := self.routes.get(path)) is None:
            message = f"{path[:200]!r} is not a route. Use one of: {', '.join(self.routes)}."
            raise GatewayError(400, "unknown_route", message)
        return route

    def resolve(self, route: Route) -> Model | None:
        """The model for an inference route."""
        return self._owners.get(route.path, self.default)

    def owner(self, path: str) -> Model | None:
        """The model for any other path. It owns those below its routes, such as /v1/videos/ID."""
        above = [each for each in self._owners if f"{path}/".startswith(f"{each}/")]
        return self._owners[max(above, key=len)] if above else self.default

    def _add(self, plan: ModelPlan) -> Model:
        model = Model(plan, self._settings, self.budget, self.metrics, self._fail)
        self.models[plan.name] = model
        self.metrics.declare(plan.name)
        return model

    async def _remove(self, model: Model) -> None:
        self.models.pop(model.name, None)
        await model.stop()
        self.metrics.forget(model.name)

    def _index(self) -> None:
        models = self.models.values()
        self._owners = {route.path: model for model in models for route in model.plan.routes}
        self.routes = ROUTES | {route.path: route for each in models for route in each.plan.routes}
        self.default = next((model for model in models if model.plan.is_default), None)
        if self.default and self.default.plan.engine:
            self.keys = self.default.plan.engine.api_keys

    def _fail(self, error: Exception) -> None:
        if not self.failure.done():
            self.failure.set_result(error)
