"""One front's run: traffic, faults, a quiet spell, and SIGTERM under load."""

import asyncio
import itertools
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from typing import Any

import psutil

from bench.faults.ledger import HANG, Fault, Request
from bench.servers import Server
from llama_gateway.tools.load.client import Client, closed_loop, connect, open_loop, poisson
from llama_gateway.tools.load.prompts import Body, question

_QUIET = 6  # seconds: idle connections to the engine have expired by then
_Job = tuple[str, Body, float]


@dataclass(frozen=True)
class Script:
    seconds: float
    kills: int
    freezes: int
    rate: float
    stall_timeout: float
    seed: int

    def faults(self) -> list[tuple[float, str]]:
        rng = Random(self.seed)
        kinds = ["kill"] * self.kills + ["freeze"] * self.freezes
        return sorted((rng.uniform(0.03, 0.95) * self.seconds, kind) for kind in kinds)

    def jobs(self, phase: str, leaving: float = 0) -> Iterator[_Job]:
        rng = Random(f"{self.seed} {phase}")
        for index in itertools.count():
            length, tokens = rng.choice([10, 40, 80, 200]), rng.choice([8, 32, 64, 128])
            body = question(rng, length, tokens, stream=rng.random() < 0.5)
            yield f"{phase}-{index}", body, rng.uniform(0, 1) if rng.random() < leaving else HANG


@dataclass
class Record:
    requests: list[Request] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    megabytes: list[float] = field(default_factory=list)  # before the faults, and after
    descriptors: list[int] = field(default_factory=list)
    exit_status: int | None = None
    seconds_to_exit: float = 0
    engine_outlived: bool = False
    log: list[dict[str, Any]] = field(default_factory=list)


def _alive(process: psutil.Process) -> bool:
    """A killed process shows as a zombie while its other threads still hold its sockets."""
    with suppress(psutil.NoSuchProcess):
        is_zombie = process.status() == psutil.STATUS_ZOMBIE
        return process.is_running() and (not is_zombie or process.num_threads() > 1)
    return False


async def _until(condition: Callable[[], bool], seconds: float) -> bool:
    end = time.perf_counter() + seconds
    while not (met := await asyncio.to_thread(condition)) and time.perf_counter() < end:
        await asyncio.sleep(0.02)
    return met


@dataclass
class Storm:
    server: Server
    script: Script
    revive: Callable[[], None] | None = None  # for a front that supervises nothing
    record: Record = field(default_factory=Record)

    async def run(self) -> Record:
        async with connect(self.server.url + "/invocations", keep_alive=False) as client:

            async def send(job: _Job) -> None:
                await self._send(client, *job)

            await closed_loop(send, itertools.islice(self.script.jobs("warm"), 8), 8)
            await self._note_resources()
            faults = asyncio.ensure_future(self._inject_faults())
            jobs = itertools.takewhile(lambda _: not faults.done(), self.script.jobs("storm", 0.15))
            await open_loop(send, jobs, poisson(Random(self.script.seed), self.script.rate))
            await faults
            await self._note_resources()
            last = closed_loop(send, itertools.islice(self.script.jobs("last"), 8), 8)
            await asyncio.gather(last, self._terminate())
        self.record.log = self.server.logged_requests()
        return self.record

    async def _send(self, client: Client, name: str, body: Body, patience: float) -> None:
        result = await client.send(body, patience, {"X-Request-Id": name})
        request = Request(name, "stream" in body, body["max_tokens"], patience, result)
        self.record.requests.append(request)

    async def _note_resources(self) -> None:
        await asyncio.sleep(_QUIET)
        if _alive(self.server.process):
            self.record.megabytes.append(self.server.front_mb())
            self.record.descriptors.append(self.server.front_descriptors())

    def _healthy(self) -> bool:
        return self.server.status("/ping") == 200 and self.server.engine() is not None

    async def _inject_faults(self) -> None:
        """Each fault waits for the last one's recovery, so that every signal hits an engine."""
        start = time.perf_counter()
        for due, kind in self.script.faults():
            await asyncio.sleep(start + due - time.perf_counter())
            if not await _until(self._healthy, HANG) or not (engine := self.server.engine()):
                return
            print(f"{time.perf_counter() - start:5.0f} s  {kind}", flush=True)
            await self._inject(kind, engine)
        await _until(self._healthy, HANG)
        await asyncio.sleep(start + self.script.seconds - time.perf_counter())

    async def _inject(self, kind: str, engine: psutil.Process) -> None:
        began = time.perf_counter()
        engine.send_signal(signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        patience = self.script.stall_timeout if self.revive else HANG + self.script.stall_timeout
        if not await _until(lambda: not _alive(engine), patience):
            engine.kill()
            await _until(lambda: not _alive(engine), HANG)
        self.record.faults.append(Fault(kind, began, time.perf_counter()))
        if self.revive:
            self.revive()

    async def _terminate(self) -> None:
        await asyncio.sleep(0.5)
        front = self.server.process
        if not _alive(front):
            return
        engine, start = self.server.engine(), time.perf_counter()
        front.terminate()
        await _until(lambda: not _alive(front), HANG)
        self.record.seconds_to_exit = time.perf_counter() - start
        self.record.exit_status = front.poll()
        self.record.engine_outlived = engine is not None and _alive(engine)
