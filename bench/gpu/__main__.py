"""Measure the gateway on a GPU beside nginx and the engine's ceiling, and write one report."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from bench import models
from bench.gpu import plan, report, run
from bench.shaped import SHAPES
from llama_gateway import __version__
from llama_gateway.tools.load.output import positive
from llama_supervisor.binary.devices import used_by_default
from llama_supervisor.binary.gpu import find_nvidia
from llama_supervisor.binary.probe import probe_engine
from llama_supervisor.machine import read_machine

_START_SECONDS = 20  # This is allowed for a setup's start and stop, when judging what still fits.


def _options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    add = parser.add_argument
    add("--tiny", action="store_true", help="only try the run itself, in seconds and on any CPU")
    add("--model", choices=SHAPES, default="llama-8b", help="only `tiny` runs without a GPU")
    add("--seconds", type=positive, default=5, help="the length of each sample (5)")
    add("--minutes", type=positive, default=10, help="setups that would end later are left out")
    add("--output", type=Path, default=Path("bench/results/gpu.md"), help="the report's file")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    options, engine = _options(argv), models.engine()
    end = time.monotonic() + 60 * options.minutes
    gpus = used_by_default(probe_engine(engine, os.environ, find_nvidia(os.environ)).gpus)
    if not (gpus or options.tiny or options.model == "tiny"):
        raise SystemExit(
            f"{engine} finds no GPU. Build one that does with `.venv/bin/llama-gateway engine "
            "build --cuda-arch native`, or try the run on a CPU with ARGS=--tiny."
        )
    if options.tiny:
        setups, seconds = plan.tiny_plan(), 0.2
    else:
        small = "tiny" if options.model == "tiny" else "qwen-0.5b"
        names = [gpu.name for gpu in gpus]
        setups, seconds = plan.full_plan(options.model, small, names), options.seconds
    cards = ", ".join(gpu.description for gpu in gpus) or "no GPU"
    about = (
        f"Gateway {__version__} and `{engine}`, on {cards} and {read_machine().cores} cores. The "
        f"model has the shape `{setups[0].model}`, and a sample lasts {seconds:g} s."
    )
    chats = [load for load in setups[0].loads if load.name.endswith(("caller", "callers"))]
    ceiling = run.ceiling(setups[0], chats)
    outcomes: list[run.Outcome] = []
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for setup in setups:
        print(f"{setup.table}: {setup.label}", file=sys.stderr, flush=True)
        if time.monotonic() + _START_SECONDS + 1.5 * seconds * len(setup.loads) > end:
            outcomes.append(run.Outcome(setup, failure="it needs more --minutes."))
        else:
            outcomes.append(run.run(setup, seconds, kills=setup is setups[1]))
        # The report is written as the run goes, so that an interrupted one leaves what it has.
        options.output.write_text(report.render(about, outcomes, ceiling))
    print(f"{options.output.read_text()}\nThis report is in {options.output}.")
    kill = outcomes[1].kill
    return 0 if kill and kill.whole == kill.answers and not outcomes[0].failure else 1


if __name__ == "__main__":
    sys.exit(main())
