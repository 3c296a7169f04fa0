"""Start a sitting's servers, run its workloads on them, and fill in their cells."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, aclosing
from dataclasses import dataclass
from random import Random

import uvloop

from bench import ollama
from bench.compare import ceiling, release
from bench.compare.columns import BARE, CEILING, RELEASE, TUNED, Lab
from bench.compare.natural import SHAPES
from bench.compare.plan import WORKLOADS
from bench.compare.schedule import Sitting
from bench.compare.trial import Cell, Trial, Workload
from bench.compare.tuning import Tuner
from bench.servers import Server
from llama_gateway.tools.load.client import connect
from llama_gateway.tools.load.prompts import question

_SETTLE = 0.02  # an engine's threads spin for a moment after its work, which would slow the next


@dataclass(frozen=True)
class Runner:
    lab: Lab
    tuner: Tuner
    scale: float = 1
    overload_rate: float = 8
    options: str = ""

    def run(self, sitting: Sitting) -> Iterator[Cell]:
        """Yield each cell as soon as it is whole."""
        first = sitting.workloads[0]
        setup = WORKLOADS[first].setup
        if sitting.columns == (CEILING,):
            cell = self._cell(first, CEILING, sitting.round)
            callers = sorted({shape.callers for shape in SHAPES.values()})
            cell.samples = ceiling.measure(setup.model(), callers, self.scale)
            yield from [cell] if cell.samples else []
            return
        tuned = self.tuner.settings(first) if TUNED in sitting.columns else {}
        with ExitStack() as stack:
            started = []
            for column in sitting.columns:
                server = stack.enter_context(self.lab.start(column, setup, tuned))
                started.append((column, server, server.wait_ready()))
            for name in sitting.workloads:
                ready = []
                for column, server, seconds in started:
                    cell = self._cell(name, column, sitting.round)
                    cell.start_seconds = seconds
                    if column == TUNED:
                        cell.tuned, cell.tuned_on = tuned, self.tuner.source(name)
                    ready.append((cell, server))
                uvloop.run(self._take_turns(WORKLOADS[name], ready))
                for cell, server in ready:
                    cell.front_mb = 0 if cell.column == BARE else server.front_mb()
                    cell.engine_mb = server.engine_mb()
                    cell.engine_argv = (server.engine() or server.process).cmdline()
                    yield cell

    def _cell(self, name: str, column: str, number: int) -> Cell:
        commit = release.commit(self.lab.release) if column == RELEASE else release.own_commit()
        return Cell(name, column, number, self.options, commit=commit)

    async def _take_turns(self, workload: Workload, ready: list[tuple[Cell, Server]]) -> None:
        assert workload.steps
        async with AsyncExitStack() as stack:
            running = []
            for cell, server in ready:
                client = await stack.enter_async_context(connect(server.url + workload.path))
                model = {"model": ollama.MODEL} if workload.large else {}
                warm_up = await client.send(
                    question(Random(0), 8, 8) | {"input": "warm up"} | model
                )
                if not warm_up.ok:
                    raise SystemExit(f"{cell.column} failed its first request: {warm_up.error}")
                rng = Random(f"{cell.workload} {cell.round}")
                trial = Trial(server, client, cell, rng, self.scale, self.overload_rate)
                steps = await stack.enter_async_context(aclosing(workload.steps(trial)))
                running.append((cell, steps))
                if workload.counts_prefill:
                    stack.callback(_count_prefill, cell, server, server.prefilled_tokens())
            # A fixed cycle of orders could fall into step with a workload's own cycle of metrics.
            order = Random(ready[0][0].round)
            while True:
                for cell, steps in order.sample(running, len(running)):
                    await asyncio.sleep(_SETTLE)
                    if (sample := await anext(steps, None)) is None:
                        return
                    for metric, value in sample.items():
                        cell.samples.setdefault(metric, []).append(value)


def _count_prefill(cell: Cell, server: Server, before: int | None) -> None:
    """The answers' own counts would miss what a front has the engine prefill ahead of them."""
    if before is not None and (after := server.prefilled_tokens()) is not None:
        cell.prefilled_tokens = max(cell.prefilled_tokens, after - before)
    cell.samples["tokens prefilled"] = [cell.prefilled_tokens]
