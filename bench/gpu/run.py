"""Start one setup and measure it, or measure the engine's ceiling."""

import asyncio
import re
import subprocess
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from random import Random

import orjson

from bench import models, servers
from bench.gpu import traffic
from bench.gpu.plan import Setup
from bench.gpu.traffic import Load, Speed, Survival
from bench.servers import Command, Server
from bench.shaped import shaped_model
from llama_gateway.limits import MIB
from llama_gateway.telemetry.gpus import read_gpus
from llama_gateway.tools.load.prompts import question

_STREAMS_UNDER_A_KILL = 16


@dataclass
class Outcome:
    setup: Setup
    failure: str = ""
    start_seconds: float = 0
    layout: str = ""
    speeds: dict[str, Speed] = field(default_factory=dict)
    memory: dict[str, tuple[int, int]] = field(default_factory=dict)  # MiB planned, and taken
    kill: Survival | None = None


@dataclass(frozen=True)
class Ceiling:
    speeds: dict[str, float] = field(default_factory=dict)  # by the name of the load
    failure: str = ""


def run(setup: Setup, seconds: float, *, kills: bool) -> Outcome:
    outcome, before = Outcome(setup), _gpu_mib()
    with _start(setup) as server:
        try:
            outcome.start_seconds = server.wait_ready()
        except SystemExit as error:  # It may not fit this GPU, and the other setups still can.
            return Outcome(setup, failure=" ".join(str(error).splitlines()[-2:])[-400:])
        for load in setup.loads:
            # This warms the engine up, and waits for what is left of the load before.
            server.call(traffic.ROUTE, question(Random(0), 4, 2), timeout=60)
            outcome.speeds[load.name] = traffic.measure(server.url, load, seconds)
        if not setup.is_nginx:
            log = server.log.read_text(errors="replace")
            outcome.layout = "".join(re.findall(r"Each request may use (.*?)\.", log)[:1])
            outcome.memory = _memory(server, log, _gpu_mib() - before)
        if kills and (engine := server.engine()):
            callers = min(_STREAMS_UNDER_A_KILL, max(load.callers for load in setup.loads))
            load = Load("kill", callers, tokens=(200, 300))
            outcome.kill = asyncio.run(traffic.under_a_kill(server.url, load, engine.kill))
    return outcome


def _start(setup: Setup) -> AbstractContextManager[Server]:
    arguments = ["--model", str(shaped_model(setup.model)), *setup.arguments]
    if setup.is_nginx:
        return servers.nginx(Command([str(models.engine()), *arguments], servers.environment()))
    # As in a container, the gateway takes the machine to be its own.
    env = {"LLAMA_GATEWAY_MEMORY": "90%", "LLAMA_GATEWAY_REPLICAS": str(setup.replicas or "")}
    return servers.gateway(arguments, env)


def _gpu_mib() -> int:
    return sum(gpu.memory_used_bytes or 0 for gpu in read_gpus()) // MIB


def _memory(server: Server, log: str, on_gpus: int) -> dict[str, tuple[int, int]]:
    model = orjson.loads(server.call("/status.json")[1])["models"][0]
    planned, taken = model["planned_memory_bytes"], model["memory_bytes"] or 0
    memory = {"Host": (planned // MIB, taken // MIB)}
    if gpus := dict(re.findall(r"Memory of (\w+): at most ([\d,]+) MiB", log)):
        memory["GPUs"] = (sum(int(mib.replace(",", "")) for mib in gpus.values()), on_gpus)
    return memory


def ceiling(setup: Setup, loads: Sequence[Load]) -> Ceiling:
    """The tokens a second at which one engine would serve these chats in perfect batches."""
    if not (program := models.beside_engine("llama-batched-bench")):
        return Ceiling(failure="llama-batched-bench is not beside the engine.")
    callers = [load.callers for load in loads]
    command = [str(program), "--model", str(shaped_model(setup.model)), *setup.arguments]
    command += ["--ctx-size", str(256 * max(callers)), "-npl", ",".join(map(str, callers))]
    command += ["-npp", str(loads[0].own_words), "-ntg", "32", "--output-format", "jsonl"]
    done = subprocess.run(command, env=servers.environment(), capture_output=True, check=False)
    rows = [orjson.loads(line) for line in done.stdout.splitlines() if line.startswith(b"{")]
    if not rows:
        return Ceiling(failure=" ".join(done.stderr.decode(errors="replace").split())[-400:])
    prefill = max(row["speed_pp"] for row in rows)
    decode = {row["pl"]: row["speed_tg"] for row in rows}
    speeds = {
        load.name: 1 / (1 / decode[load.callers] + 2 * load.own_words / sum(load.tokens) / prefill)
        for load in loads
        if load.callers in decode
    }
    return Ceiling(speeds)
