"""Measure the gateway beside nginx. Results accumulate, so one workload can be run again alone."""

import argparse
import shlex
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import orjson

from bench.compare import report
from bench.compare.columns import COLUMNS, Lab
from bench.compare.plan import WORKLOADS
from bench.compare.runner import Runner
from bench.compare.trial import Cell
from bench.output import RESULTS, count, figure, positive, save

_DEPARTURES = ("scale", "overload_rate", "gateway_args", "gateway_env")


def _assignments(text: str) -> dict[str, str]:
    return dict(each.split("=", 1) for each in shlex.split(text))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.compare", description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--columns", nargs="+", choices=COLUMNS, default=COLUMNS)
    add("--rounds", type=count, default=3)
    add("--scale", type=positive, default=1, help="multiplies each workload's length")
    add("--overload-rate", type=positive, default=8, help="callers a second (8)")
    add("--gateway-args", type=shlex.split, default=[], help="as in --gateway-args='-np 8'")
    add("--gateway-env", type=_assignments, default={}, help="as in --gateway-env='A=1 B=2'")
    add("--out", type=Path, help="bench/results/compare; .../experiment with one of the last four")
    add("--report", action="store_true", help="only render the results that are there")
    options = parser.parse_args()
    options.departures = ", ".join(
        f"{name}={value}"
        for name in _DEPARTURES
        if (value := getattr(options, name)) != parser.get_default(name)
    )
    options.out = options.out or RESULTS / ("experiment" if options.departures else "compare")
    return options


def _progress(cell: Cell) -> str:
    samples = ", ".join(f"{figure(median(v))} {metric}" for metric, v in cell.samples.items())
    return (
        f"round {cell.round} {cell.workload:13} {cell.column:8} {samples}; "
        f"{cell.prefilled_tokens} prefilled, {cell.generated_tokens} generated; "
        f"{cell.front_mb:.0f}+{cell.engine_mb:.0f} MB {cell.errors or ''}"
    )


def _schedule(names: list[str], rounds: int) -> Iterator[tuple[str, int]]:
    for done in range(rounds):
        for name in names:
            workload = WORKLOADS[name]
            if not (workload.once and done):
                for repeat in range(workload.repeats):
                    yield name, done * workload.repeats + repeat + 1


def _measure(runner: Runner, options: argparse.Namespace) -> None:
    start = time.monotonic()
    print("Engine:", runner.lab.engine, flush=True)
    for name, number in _schedule(options.workloads, options.rounds):
        columns = [each for each in WORKLOADS[name].columns if each in options.columns]
        for cell in runner.round(name, columns, number) if columns else ():
            if number == 1:
                for earlier in options.out.glob(f"{name}.{cell.column}.*.json"):
                    earlier.unlink()
            save(options.out / f"{name}.{cell.column}.{number}.json", cell)
            print(f"{time.monotonic() - start:4.0f} s", _progress(cell), flush=True)


def main() -> None:
    options = _parse()
    if not options.report:
        with tempfile.TemporaryDirectory() as scratch:
            lab = Lab(Path(scratch), options.gateway_args, options.gateway_env)
            _measure(Runner(lab, options.scale, options.overload_rate, options.departures), options)
    cells = [Cell(**orjson.loads(path.read_bytes())) for path in sorted(options.out.glob("*.json"))]
    if not cells:
        raise SystemExit(f"{options.out} holds no results. Run some workloads first.")
    text = report.markdown(cells)
    (options.out / "report.md").write_text(text)
    report.plot(cells, options.out / "report.png")
    print(f"\n{text}\nThe cells, the table and the plot are in {options.out}")


if __name__ == "__main__":
    main()
