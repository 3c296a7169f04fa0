"""The real registry, reconciler, supervisors and queues, on a simulated machine and clock.

Only the processes, the disk and the sizing are played. Minutes of a gateway's life take
milliseconds, and every run with the same seed is the same.
"""

import asyncio
import json
import selectors
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from multidict import CIMultiDict

from llama_gateway.api.table import APIS
from llama_gateway.calls.request import Request
from llama_gateway.config.declarations import Declarations
from llama_gateway.config.settings import Settings
from llama_gateway.config.specs import ModelSpec
from llama_gateway.errors import GatewayError
from llama_gateway.limits import MIB
from llama_gateway.models import launcher
from llama_gateway.models.registry import Registry
from llama_gateway.planning import plan as plan_module
from llama_gateway.planning import planner
from llama_gateway.planning.budget import Lease
from llama_gateway.planning.plan import ReplicaPlan
from llama_gateway.replicas import files, replica
from llama_gateway.routes import ROUTES, Api
from llama_gateway.sagemaker.hosted import HostedModels
from llama_gateway.telemetry.metrics import Metrics
from llama_gateway.telemetry.request_log import RequestRecord
from llama_gateway.wire.adapters import DEFAULT, AdapterSelection
from llama_gateway.wire.client import UnreachableError
from llama_gateway.wire.types import Call, read_whole
from llama_supervisor.errors import StartupError
from llama_supervisor.flags.options import Options
from llama_supervisor.flags.read import EngineFlags
from llama_supervisor.launch import LaunchPlan
from llama_supervisor.machine import Machine
from llama_supervisor.models.types import ModelFiles
from llama_supervisor.process import disk, supervisor
from llama_supervisor.sizing.estimate import HOST
from llama_supervisor.sizing.types import Adapter, ResolvedEngine

UNIT = 100 * MIB
UNITS = 12  # This is what the machine has for its engines.
CHAT = ROUTES["/v1/chat/completions"]


def spec(name, label="v0", size=2, **more):
    """An engine whose label begins with "bad" cannot start."""
    return ModelSpec(name, is_default=name == "main", arguments=(label, str(size)), **more)


@dataclass
class Binary:
    path: tuple  # The simulation keeps the engine's label and size here.
    gpus: tuple = ()


