"""Load and unload models many times, and fail unless the gateway stays the same size.

Three models have the memory of two and are asked in turn, so each request loads one and unloads
another. The engine and the models are real.
"""

import argparse
import os
import re
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from bench import servers
from bench.servers import Server
from tests.support.real_models import chat_model

_NAMES = ("first", "second", "third")
_SMALL = ("--ctx-size", "512", "--parallel", "1", "--cache-ram", "0", "--threads", "1")
_MEMORY = "1150MiB"
_WARM_UP = 21  # These loads fill the gateway's caches and create every series.
_MOST_GROWTH_MB = 2
_LOADS = re.compile(rb"^llama_gateway_loads_total\S* (\S+)", re.MULTILINE)


@dataclass(frozen=True)
class Size:
    loads: int
    memory_mb: float
    descriptors: int
    series: int
    engines: int
    files: int  # These are in its private folder, where the engines' sockets are.


def _size(server: Server, folder: Path) -> Size:
    server.call("/metrics")  # This makes the gateway read the engines' own series.
    time.sleep(6)  # By then, idle connections to the engines have been closed.
    process, descriptors = server.process, server.process.num_fds()
    page = server.call("/metrics")[1]
    return Size(
        loads=round(sum(map(float, _LOADS.findall(page)))),
        memory_mb=round(process.memory_info().rss / servers.MB, 1),
        descriptors=descriptors,
        series=sum(not line.startswith(b"#") for line in page.splitlines()),
        engines=len(process.children()),
        files=sum(len(files) for _, _, files in os.walk(folder)),
    )


def _ask_in_turn(server: Server, numbers: range) -> None:
    for number in numbers:
        name = _NAMES[number % len(_NAMES)]
        body = {"model": name, "prompt": "Hi", "max_tokens": 1, "temperature": 0}
        status, answer = server.call("/v1/completions", body, timeout=120)
        if status != 200 or f'"{name}"'.encode() not in answer:
            raise SystemExit(f"Request {number} failed: {status} {answer[:300]!r}")


def run(loads: int) -> list[Size]:
    with tempfile.TemporaryDirectory() as models, tempfile.TemporaryDirectory() as private:
        for name in _NAMES:
            Path(models, f"{name}.gguf").symlink_to(chat_model())
        env = {"LLAMA_GATEWAY_MEMORY": _MEMORY, "TMPDIR": private}
        with servers.gateway(["--models-dir", models, *_SMALL], env) as server:
            server.wait_ready()
            sizes, done = [], 0
            for until in (_WARM_UP, _WARM_UP + loads // 2, _WARM_UP + loads):
                _ask_in_turn(server, range(done, until))
                sizes.append(_size(server, Path(private)))
                print(sizes[-1], flush=True)
                done = until
            return sizes


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.churn", description=__doc__)
    parser.add_argument("--loads", type=int, default=200, help="how many, after the warm-up")
    loads = parser.parse_args().loads
    first, *_, last = run(loads)
    if last.loads - first.loads != loads:
        raise SystemExit(f"{loads} requests caused {last.loads - first.loads} loads.")
    counts = ("descriptors", "series", "engines", "files")
    grown = [name for name in counts if getattr(last, name) > getattr(first, name)]
    if last.memory_mb - first.memory_mb > _MOST_GROWTH_MB:
        grown.append("memory")
    if grown:
        raise SystemExit(f"These have grown: {', '.join(grown)}.")
    print("All stayed flat.")


if __name__ == "__main__":
    main()
