"""Try each limit on a fresh gateway, with KServe's arguments, under a 2 GiB memory cap."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from random import Random

import orjson
import uvloop

from bench import RESULTS, servers
from bench.limits.attempts import CLIENT_TIMEOUT, Attempt, attempts
from bench.limits.cap import Cap, memory_cap
from bench.pings import pinging
from bench.servers import Server
from llama_gateway.tools.load.client import connect
from llama_gateway.tools.load.output import figure, positive, save, table
from llama_gateway.tools.load.prompts import question
from llama_gateway.tools.load.result import Result
from tests.support.real_models import embedding_model

_CAP = 2 * 1024**3
# KServe's runtime and its guide's own additions, except that the host is loopback.
_KSERVE = "--host 127.0.0.1 --port 8080 --alias bench --ctx-size 2048 --metrics --threads 2"


@dataclass
class Finding:
    label: str
    endings: dict[str, int]
    seconds: float
    worst_ping_ms: float
    gateway_mb: float
    together_mb: float
    problems: list[str]

    def row(self) -> list[str]:
        endings = ", ".join(f"{k} ({n})" if n > 1 else k for k, n in self.endings.items())
        figures = (self.seconds, self.worst_ping_ms, self.gateway_mb, self.together_mb)
        verdict = "**" + "; ".join(self.problems) + "**" if self.problems else "held"
        return [self.label, endings, *map(figure, figures), verdict]


def _ending(result: Result) -> int | str:
    """The status, unless something went wrong that it does not tell."""
    refused = result.error == f"HTTP {result.status}"
    return result.error if result.error and not refused else result.status or 0


async def _try(attempt: Attempt, server: Server, cap: Cap) -> Finding:
    engine = server.engine()
    async with connect(server.url + "/invocations", keep_alive=False) as client:
        async with pinging(server.port) as delays:
            results = await attempt.action(server, client)
        embeds = attempt.model is embedding_model
        ordinary = {"input": "hello"} if embeds else question(Random(0), 4, 1)
        afterwards = await client.send(ordinary, 30)
    alive = server.process.poll() is None
    checks = {
        "wrong ending": any(_ending(each) not in attempt.expected for each in results),
        "nobody was answered": 200 in attempt.expected and not any(each.ok for each in results),
        "killed for memory": cap.oom_kills() > 0,
        "the engine was lost": not alive or server.engine() != engine,
        "the next request failed": not afterwards.ok,
    }
    return Finding(
        attempt.label,
        Counter(f"{_ending(each)} {each.code or ''}".strip() for each in results),
        max(each.ended for each in results) - min(each.started for each in results),
        max(delays),
        servers.peak_mb(server.process) if alive else 0,
        cap.peak_mb(),
        [problem for problem, found in checks.items() if found],
    )


def _measure(name: str, attempt: Attempt, extra: list[str]) -> Finding:
    model = attempt.model()
    with memory_cap(_CAP) as cap, tempfile.TemporaryDirectory() as folder:
        # A file's pages are charged to whoever touched them first, so copy it inside the cap.
        subprocess.run([*cap.wrapper, "cp", "-RL", model, folder], check=True)
        arguments = ["--model", str(Path(folder, model.name)), *_KSERVE.split(), *extra]
        env = {"LLAMA_GATEWAY_CLIENT_TIMEOUT": str(CLIENT_TIMEOUT)}
        with servers.gateway(arguments, env, cap.wrapper) as server:
            server.wait_ready()
            finding = uvloop.run(_try(attempt, server, cap))
            shutil.copy(server.log, RESULTS / "limits" / f"{name}.log")
            return finding


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.limits", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=attempts(1), default=list(attempts(1)))
    add("--scale", type=positive, default=1, help="multiplies the prompts and records")
    add("--gateway-args", type=str.split, default=[], help="as in --gateway-args='--threads 1'")
    options = parser.parse_args()
    planned, folder = attempts(options.scale), RESULTS / "limits"
    folder.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        finding = _measure(name, planned[name], options.gateway_args)
        save(folder / f"{name}.json", finding)
        print(" | ".join(finding.row()), flush=True)
    paths = [path for name in planned if (path := folder / f"{name}.json").exists()]
    findings = [Finding(**orjson.loads(path.read_bytes())) for path in paths]
    header = ["Attempt", "Ending", "Seconds", "Worst /ping, ms", "Gateway MB", "With engine", ""]
    text = table(header, (finding.row() for finding in findings))
    (folder / "report.md").write_text(text + "\n")
    print(f"\n{text}\n\nThe table and the gateways' logs are in {folder}")
    return 1 if any(finding.problems for finding in findings) else 0


if __name__ == "__main__":
    sys.exit(main())
