"""The gateway's CPU time for each streamed event, with and without keeping the answer's text."""

import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from bench import models, servers, standin
from bench.compare.columns import Setup

_EVENTS = 500
_PAIRS = 20
_MOST = 1.15
# No setting turns the transcript off, so the baseline is started through this program.
_WITHOUT_TRANSCRIPT = """
import runpy, sys
from llama_gateway.api import chat
object.__setattr__(chat.SPEC, "transcribe", lambda request: None)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def _microseconds(server: servers.Server) -> float:
    """Events come 2 ms apart, so that each has its own read and write."""
    messages = [{"role": "user", "content": "Go on."}]
    body = {"messages": messages, "max_tokens": _EVENTS, "stream": True, "pause": 0.002}
    before = server.front_cpu_seconds()
    status, answer = server.call("/v1/chat/completions", body, 60)
    if status != 200 or answer.count(b'" word"') != _EVENTS:
        raise SystemExit(f"The stream was not whole. It ended with {answer[-300:]!r}")
    return 1e6 * (server.front_cpu_seconds() - before) / _EVENTS


def main() -> int:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        env = {"LLAMA_GATEWAY_ENGINE": str(standin.install(folder, str(models.engine())))}
        kept: list[float] = []
        plain: list[float] = []
        sides = []
        for costs, wrapper in ((kept, []), (plain, [sys.executable, "-c", _WITHOUT_TRANSCRIPT])):
            server = stack.enter_context(servers.gateway(Setup().flags(), env, wrapper))
            server.wait_ready()
            _microseconds(server)
            sides.append((costs, server))
        for _ in range(_PAIRS):
            sides.reverse()
            for costs, server in sides:
                costs.append(_microseconds(server))
    low, ratio, high = statistics.quantiles(a / b for a, b in zip(kept, plain, strict=True))
    print(
        f"{statistics.median(kept):.1f} µs for each event, and {statistics.median(plain):.1f} µs "
        f"without the text: {ratio:.2f} times as much (quartiles {low:.2f} and {high:.2f})."
    )
    return 1 if ratio > _MOST else 0


if __name__ == "__main__":
    sys.exit(main())
