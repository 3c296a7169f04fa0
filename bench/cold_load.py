"""Time to the first token of a model that is not loaded, on the gateway and on Ollama.

Both servers run with their defaults, are up before the clock starts, and take turns. The file is
in the page cache for both, so this measures the servers and not the disk.
"""

import argparse
import http.client
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import orjson

from bench import ollama, servers
from bench.models import large_model
from bench.servers import Server
from tests.support.real_models import chat_model

MODELS: dict[str, Callable[[], Path]] = {"small": chat_model, "large": large_model}
# Without a system message, only one of the two chat templates would add its own.
_MESSAGES = [
    {"role": "system", "content": "You are a helpful assistant."},
    {"role": "user", "content": "Why is the sky blue? Answer in one sentence."},
]
_CHAT = {"model": ollama.MODEL, "messages": _MESSAGES, "max_tokens": 4, "temperature": 0}
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


@dataclass
class Column:
    server: Server
    unload: Callable[[], object]
    seconds: list[float] = field(default_factory=list)
    prompt_tokens: int = 0

    def measure(self) -> None:
        self._wait_until_unloaded()
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=300)
        with closing(connection):
            began, first = time.perf_counter(), None
            connection.request("POST", "/v1/chat/completions", orjson.dumps(_CHAT | _STREAMED))
            response = connection.getresponse()
            if response.status != 200:
                raise SystemExit(f"A load failed: {response.status} {response.read(300)!r}")
            for line in response:
                event = orjson.loads(line[5:]) if line.startswith(b"data: {") else {}
                if any(each["delta"].get("content") for each in event.get("choices", ())):
                    first = first or time.perf_counter()
                if usage := event.get("usage"):
                    self.prompt_tokens = usage["prompt_tokens"]
        if first is None:
            raise SystemExit("An answer had no token.")
        self.seconds.append(first - began)
        self.unload()
        self._wait_until_unloaded()  # Its exit must not take a core from the other server.

    def _wait_until_unloaded(self) -> None:
        deadline = time.monotonic() + 60
        while self.server.process.children():
            if time.monotonic() > deadline:
                raise SystemExit("A server did not unload its model.")
            time.sleep(0.05)


@contextmanager
def _gateway(model: Path) -> Iterator[Column]:
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
        table = f"[backends.{ollama.MODEL}]\nmodel = '{model}'\n"
        print(table, 'load = "demand"', "idle_timeout = 0.2", sep="\n", file=config, flush=True)
        with servers.gateway([], {"LLAMA_GATEWAY_CONFIG": config.name}) as server:
            server.wait_ready()
            yield Column(server, lambda: None)


@contextmanager
def _ollama(program: str, model: Path) -> Iterator[Column]:
    unload = {"model": ollama.MODEL, "keep_alive": 0}
    with ollama.unloaded(program, model) as server:
        yield Column(server, lambda: server.call("/api/generate", unload, timeout=60))


def compare(program: str, model: Path, rounds: int) -> str:
    """One row of the table."""
    with _ollama(program, model) as theirs, _gateway(model) as ours:
        for number in range(1 + rounds):  # The first round fills the page cache.
            for column in (ours, theirs) if number % 2 else (theirs, ours):
                column.measure()
    ratios = [a / b for a, b in zip(ours.seconds[1:], theirs.seconds[1:], strict=True)]
    cells = [model.stem, *(_spread(each.seconds[1:]) for each in (ours, theirs)), _spread(ratios)]
    return f"| {' | '.join(cells)} | {ours.prompt_tokens} and {theirs.prompt_tokens} |"


def _spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.cold_load", description=__doc__)
    parser.add_argument("--ollama", default="ollama", help="the program")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=7, choices=range(1, 100), metavar="N")
    options = parser.parse_args()
    program = ollama.find(options.ollama)
    print("| Model | Gateway, s | Ollama, s | Ratio | Prompt tokens |\n|---|---|---|---|---|")
    for name in options.models:
        print(compare(program, MODELS[name](), options.rounds), flush=True)


if __name__ == "__main__":
    main()
