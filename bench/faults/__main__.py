"""Kill and freeze the real engine under traffic from real clients, and judge every answer."""

import argparse
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from bench import RESULTS, servers
from bench.compare.columns import GATEWAY, NGINX, Setup
from bench.faults import report, unbroken
from bench.faults.clients import Clients
from bench.faults.questions import Api
from bench.faults.storm import Record, Script, Storm
from llama_gateway.tools.load.output import count, positive, save
from tests.support.sagemaker import local_runtime

# Clearing a large KV cache would be most of each restart, and so most of the run.
_SETUP = Setup(settings=(("CTX_SIZE", "1024"), ("PARALLEL", "4"), ("NO_WARMUP", "true")))


def _run(
    server: servers.Server,
    script: Script,
    apis: list[Api],
    revive: Callable[[], None] | None = None,
) -> Record:
    server.wait_ready()
    with local_runtime(server.url) as runtime, closing(Clients(server.url, runtime)) as clients:
        known = unbroken.learn(server, clients, apis)
        print(f"{len(known.answers)} questions are right, at {known.rate:.1f} a second", flush=True)
        return Storm(server, clients, known, script, revive).run()


def _gateway(script: Script, flags: list[str], folder: Path) -> Record:
    env = {
        "LLAMA_GATEWAY_MAX_RESTARTS": str(script.kills + script.freezes),
        "LLAMA_GATEWAY_STALL_TIMEOUT": str(script.stall_timeout),
    }
    with servers.gateway(flags, env) as server:
        try:
            return _run(server, script, list(Api))
        finally:
            shutil.copy(server.log, folder / "gateway.log")


def _nginx(script: Script, flags: list[str], folder: Path) -> Record:
    """As shipped, nothing follows the first kill but 502s. So we restart its engine for it."""
    program = servers.engine_command(flags, {}).argv[0]
    command = servers.Command([program, *flags], servers.environment())
    with servers.nginx(command) as server, ExitStack() as engines:

        def revive() -> None:
            assert server.upstream
            server.upstream = engines.enter_context(servers.engine(command, server.upstream.port))

        return _run(server, script, [Api.CHAT], revive)  # Its /invocations serves only chat.


def main() -> int:
    fronts = {NGINX: _nginx, GATEWAY: _gateway}
    parser = argparse.ArgumentParser(prog="python -m bench.faults", description=__doc__)
    add = parser.add_argument
    add("--columns", nargs="+", choices=fronts, default=[GATEWAY], help=f"({GATEWAY})")
    add("--scale", type=positive, default=1, help="multiplies the 100 kills and 5 freezes")
    add("--callers", type=count, default=4, help="requests open at once (4)")
    add("--overload", type=positive, metavar="TIMES", help="send this multiple of the capacity")
    add("--stall-timeout", type=positive, default=3, help="seconds that a freeze lasts (3)")
    add("--threads", type=count, help="the engine's threads, for a machine that is not idle")
    add("--seed", type=int, default=1)
    options = parser.parse_args()
    kills, freezes = (max(1, round(each * options.scale)) for each in (100, 5))
    script = Script(
        kills, freezes, options.callers, options.overload, options.stall_timeout, options.seed
    )
    folder = RESULTS / ("faults-overload" if script.overload else "faults")
    folder.mkdir(parents=True, exist_ok=True)
    flags = _SETUP.flags() + (["--threads", str(options.threads)] if options.threads else [])
    records = {}
    for name in options.columns:
        print(f"{name}: {kills} kills, {freezes} freezes", flush=True)
        records[name] = fronts[name](script, flags, folder)
        save(folder / f"{name}.json", {"script": script, "record": records[name]})
    text = report.markdown(records) + "\n"
    missed = report.misses(records[GATEWAY], script) if GATEWAY in records else []
    if GATEWAY in records:
        text += "".join(f"\n- Missed: {m}" for m in missed) or "\nThe gateway met every target."
    (folder / "report.md").write_text(text + "\n")
    print(f"\n{text}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
