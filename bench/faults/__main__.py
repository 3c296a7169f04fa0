"""Kill and freeze the real engine under mixed traffic, behind the gateway and behind nginx."""

import argparse
import shutil
import sys
from contextlib import ExitStack

import uvloop

from bench import RESULTS, servers
from bench.compare.columns import GATEWAY, NGINX, Setup
from bench.faults import report
from bench.faults.storm import Record, Script, Storm
from llama_gateway.tools.load.output import positive, save


def _gateway(script: Script) -> Record:
    env = {
        "LLAMA_GATEWAY_MAX_RESTARTS": str(script.kills + script.freezes),
        "LLAMA_GATEWAY_STALL_TIMEOUT": str(script.stall_timeout),
    }
    with servers.gateway(Setup().flags(), env) as server:
        server.wait_ready()
        record = uvloop.run(Storm(server, script).run())
        shutil.copy(server.log, RESULTS / "faults-gateway.log")
        return record


def _nginx(script: Script) -> Record:
    """As shipped, nothing follows the first kill but 502s. So we restart its engine for it."""
    flags = Setup().flags()
    program = servers.engine_command(flags, {}).argv[0]
    command = servers.Command([program, *flags], servers.environment())
    with servers.nginx(command) as server, ExitStack() as engines:
        server.wait_ready()

        def revive() -> None:
            assert server.upstream
            server.upstream = engines.enter_context(servers.engine(command, server.upstream.port))

        return uvloop.run(Storm(server, script, revive).run())


def main() -> int:
    fronts = {NGINX: _nginx, GATEWAY: _gateway}
    parser = argparse.ArgumentParser(prog="python -m bench.faults", description=__doc__)
    add = parser.add_argument
    add("--columns", nargs="+", choices=fronts, default=list(fronts))
    add("--scale", type=positive, default=1, help="multiplies the 300 s, 20 kills and 3 freezes")
    add("--rate", type=positive, default=0.7, help="requests a second (0.7)")
    add("--stall-timeout", type=positive, default=8, help="seconds that a freeze lasts (8)")
    add("--seed", type=int, default=1)
    options = parser.parse_args()
    kills, freezes = (max(1, round(each * options.scale)) for each in (20, 3))
    script = Script(
        300 * options.scale, kills, freezes, options.rate, options.stall_timeout, options.seed
    )
    RESULTS.mkdir(exist_ok=True)
    records = {}
    for name in options.columns:
        print(f"{name}: {script.seconds:g} s, {kills} kills, {freezes} freezes", flush=True)
        records[name] = fronts[name](script)
        save(RESULTS / f"faults-{name}.json", {"script": script, "record": records[name]})
    text = report.markdown(records) + "\n"
    missed = report.misses(records[GATEWAY], script) if GATEWAY in records else []
    if GATEWAY in records:
        text += "".join(f"\n- Missed: {m}" for m in missed) or "\nThe gateway met every target."
    (RESULTS / "faults.md").write_text(text + "\n")
    print(f"\n{text}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
