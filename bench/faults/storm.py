"""One front's run: traffic, faults, a quiet spell, and SIGTERM under load."""

import itertools
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from threading import Event, Thread
from typing import Any

import psutil

from bench.faults.clients import Clients
from bench.faults.ledger import HANG, Fault, Request
from bench.faults.unbroken import Unbroken, clients_of
from bench.servers import Server

_QUIET = 6  # seconds: idle connections to the engine have expired by then
_DEADLINE = 10  # Above capacity the queue only grows, so something must say how long is too long.
_STREAMED = 0.75
_LEAVING = 0.1  # The share of streams whose caller hangs up.
_AT_ONCE = 0.1  # The share of faults that do not wait for a stream, and so fall in prefill.
_MOST_EVENTS = 40  # The others wait until the streams have had up to this many more events.


@dataclass(frozen=True)
class Script:
    kills: int
    freezes: int
    callers: int
    overload: float | None  # Requests then arrive at this multiple of the unbroken rate.
    stall_timeout: float
    seed: int

    def faults(self) -> list[tuple[str, int]]:
        """Each fault's kind, and the events that come before it."""
        rng = Random(self.seed)
        kinds = ["kill"] * self.kills + ["freeze"] * self.freezes
        rng.shuffle(kinds)
        return [(k, 0 if rng.random() < _AT_ONCE else rng.randint(1, _MOST_EVENTS)) for k in kinds]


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


def _until(condition: Callable[[], object], seconds: float = HANG) -> bool:
    end = time.perf_counter() + seconds
    while not (met := condition()) and time.perf_counter() < end:
        time.sleep(0.05)
    return bool(met)


class Storm:
    def __init__(
        self,
        server: Server,
        clients: Clients,
        unbroken: Unbroken,
        script: Script,
        revive: Callable[[], None] | None = None,
    ) -> None:
        """`revive` starts a new engine, for a front that supervises nothing."""
        self._server = server
        self._clients = clients
        self._unbroken = unbroken
        self._script = script
        self._revive = revive
        self._record = Record()
        self._rng = Random(script.seed)
        self._numbers = itertools.count()
        self._over = Event()

    def run(self) -> Record:
        self._note_resources()
        traffic = Thread(target=self._send_traffic, daemon=True)
        traffic.start()
        try:
            self._inject_faults()
        finally:
            self._over.set()
        traffic.join()
        _until(lambda: not self._open())
        self._note_resources()
        self._terminate()
        self._record.log = self._server.logged_requests()
        return self._record

    def _send(self, *, stream: bool, leaves: bool = False) -> Request:
        rng, answers = self._rng, self._unbroken.answers
        question = rng.choice([each for each in answers if each.stream is stream])
        client = rng.choice(clients_of(question.api))
        request = Request(f"fault-{next(self._numbers)}", client, question, answers[question])
        request.leaves_after = rng.randint(1, 20) if leaves else None
        if self._script.overload and not self._over.is_set():
            request.deadline = _DEADLINE
        self._record.requests.append(request)
        Thread(target=self._clients.ask, args=[request], daemon=True).start()
        return request

    def _send_traffic(self) -> None:
        script, rng = self._script, self._rng
        rate = script.overload and script.overload * self._unbroken.rate
        while not self._over.wait(rng.expovariate(rate) if rate else 0.05):
            if rate or len(self._open()) < script.callers:
                stream = rng.random() < _STREAMED
                self._send(stream=stream, leaves=stream and rng.random() < _LEAVING)

    def _open(self) -> list[Request]:
        return [each for each in self._record.requests if not each.ended and each.seconds < HANG]

    def _streams(self) -> int:
        return sum(each.events > 0 for each in self._open())

    def _events(self) -> int:
        return sum(each.events for each in self._record.requests)

    def _note_resources(self) -> None:
        time.sleep(_QUIET)
        if _alive(self._server.process):
            self._record.megabytes.append(self._server.front_mb())
            self._record.descriptors.append(self._server.front_descriptors() - self._pooled())

    def _pooled(self) -> int:
        """The idle connections that the clients choose to keep. One that they closed is not one."""
        connections = self._server.process.net_connections("tcp")
        return sum(each.status == psutil.CONN_ESTABLISHED for each in connections)

    def _is_ready(self) -> bool:
        return self._server.status() == 200 and self._server.engine() is not None

    def _wait_for_streams(self, events: int) -> bool:
        goal = self._events() + events
        return not events or _until(lambda: self._events() >= goal and self._streams())

    def _inject_faults(self) -> None:
        """Each fault waits for the last one's recovery, so that every signal hits an engine."""
        start = time.perf_counter()
        for number, (kind, events) in enumerate(self._script.faults(), 1):
            recovered = _until(self._is_ready) and self._wait_for_streams(events)
            if not (recovered and (engine := self._server.engine())):
                return
            self._inject(kind, engine)
            seconds, streams = time.perf_counter() - start, self._record.faults[-1].streams
            print(f"{seconds:5.0f} s  {number:3}: {kind} under {streams} streams", flush=True)
        _until(self._is_ready)

    def _inject(self, kind: str, engine: psutil.Process) -> None:
        began, streams = time.perf_counter(), self._streams()
        engine.send_signal(signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
        patience = self._script.stall_timeout + (0 if self._revive else HANG)
        if not _until(lambda: not _alive(engine), patience):
            engine.kill()
            _until(lambda: not _alive(engine))
        self._record.faults.append(Fault(kind, began, time.perf_counter(), streams))
        if self._revive:
            self._revive()

    def _terminate(self) -> None:
        front = self._server.process
        if not _alive(front):
            return
        last = [self._send(stream=True) for _ in range(2)]
        _until(lambda: all(each.events or each.ended for each in last))
        engine, start = self._server.engine(), time.perf_counter()
        front.terminate()
        _until(lambda: not _alive(front))
        self._record.seconds_to_exit = time.perf_counter() - start
        self._record.exit_status = front.poll()
        self._record.engine_outlived = engine is not None and _alive(engine)
        _until(lambda: not self._open())
