"""Callers who stream from a shaped model, in which a space marks each token."""

import asyncio
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import pairwise, takewhile
from multiprocessing import get_context
from random import Random
from statistics import median
from threading import Event

from bench.shaped import words
from llama_gateway.tools.load.client import closed_loop, connect
from llama_gateway.tools.load.prompts import Body, user
from llama_gateway.tools.load.result import Result

ROUTE = "/v1/chat/completions"

_PATIENCE = 120
_CALLERS_IN_A_PROCESS = 32  # One Python process cannot read all that a GPU writes.


@dataclass(frozen=True)
class Load:
    name: str
    callers: int
    own_words: int = 40
    shared_words: int = 0
    tokens: tuple[int, int] = (50, 250)  # Answers end at different times, as real ones do.

    def bodies(self, rng: Random) -> Iterator[Body]:
        system = {"role": "system", "content": words(Random(self.name), self.shared_words)}
        while True:
            messages = [system] * bool(self.shared_words) + [user(words(rng, self.own_words))]
            yield {"messages": messages, "max_tokens": rng.randint(*self.tokens), "stream": True}


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    first_token: float | None  # The median, over the requests that had one in time.
    errors: list[str]


@dataclass(frozen=True)
class Survival:
    answers: int
    whole: int
    longest_pause: float


def measure(url: str, load: Load, seconds: float) -> Speed:
    """Count the tokens of `seconds`, after the callers have had a third as long to spread out."""
    count = max(1, min(load.callers // _CALLERS_IN_A_PROCESS, (os.cpu_count() or 1) // 2))
    context = get_context("fork")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        flowing = manager.Event()
        running = [
            pool.submit(_in_process, url, load, (load.callers + n) // count, seconds, n, flowing)
            for n in range(count)
        ]
        rates, waits, errors = zip(*(each.result() for each in running), strict=True)
    every = [wait for own in waits for wait in own]
    return Speed(sum(rates), median(every) if every else None, [e for own in errors for e in own])


def _in_process(
    url: str, load: Load, callers: int, seconds: float, seed: int, flowing: Event
) -> tuple[float, list[float], list[str]]:
    bodies = load.bodies(Random(f"{load.name} {seed}"))
    return asyncio.run(_call(url, bodies, callers, seconds, flowing))


async def _call(
    url: str, bodies: Iterator[Body], callers: int, seconds: float, flowing: Event
) -> tuple[float, list[float], list[str]]:
    """A slow prefill prolongs the sample until any process has tokens, which `flowing` tells.

    If each waited for its own, it would count those that it gets because the others have left.
    """
    results: list[Result] = []

    def tokens() -> int:
        return sum(each.text.count(" ") for each in results)

    async with connect(url + ROUTE) as client:

        async def send(body: Body) -> None:
            results.append(result := Result())
            if not (await client.send(body, _PATIENCE, result=result)).ok:
                await asyncio.sleep(0.1)  # A server that refuses is not to be flooded.

        loop = asyncio.create_task(closed_loop(send, bodies, callers))
        await asyncio.sleep(seconds / 3)
        began, before = time.perf_counter(), tokens()
        while time.perf_counter() < began + seconds or not flowing.is_set():
            await asyncio.sleep(seconds / 10)
            if tokens() > before or not all(each.ok for each in results):
                flowing.set()
        rate = (tokens() - before) / (time.perf_counter() - began)
        errors = [f"{each.error} {each.message}".strip() for each in results if each.error]
        loop.cancel()
        await asyncio.wait([loop])
    return rate, [each.first_token for each in results if each.first_token], errors


async def under_a_kill(url: str, load: Load, kill: Callable[[], None]) -> Survival:
    """Call `kill` once tokens are arriving, and let the answers that have begun end."""
    asked: list[tuple[Body, Result]] = []
    killed = False
    async with connect(url + ROUTE) as client:

        async def send(body: Body) -> None:
            asked.append((body, result := Result()))
            await client.send(body, _PATIENCE, result=result)

        bodies = takewhile(lambda _: not killed, load.bodies(Random(0)))
        loop = asyncio.create_task(closed_loop(send, bodies, load.callers))
        while sum(bool(each.text or each.ended) for _, each in asked) < load.callers:
            await asyncio.sleep(0.002)
        kill()
        killed = True
        await loop
    whole = sum(each.ok and len(each.text.split()) == body["max_tokens"] for body, each in asked)
    pauses = [later - at for _, each in asked for at, later in pairwise(each.token_times)]
    return Survival(len(asked), whole, max(pauses, default=0))
