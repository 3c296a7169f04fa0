"""Count the engine's forward passes for each decode step, with about half of its slots busy.

Answers have mixed lengths, and each caller rests between two of them. Then one caller goes on
alone in a shared cache, and the cells that its attention reads are counted. The engine logs each
step and each pass, so the counts need no GPU.
"""

import argparse
import random
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import servers
from bench.servers import Server
from tests.support.tiny_model import tiny_model

_ANSWERS = 6  # For each caller.
_MEDIAN_TOKENS = 100
_LONE_ANSWERS, _LONE_TOKENS = 60, 200
_CELLS = re.compile(rb"find_slot: stream\[0\], n = +(\d+)")


def _call(server: Server, seed: int) -> int:
    rng, total = random.Random(seed), 0
    for _ in range(_ANSWERS):
        tokens = 2 + int(_MEDIAN_TOKENS * min(6, rng.lognormvariate(0, 0.8)))
        body = {"prompt": f"{rng.random()}"[2:8], "n_predict": tokens, "ignore_eos": True}
        began = time.monotonic()
        if server.call("/completion", body, timeout=300)[0] != 200:
            raise SystemExit("A request failed.")
        time.sleep((time.monotonic() - began) / tokens * _MEDIAN_TOKENS * rng.uniform(0.1, 0.7))
        total += tokens
    return total


def count(slots: int, *, shared: bool, alone: bool) -> str:
    """One row of the table. With `alone`, the engine has no gateway to choose its slots."""
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        layout = "--kv-unified" if shared else "--no-kv-unified"
        flags = f"{layout} -np {slots} -c {1024 * slots} -t 1 --verbose --log-file {log.name}"
        arguments, env = [str(tiny_model()), *flags.split()], {"LLAMA_BATCH_DEBUG": "1"}
        front = (
            servers.engine(servers.engine_command(arguments, env))
            if alone
            else servers.gateway(arguments, env)
        )
        with front as server, ThreadPoolExecutor(slots) as pool:
            server.wait_ready()
            start = Path(log.name).stat().st_size
            tokens = sum(pool.map(lambda seed: _call(server, seed), range(slots)))
            text = Path(log.name).read_bytes()[start:]
    steps, passes = text.count(b"input batch info"), text.count(b"added ubatch to split")
    cache, chooser = "Shared" if shared else "For each slot", "Engine" if alone else "Gateway"
    return f"| {cache} | {chooser} | {tokens / steps:.1f} | {passes / steps:.2f} |"


def cells_after_a_crowd(slots: int) -> list[int]:
    """The cells that attention reads in each step of a lone caller."""
    flags = f"--kv-unified -np {slots} -c {1024 * slots} -t 1 --verbose"
    with servers.gateway([str(tiny_model()), *flags.split()], {"LLAMA_KV_CACHE_DEBUG": "1"}) as it:
        it.wait_ready()
        with ThreadPoolExecutor(slots) as pool:
            list(pool.map(lambda seed: _call(it, seed), range(slots)))
        start = it.log.stat().st_size
        body = {"prompt": "Hi", "n_predict": _LONE_TOKENS, "ignore_eos": True}
        for _ in range(_LONE_ANSWERS):
            it.call("/completion", body, timeout=300)
        return [int(each) for each in _CELLS.findall(it.log.read_bytes()[start:])]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.passes", description=__doc__)
    parser.add_argument("--slots", type=int, default=32, choices=range(2, 257), metavar="N")
    slots = parser.parse_args().slots
    print("| KV cache | Who chooses slots | Busy slots | Passes a step |\n|---|---|---|---|")
    for shared, alone in ((False, True), (False, False), (True, False)):
        print(count(slots, shared=shared, alone=alone), flush=True)
    cells = cells_after_a_crowd(slots)
    slow = next((step for step, each in enumerate(cells) if each < cells[0] / 2), len(cells))
    print(f"\nAfter a crowd, a lone caller reads {cells[0]:,} cells, less than half of them after")
    print(f"{slow:,} steps, and at most {max(cells[-_LONE_TOKENS:]):,} in its last answer.")


if __name__ == "__main__":
    main()
