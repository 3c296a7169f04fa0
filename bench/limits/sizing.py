"""Compare the memory that the gateway plans for an engine with the most that the engine takes."""

import argparse
import os
import re
import statistics
import sys
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from random import Random

import orjson

from bench import servers
from bench.limits.cap import memory_cap
from bench.servers import MB, Command, Server
from llama_gateway.limits import MIB
from llama_gateway.tools.load.output import positive, table
from llama_supervisor.binary.find import find_engine
from tests.support.random_models import PLAIN_ANSWER, hybrid_model, sliding_window_model

_MODELS = {"sliding-window": sliding_window_model, "hybrid": hybrid_model}
_WORDS = ("cat", "dog", "sun", "run", "red", "big", "old", "sea")  # Each is one token.
_TURNS = 5  # A turn leaves up to three checkpoints, so this many fill a slot's allowance.
_TOLERANCE = 0.15
_STARTS = 5


def _chat(server: Server, seed: int, words: int) -> None:
    """Hold one conversation, which is longer than a sliding window from its first turn."""
    random, messages = Random(seed), []
    for turn in range(_TURNS):
        text = " ".join(random.choices(_WORDS, k=words if turn == 0 else words // 20))
        messages.append({"role": "user", "content": text})
        body = orjson.dumps({"messages": messages, "max_tokens": 4} | PLAIN_ANSWER)
        request = urllib.request.Request(
            server.url + "/v1/chat/completions", body, {"Content-Type": "application/json"}
        )
        urllib.request.urlopen(request, timeout=3600).close()
        messages.append({"role": "assistant", "content": "Go on."})


def _under_cap(model: Path, gib: int, words: int, extra: list[str]) -> list[str]:
    """Fill every slot with a chat, twice over, so that the prompt cache fills too."""
    with memory_cap(gib << 30) as cap, servers.gateway([str(model), *extra], {}, cap.wrapper) as it:
        it.wait_ready()
        log, engine = it.log.read_text(), it.engine()
        planned = int(re.findall(r"main: ([\d,]+) MiB =", log)[0].replace(",", ""))
        context, slots = re.findall(r"may use ([\d,]+) tokens, in (\d+) slot", log)[0]
        with ThreadPoolExecutor(int(slots)) as pool:
            list(pool.map(lambda seed: _chat(it, seed, words), range(2 * int(slots))))
        if engine is None or it.engine() != engine or cap.oom_kills():
            raise SystemExit(f"The engine was lost under {gib} GiB:\n{it.log.read_text()[-3000:]}")
        peak = servers.peak_mb(engine) * MB / MIB
        error = planned / peak - 1
        verdict = "held" if abs(error) <= _TOLERANCE else "**missed**"
        figures = (
            f"{planned:,}",
            f"{peak:,.0f}",
            f"{error:+.0%}",
            f"{cap.peak_mb() * MB / MIB:,.0f}",
        )
        return [model.stem, f"{gib} GiB", slots, context, *figures, verdict]


def _beside_bare_engine(model: Path, extra: list[str]) -> str:
    """Start each in turn with no limit, and compare their memory and their time to be ready."""
    program = find_engine(os.environ.get("LLAMA_GATEWAY_ENGINE"), os.environ)
    arguments = ["--model", str(model), *extra]
    starts: dict[str, Callable[[], AbstractContextManager[Server]]] = {
        "The bare engine": lambda: servers.engine(
            Command([str(program), *arguments], servers.environment())
        ),
        "The gateway and its engine": lambda: servers.gateway(arguments, {}),
    }
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in starts}
    for _ in range(_STARTS):
        for name, start in starts.items():
            with start() as server:
                seconds = server.wait_ready()
                family = (server.process, *server.process.children())
                runs[name].append((seconds, sum(map(servers.peak_mb, family)) * MB / MIB))
    medians = {
        name: list(map(statistics.median, zip(*each, strict=True))) for name, each in runs.items()
    }
    rows = ([name, f"{seconds:.1f}", f"{mib:,.0f}"] for name, (seconds, mib) in medians.items())
    return table(["", "Seconds to be ready", "MiB when ready"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.limits.sizing", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", default=list(_MODELS), help=f"GGUF files, or {' or '.join(_MODELS)}")
    add("--gib", nargs="+", type=int, default=[2, 4], help="the caps to run under")
    add("--words", type=positive, default=900, help="the length of each chat's first turn")
    add("--no-cap", action="store_true", help="compare starts with the bare engine's instead")
    add("--gateway-args", type=str.split, default=[], help="as in --gateway-args='--threads 1'")
    options = parser.parse_args()
    models = [_MODELS[name]() if name in _MODELS else Path(name) for name in options.models]
    if options.no_cap:
        for model in models:
            print(f"{model.stem}\n\n{_beside_bare_engine(model, options.gateway_args)}\n")
        return 0
    rows = []
    for model in models:
        for gib in options.gib:
            rows.append(_under_cap(model, gib, int(options.words), options.gateway_args))
            print(" | ".join(rows[-1]), flush=True)
    header = [
        "Model",
        "Cap",
        "Slots",
        "Context",
        "Planned MiB",
        "Peak MiB",
        "Error",
        "Cgroup's peak",
        "",
    ]
    print(f"\n{table(header, rows)}")
    return 0 if all(row[-1] == "held" for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
