"""Measure the CPU time of a token, and tokens a second, beside nginx with the same engine."""

import argparse
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from random import Random
from statistics import median
from typing import NamedTuple

import uvloop

from bench import RESULTS, models, servers
from bench.compare import release
from bench.compare.columns import GATEWAY, NGINX, RELEASE
from bench.fast.callers import INVOCATIONS, KINDS, PLAIN, requests, send_all
from bench.shaped import shaped_model
from llama_gateway.tools.load.output import count, figure, table

_SLOT_TOKENS = 512
_THROUGH_NGINX = (PLAIN, INVOCATIONS)  # The other kinds are compared with a plain stream.
# For each number of streams: the most CPU time and the least speed, as multiples of nginx's.
_TARGETS = {64: (1.2, 1.0), 256: (2.0, 0.9)}
_MOST_AGAINST_PLAIN = 2


class Cost(NamedTuple):
    microseconds: float  # Of the front's CPU time, for each token.
    tokens_per_second: float


Samples = dict[tuple[str, str], list[Cost]]  # By kind and front, with one for each round.


def _cost(server: servers.Server, kind: str, streams: int, answers: int, seed: int) -> Cost:
    asked = list(requests(KINDS[kind], Random(f"{kind} {seed}"), answers))
    began, before = time.perf_counter(), server.front_cpu_seconds()
    uvloop.run(send_all(server.port, asked, streams))
    seconds, spent = time.perf_counter() - began, server.front_cpu_seconds() - before
    tokens = sum(each for _, each in asked)
    return Cost(1e6 * spent / tokens, tokens / seconds)


def _measure(streams: int, options: argparse.Namespace) -> Samples:
    sizes = ["--parallel", str(streams), "--ctx-size", str(streams * _SLOT_TOKENS)]
    flags = [str(shaped_model("fast")), *sizes, "--threads", "1"]
    flags += ["--kv-unified"] if options.shared_cache else []
    samples: Samples = defaultdict(list)
    with ExitStack() as stack:
        starts = {
            NGINX: servers.nginx(servers.engine_command(flags, {})),
            GATEWAY: servers.gateway(flags, {}),
        }
        if options.release:
            starts[RELEASE] = servers.gateway(flags, {}, release.wrapper(options.release))
        fronts = [(name, stack.enter_context(start)) for name, start in starts.items()]
        for _, server in fronts:
            server.wait_ready()
            _cost(server, PLAIN, streams, streams // 4 + 1, seed=-1)
        for number in range(options.rounds):
            fronts.reverse()
            for kind in dict.fromkeys([PLAIN, *options.kinds]):
                for name, server in fronts:
                    if name != NGINX or kind in _THROUGH_NGINX:
                        cost = _cost(server, kind, streams, streams * options.waves, number)
                        samples[kind, name].append(cost)
                        print(streams, kind, name, *map(figure, cost), flush=True)
    return samples


def _row(streams: int, kind: str, front: str, samples: Samples) -> list[object]:
    own = samples[kind, front]
    row: list[object] = [streams, kind, front, *(figure(median(x)) for x in zip(*own, strict=True))]
    if front == NGINX:
        return [*row, "", "", "", ""]
    base = (kind, NGINX) if kind in _THROUGH_NGINX else (PLAIN, front)
    pairs = list(zip(own, samples[base], strict=True))
    cpu, speed = (median(ours[n] / theirs[n] for ours, theirs in pairs) for n in (0, 1))
    target = _TARGETS.get(streams) if kind in _THROUGH_NGINX else (_MOST_AGAINST_PLAIN, 0)
    verdict = "" if not target else "met" if cpu <= target[0] and speed >= target[1] else "missed"
    return [*row, NGINX if NGINX in base else PLAIN, f"{cpu:.2f}", f"{speed:.2f}", verdict]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.fast", description=__doc__)
    add = parser.add_argument
    add("--streams", nargs="+", type=count, default=list(_TARGETS), help="and as many slots")
    add("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    add("--rounds", type=count, default=3, help="(3)")
    add("--waves", type=count, default=3, help="answers for each stream in a round (3)")
    add("--shared-cache", action="store_true", help="one KV cache for all slots, as on a GPU")
    add("--release", metavar="COMMIT", help="measure this earlier commit too")
    add("--out", type=Path, default=RESULTS / "fast.md", help="(bench/results/fast.md)")
    options = parser.parse_args()
    print("Engine:", models.engine(), flush=True)
    rows = []
    for streams in options.streams:
        samples = _measure(streams, options)
        rows += [_row(streams, kind, front, samples) for kind, front in sorted(samples)]
    header = "Streams, Kind, Front, µs a token, Tokens a second, Against, CPU, Speed, Target"
    text = table(header.split(", "), rows)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(text + "\n")
    print(f"\n{text}")


if __name__ == "__main__":
    main()
