"""Workloads that measure the front itself."""

import asyncio
from functools import partial

from bench.compare.trial import Steps, Trial
from bench.pings import pinging
from llama_gateway.tools.load.client import closed_loop
from llama_gateway.tools.load.prompts import question
from llama_gateway.tools.load.stats import percentile

_EVENTS = 250


async def hop(trial: Trial) -> Steps:
    for _ in range(trial.sized(20)):
        bodies = [question(trial.rng, 40, 1) for _ in range(50)]
        results = trial.tally(await closed_loop(trial.client.send, bodies, 1))
        yield {"median ms": 1000 * percentile((each.seconds for each in results), 50)}


async def events(trial: Trial) -> Steps:
    """Events come 2 ms apart: sent together, a front would pay for one read and one write only."""
    for _ in range(trial.sized(3)):
        for stream in (True, False):
            body = question(trial.rng, 40, _EVENTS, stream=stream) | {"pause": 0.002}
            before = trial.server.front_cpu_seconds()
            [result] = trial.tally([await trial.client.send(body)])
            cost = 1e6 * (trial.server.front_cpu_seconds() - before) / _EVENTS
            if stream:
                yield {"µs/event": cost, "events/read": _EVENTS / max(1, result.reads)}
            else:
                yield {"µs/token": cost}


async def ping_in_burst(trial: Trial) -> Steps:
    """The callers hang up after 2 s, and the pings go on through that too."""
    bodies = [question(trial.rng, 40, 64) for _ in range(trial.sized(500))]
    async with pinging(trial.server.port) as delays:
        trial.tally(await asyncio.gather(*map(partial(trial.client.send, patience=2), bodies)))
        await asyncio.sleep(0.2)
    yield {"p99 ms": percentile(delays, 99)}


async def start(trial: Trial) -> Steps:
    yield {"seconds": trial.cell.start_seconds, "idle MB": trial.server.front_mb()}


async def soak(trial: Trial) -> Steps:
    """Growth counts from the first tenth on, when pools and caches have been made."""
    sizes = []
    for _ in range(10):
        indexes = range(trial.sized(10_000))
        bodies = (question(trial.rng, 40, 4, stream=index % 2 == 0) for index in indexes)
        trial.tally(await closed_loop(trial.client.send, bodies, 16))
        sizes.append(trial.server.front_mb())
    yield {"growth MB": max(sizes) - sizes[0]}
