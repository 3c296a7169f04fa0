"""Run the same requests on several gateways that take short turns on the processor.

A shared machine's speed drifts by a fifth from minute to minute, which hides most gains. With
turns of a quarter of a second, the drift hits every gateway alike. Each has a clock of its own,
which stands still while its engine is paused.
"""

import asyncio
import math
import time
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from llama_gateway.tools.load.client import closed_loop, connect
from llama_gateway.tools.load.prompts import Body
from llama_gateway.tools.load.result import Result
from llama_gateway.tools.tune.child import Child

_TURN = 0.25
_PATIENCE = 24 * 3600  # The time budget is what ends a slow request.


@dataclass
class Clock:
    """Counts only the time within turns."""

    elapsed: float = 0
    _starts: list[float] = field(default_factory=list)
    _readings: list[tuple[float, float]] = field(default_factory=list)  # at each start and end

    def add_turn(self, start: float, end: float) -> None:
        self._starts.append(start)
        self._readings.append((self.elapsed, self.elapsed + end - start))
        self.elapsed += end - start

    def read(self, moment: float) -> float:
        turn = max(0, bisect_right(self._starts, moment) - 1)
        first, last = self._readings[turn]
        return min(last, first + max(0, moment - self._starts[turn]))

    def retime(self, result: Result) -> Result:
        started, ended, *tokens = map(
            self.read, (result.started, result.ended, *result.token_times)
        )
        return replace(result, started=started, ended=ended, token_times=tokens)


async def send_all(child: Child, bodies: Sequence[Body], callers: int) -> list[Result]:
    async with connect(f"{child.url}/invocations", child.headers) as client:
        return await closed_loop(lambda body: client.send(body, _PATIENCE), bodies, callers)


class Run:
    """One gateway's run of the requests. The engine is paused between turns, unless it is alone."""

    def __init__(self, child: Child, bodies: Sequence[Body], callers: int) -> None:
        self.child = child
        self.clock = Clock()
        self.limit = math.inf  # the seconds after which it is not worth finishing
        self._work = (bodies, callers)
        self._task: asyncio.Task[list[Result]] | None = None

    @property
    def finished(self) -> bool:
        return bool(self._task and self._task.done())

    @property
    def over(self) -> bool:
        return self.finished or self.clock.elapsed > self.limit

    async def take_turn(self, *, alone: bool) -> None:
        self.child.resume()
        start = time.perf_counter()
        self._task = self._task or asyncio.create_task(send_all(self.child, *self._work))
        await asyncio.wait([self._task], timeout=_TURN)
        if not alone:
            self.child.pause()
        self.clock.add_turn(start, time.perf_counter())

    def results(self) -> list[Result]:
        assert self._task
        return [self.clock.retime(result) for result in self._task.result()]

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
