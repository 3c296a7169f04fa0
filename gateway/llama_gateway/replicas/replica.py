"""One supervised process or URL that serves a model, with its client and its watchdog."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable

from llama_gateway.config.settings import Settings
from llama_gateway.in_flight import InFlight
from llama_gateway.planning.plan import ReplicaPlan
from llama_gateway.replicas.adapter_scales import AdapterScales
from llama_gateway.replicas.attempt import Attempt
from llama_gateway.replicas.clients.engine import EngineClient, refuses
from llama_gateway.replicas.crashes import CrashHistory, cause_of, oom_kills
from llama_gateway.replicas.engine import Engine
from llama_gateway.replicas.files import CHECK_SECONDS, FileWatcher
from llama_gateway.replicas.version import version
from llama_gateway.replicas.watchdog import COMPUTING_GRACE, Watchdog
from llama_gateway.scheduling.types import Capacity
from llama_gateway.wire.client import BackendClient
from llama_gateway.wire.types import Call, Features
from llama_gateway.wire.upstream import Upstream
from llama_supervisor.process.disk import FileChangedError, FileIdentity
from llama_supervisor.process.supervisor import State, Supervisor

log = logging.getLogger(__name__)

_OWN_CONNECTIONS = 2  # These are kept for probes and for reading the engine's metrics.
_SPARE_CONNECTIONS = 64
_POLL_SECONDS = 10


class Replica:
    def __init__(
        self,
        plan: ReplicaPlan,
        settings: Settings,
        crashes: CrashHistory,
        scales: AdapterScales,
        on_change: Callable[["Replica"], None],
    ) -> None:
        self.plan = plan
        self.created_at = time.monotonic()
        self.adapters = plan.engine.adapters if plan.engine else ()
        self.upstream = Upstream(_client(plan, settings), plan.api_key)
        self.watchdog = Watchdog(settings.stall_timeout)
        self.engine: Engine | None = None
        self.supervisor: Supervisor | None = None
        # An engine tells its own features and capacity each time that it starts.
        self.features, self.capacity = Features(plan.slots, model=plan.name), Capacity(plan.slots)
        if plan.engine:
            self.engine = Engine(plan.engine, self.upstream, lambda: self.is_busy)
            self.features, self.capacity = self.engine.features, self.engine.capacity
        if plan.launch:
            self.supervisor = Supervisor(plan.name, plan.launch, self, settings.stall_timeout)
        # These are for calls that take no slot, such as /tokenize.
        self.spare_connections = asyncio.Semaphore(_SPARE_CONNECTIONS)
        self._crashes = crashes
        self._on_change = on_change
        self._oom_kills = oom_kills()
        self._stalled = False
        self._attempts: InFlight[Attempt] = InFlight()
        self.scales = scales
        self._watcher = FileWatcher(plan)
        self._versions: dict[str, Hashable] = {}  # There is one for each adapter.
        self._trouble: Exception | None = None
        self._watching: list[asyncio.Task[None]] = []

    @property
    def state(self) -> State:
        return self.supervisor.state if self.supervisor else State.READY

    @property
    def files(self) -> tuple[FileIdentity, ...]:
        """The identity of all that the engine has loaded. It is the same after every restart."""
        return self._watcher.files

    def version_for(self, adapter: str) -> Hashable:
        """Replicas with the same version can continue each other's answers under this adapter."""
        if adapter not in self._versions:
            engine = self.plan.engine
            self._versions[adapter] = engine and version(engine, self.files, adapter)
        return self._versions[adapter]

    @property
    def trouble(self) -> Exception | None:
        """Why it must be replaced. Unless it has also stopped, it still answers correctly."""
        failure = (
            self.supervisor.failure if self.supervisor and self.state is State.STOPPED else None
        )
        return self._trouble or failure

    @property
    def is_busy(self) -> bool:
        return any(each.call.route.queued for each in self._attempts)

    async def start(self) -> None:
        """Return once it can serve. Raises StartupError if it cannot."""
        if self.supervisor:
            await self.supervisor.start()
            watches = (self._watch(self.supervisor), self._watch_disk(self.supervisor))
            self._watching = list(map(asyncio.create_task, watches))
        if self.engine:
            # Every connection holds one of the engine's threads, and one too many is never served.
            spare = self.engine.plan.connections - self.capacity.slots - _OWN_CONNECTIONS
            self.spare_connections = asyncio.Semaphore(max(1, spare))

    async def stop(self) -> None:
        """Stop it on purpose, which is no crash."""
        for task in self._watching:
            task.cancel()
        if self.engine:
            self.engine.close()
        if self.supervisor:
            await self.supervisor.stop()
        await self.upstream.close()

    def ask_to_be_replaced(self, trouble: Exception) -> None:
        self._trouble = trouble
        self._on_change(self)

    def begin(self, call: Call) -> Attempt:
        attempt = Attempt(call, self.plan, self.upstream, self.supervisor)
        self._attempts.add(attempt)
        return attempt

    def end(self, attempt: Attempt) -> None:
        attempt.close()
        self._attempts.done(attempt)
        if self.engine and attempt.call.route.queued:
            self.engine.worked()

    # The supervisor calls the next five methods.

    async def make_folders(self) -> None:
        await self._watcher.make_folders()

    async def check_files(self) -> None:
        change, _ = await self._watcher.check()
        if change:
            self._note(change)
            raise change

    async def probe(self) -> bool:
        assert self.plan.launch is not None
        if await self.upstream.ask(self.plan.launch.health_path) is None:
            return False
        await self._watcher.remember_downloads()
        if self.engine is None:
            return True
        if not await self.scales.apply(self.upstream):
            return False
        if self._crashes.needs_self_test(self.plan.index):
            await self.engine.self_test()
        has_learned = await self.engine.learn()
        self.features, self.capacity = self.engine.features, self.engine.capacity
        return has_learned

    def on_state(self, state: State) -> None:
        if state is State.READY:
            self._crashes.recovered(self.plan.index)
            self.watchdog.progressed()
        self._on_change(self)

    def on_crash(self, code: int, uptime: float) -> float:
        bodies = [each.call.key for each in self._attempts if each.sent and each.call.body]
        before, self._oom_kills = self._oom_kills, oom_kills()
        cause = cause_of(code, strained=self._stalled or self._oom_kills > before)
        self._stalled = False
        for each in list(self._attempts):
            each.crash = cause
            self._attempts.done(each)
        return self._crashes.record(bodies, cause, uptime, time.monotonic(), self.plan.index)

    async def _watch(self, supervisor: Supervisor) -> None:
        polled = time.monotonic()
        while True:
            await asyncio.sleep(self.watchdog.interval)
            child = supervisor.child
            # Reading /proc takes time, so do it only after a whole interval without output.
            was_busy = bool(child and self.watchdog.is_silent and await child.was_busy())
            if supervisor.state is not State.READY or supervisor.child is not child:
                continue
            series = self.engine.series.families if self.engine else []
            if reason := self.watchdog.check(self._attempts, series, was_busy=was_busy):
                self._stalled = True
                supervisor.kill(reason)
            elif self.engine and self.watchdog.is_silent and refuses(self.plan.address):
                # After SIGTERM, an older engine stops working but keeps its connections open.
                supervisor.kill("stopped listening, and was killed.")
            if self.engine and time.monotonic() - polled > _POLL_SECONDS:
                polled = time.monotonic()
                self.engine.poll()

    async def _watch_disk(self, supervisor: Supervisor) -> None:
        while supervisor.state is not State.STOPPED:
            await asyncio.sleep(CHECK_SECONDS)
            before = (supervisor.state, supervisor.child)
            change, has_lost_socket = await self._watcher.check()
            stayed_ready = before == (State.READY, supervisor.child) and self.state is State.READY
            if change:
                self._note(change)
            if change and self._watcher.corrupts(change):
                supervisor.kill("was killed, because its weights were overwritten.")
            elif has_lost_socket and stayed_ready and not self._attempts:
                supervisor.kill("stopped listening, and was killed.")

    def _note(self, change: FileChangedError) -> None:
        if self._trouble is None and self.state is not State.STARTING:
            log.warning("%s Backend '%s' will be planned again.", change, self.plan.name)
            self.ask_to_be_replaced(change)


def _client(plan: ReplicaPlan, settings: Settings) -> BackendClient:
    if plan.engine:
        return EngineClient(plan.address)
    # aiohttp is imported only here, so that an engine can start before it has loaded.
    from llama_gateway.replicas.clients.general import GeneralClient

    # A URL has no watchdog, so a read timeout takes its place.
    read_timeout = None if plan.launch else settings.stall_timeout * COMPUTING_GRACE
    return GeneralClient(plan.address, read_timeout)
