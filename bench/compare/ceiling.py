"""The engine's own speed in perfect batches, which no server on top of it can pass."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

import orjson

from bench import models, servers
from bench.compare.trial import Cell
from llama_supervisor.machine import read_machine

_MODES = {"repacked": [], "not repacked": ["--no-repack"]}


def measure(model: Path, callers: Sequence[int], scale: float) -> dict[str, list[float]]:
    """Tokens a second of prefill, and of decode for each number of callers, in both modes."""
    if not (program := models.beside_engine("llama-batched-bench")):
        print("No ceiling is measured, as llama-batched-bench is not beside the engine.")
        return {}
    prompt, answer = (str(max(1, round(each * min(scale, 1)))) for each in (32, 8))
    command = [
        str(program),
        "--model",
        str(model),
        "--ctx-size",
        "4096",
        "--output-format",
        "jsonl",
    ]
    command += ["-npp", prompt, "-ntg", answer, "-npl", ",".join(map(str, callers))]
    command += ["--threads", str(read_machine().cores or 1)]
    speeds: dict[str, list[float]] = {}
    for mode, flags in _MODES.items():
        done = subprocess.run(
            [*command, *flags], env=servers.environment(), capture_output=True, check=False
        )
        rows = [orjson.loads(line) for line in done.stdout.splitlines() if line.startswith(b"{")]
        if done.returncode or not rows:
            raise SystemExit(f"{program} failed:\n{done.stderr.decode(errors='replace')[-2000:]}")
        speeds[f"prefill, {mode}"] = [max(row["speed_pp"] for row in rows)]
        speeds |= {f"decode for {row['pl']}, {mode}": [row["speed_tg"]] for row in rows}
    return speeds


def limit(cell: Cell, callers: int, prefilled: int, generated: int) -> float:
    """The generated tokens a second at which that work would be done, in the better mode."""
    seconds = (
        prefilled / cell.samples[f"prefill, {mode}"][0]
        + generated / cell.samples[f"decode for {callers}, {mode}"][0]
        for mode in _MODES
    )
    return generated / min(seconds)