class Clock(selectors.DefaultSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "Nothing can happen any more."
        self.now += timeout
        return []


class Process:
    """An engine, as both the supervisor's child and the client that reaches it."""

    output = SimpleNamespace(is_heard=True, last_lines="")

    def __init__(self, host, launch):
        self.host, self.facts = host, json.loads(launch.argv[0])
        self.version = host.versions[self.facts["name"]]
        self.exit = asyncio.get_running_loop().create_future()
        self.ready_at = time.monotonic() + host.delay()
        is_broken = (self.facts["name"], self.facts["index"]) in host.broken_places
        if is_broken or self.facts["label"].startswith("bad") or host.file_is(self, "unloadable"):
            asyncio.get_running_loop().call_at(self.ready_at, self.kill, 1)
            self.ready_at += 1000

    @property
    def is_up(self):
        return not self.exit.done() and time.monotonic() >= self.ready_at

    def kill(self, code=-9):
        if not self.exit.done():
            self.exit.set_result(code)

    async def stop(self):
        if not self.exit.done():
            await asyncio.sleep(0.05)
            self.kill(-15)

    async def was_busy(self):
        return True

    async def answer(self, target, body):
        if not self.is_up:
            raise UnreachableError(111, "refused")
        if target != "/health":
            await asyncio.wait([self.exit], timeout=self.host.delay())
            if self.exit.done():
                raise ConnectionResetError
        request = json.loads(b"".join(body) or "{}")
        used = [self.facts["adapters"][it["id"]] for it in request.get("lora", ()) if it["scale"]]
        parts = [json.dumps(self.facts | {"version": self.version, "used": used}).encode()]

        async def read(take=None):
            return parts.pop() if parts else b""

        headers = CIMultiDict({"Content-Type": "application/json"})
        return SimpleNamespace(status=200, headers=headers, read=read, close=lambda: None)


class Host:
    def __init__(self, patch, random, folder):
        self.random, self.folder, self.clock = random, str(folder), Clock()
        self.versions = Counter()  # Each model has one file, whose version counts its changes.
        self.faults = {}  # By model and version: "corrupt" or "unloadable".
        self.broken_places = set()
        self.routes = {}  # By model.
        self.leases = set()  # Each engine's is its label.
        self.processes = []
        self.overdrafts = []  # What ran whenever memory or a port was taken twice.
        self._by_address = {}
        host = self

        class Replica(replica.Replica):
            def __init__(self, plan, *more):
                super().__init__(plan, *more)
                self.adapters = plan.found.adapters

        async def inline(work, *arguments):
            await asyncio.sleep(0)
            return work(*arguments)

        def client(plan, settings):
            async def send(method, target, headers, body):
                return await host._by_address[plan.address].answer(target, body)

            return SimpleNamespace(send=send, close=lambda: asyncio.sleep(0))

        patch.setattr(time, "monotonic", lambda: self.clock.now)
        patch.setattr(asyncio, "to_thread", inline)
        for module in (files, planner, supervisor):
            patch.setattr(module, "in_own_thread", inline)
        patch.setattr(disk, "_identity", self._identity)
        patch.setattr(supervisor, "spawn", self._spawn)
        patch.setattr(replica, "_client", client)
        patch.setattr(replica, "oom_kills", lambda: 0)
        patch.setattr(launcher, "Replica", Replica)
        patch.setattr(plan_module, "_free_port", lambda taken: 1)
        patch.setattr(planner, "hold_for_later", lambda specs: None)
        patch.setattr(planner.leases, "release", self.leases.discard)
        patch.setattr(planner, "resolve_in_child", self._resolve)
        patch.setattr(planner, "plan_models", self._plan)
        patch.setattr(planner, "with_identities", lambda plans: plans)
        patch.setattr(planner, "least_need", lambda engine: Counter({HOST: _least(engine)}))

    def run(self, life, max_restarts=3):
        """Call `life`, with a registry that has nothing declared yet."""

        async def main():
            loop = asyncio.get_running_loop()
            loop.run_in_executor = lambda pool, *call: loop.call_soon(*call)  # It has no threads.
            machine = Machine(None, "", UNITS * UNIT + 576 * MIB, "the simulation's")
            settings = Settings(max_restarts=max_restarts)
            self.registry = Registry(settings, machine, Metrics(), self.folder)
            self.hosted = HostedModels(self.registry)
            self.registry.budget.promise(
                "prompts", {HOST: self.registry.budget.available - UNITS * UNIT}
            )
            try:
                await life()
            finally:
                await self.registry.close()
            assert not self.running()
            assert not self.overdrafts, self.overdrafts[0]

        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(self.clock)) as runner:
            runner.run(main())

    async def declare(self, *specs):
        return await self.registry.declare(lambda: Declarations(specs))

    async def load(self, name, label="v0", size=2):
        """Load a model as SageMaker does, and return the error's code if that fails."""
        try:
            await self.hosted.load(name, label, Path(label, str(size)))
        except GatewayError as error:
            return error.code
        return None

    async def ask(self, name, adapter=""):
        """The facts of the engine that answered, or the gateway's error code."""
        request = Request(RequestRecord("id", "POST"), Lease(self.registry.budget))
        try:
            model = await self.registry.acquire(name, request)
            chosen = AdapterSelection(adapter, 1) if adapter else DEFAULT
            if adapter:
                model.hold_adapter(adapter, request)
            document = {"user": str(self.random.random())}
            body, dialect = json.dumps(document).encode(), APIS[Api.CHAT]
            call = Call(CHAT, dialect, body, CIMultiDict(), document, adapters=chosen)
            return json.loads((await read_whole(model.open(call, request))).body)
        except GatewayError as error:
            return error.code
        finally:
            request.finish(200, "ok")

    def delay(self):
        return self.random.choice((0.01, 0.3, 1, 4))

    def running(self, name=None):
        alive = (each for each in self.processes if not each.exit.done())
        return [each for each in alive if name in (None, each.facts["name"])]

    def change_file(self, name, fault=None):
        self.versions[name] += 1
        self.faults[name, self.versions[name]] = fault

    def file_is(self, process, fault):
        return self.faults.get((process.facts["name"], process.version)) == fault

    def _identity(self, path):
        return disk.FileIdentity(path, (1, 1 + self.versions[path.name]))

    async def _spawn(self, name, launch):
        self.processes.append(process := Process(self, launch))
        self._by_address[launch.address] = process
        running = [each.facts for each in self.running()]
        ports = [each["port"] for each in running if each["port"]]
        if sum(each["memory"] for each in running) > UNITS * UNIT or len(ports) > len({*ports}):
            self.overdrafts.append(running)
        return process

    async def _resolve(self, specs, binary, checks_hardware):
        await asyncio.sleep(self.delay() if specs else 0)
        engines = []
        for each in specs:
            if self.faults.get((each.name, self.versions[each.name])) == "corrupt":
                raise StartupError(f"The file of {each.name} is damaged.")
            is_hosted = "--alias" in each.arguments  # Its folder is "label/size".
            described = tuple(each.arguments[0].split("/")) if is_hosted else each.arguments
            named = {**each.adapters, **each.leaving_adapters}
            engine = ResolvedEngine(
                *(each.name, Binary(described), _NO_FLAGS),
                *(ModelFiles(None), {}),
                starts_often=each.starts_often,
                adapters=tuple(Adapter(file, 0, name) for name, file in named.items()),
                replicas=each.replicas,
                lease=described[0],
            )
            self.leases.add(engine.lease)
            engines.append(engine)
        return engines

    def _plan(self, specs, engines, machine, room, folder, gpus_promised):
        """Like real sizing, this gives each engine what it needs and a share of what is left."""
        spare = max(0, room - sum(map(_least, engines))) // max(1, len(engines))
        plans = {}
        for model, engine in zip(specs, engines, strict=True):
            count, name = engine.replicas or 1, model.name
            memory = (_least(engine) + min(spare, 4 * UNIT)) // count
            facts = {"name": name, "label": engine.binary.path[0], "memory": memory}
            facts["port"] = model.port
            facts["adapters"] = [each.name for each in engine.adapters]
            facts["weights"] = [each.file for each in engine.adapters]
            address = "http://" + plan_module._socket(folder, name)
            plans[name] = tuple(
                ReplicaPlan(
                    *(
                        name,
                        address,
                        self.routes.get(name, ()),
                        LaunchPlan((json.dumps(facts | {"index": n}),), {}, address),
                    ),
                    slots=2,
                    memory=memory,
                    index=n,
                    port=model.port,
                    files=disk.identify([Path(name)]),
                    found=engine,
                )
                for n in range(count)
            )
        return plans


_NO_FLAGS = EngineFlags(Options([]), {})


def _least(engine):
    return int(engine.binary.path[-1]) * UNIT * (engine.replicas or 1)
