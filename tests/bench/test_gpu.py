"""`make bench-gpu` must work at its first try on a GPU, so its tiny form runs here."""

import os
import re
import subprocess
import sys
from asyncio import Event, sleep
from contextlib import asynccontextmanager
from dataclasses import replace
from multiprocessing import get_context
from threading import Timer
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from bench import models, shaped
from bench.gpu import report, run, traffic
from bench.gpu.plan import LAYOUTS, full_plan, tiny_plan
from llama_supervisor.binary.probe import probe_engine
from llama_supervisor.flags.read import read_flags
from tests.supervisor.sizing.test_placement import L4, LLAMA_8B, on_cards, replicas


def test_the_tiny_form_reports_speeds_the_ceiling_memory_and_a_kill(tmp_path):
    command = [sys.executable, "-m", "bench.gpu", "--tiny", "--output", tmp_path / "gpu.md"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    text = (tmp_path / "gpu.md").read_text()
    assert re.search(r"gateway, tiny +\| [\d,.]+ \([\d.]+x\), [\d,.]+ ms", text)
    assert re.search(r"gateway, tiny +\| \d+%", text)
    assert re.search(r"512 tokens, in \d+ slots .*\| [1-9]\d* of [1-9]\d*", text)
    assert re.search(r"([1-9]\d*) of \1 answers were whole", text)
    assert "## Problems" not in text


def test_the_engine_knows_every_flag_of_the_full_run_and_each_comparison_has_its_load():
    options = probe_engine(models.engine(), os.environ, None).options
    setups = {each.label: each for each in full_plan("llama-8b", "qwen-0.5b", ["CUDA0"])}
    for each in setups.values():
        read_flags(options, each.arguments, {})
        assert not each.baseline or set(each.loads) <= set(setups[each.baseline].loads)


def test_on_four_cards_a_layout_has_only_the_slots_that_its_callers_fill():
    for each in full_plan("llama-8b", "qwen-0.5b", [f"CUDA{n}" for n in range(4)]):
        if each.table == LAYOUTS:
            made = on_cards(LLAMA_8B, [L4] * 4, " ".join(each.arguments))
            if "--device" in each.arguments:  # The estimator then reports that card alone.
                made = replace(made, estimates=on_cards(LLAMA_8B, [L4]).estimates)
            plans = replicas(made)
            assert sum(plan.slots for plan in plans) == each.loads[-1].callers


def test_a_process_whose_callers_are_queued_counts_no_tokens_after_the_others_leave(monkeypatch):
    """The stand-in serves one process at a time, and floods the later one with tokens."""
    context = get_context("fork")
    slot, served, tokens = context.Lock(), context.Value("i", 0), (" a", " a" * 1_000_000)

    @asynccontextmanager
    async def connect(_url):
        has_slot = Event()

        async def send(_body, _patience, result):
            if not has_slot.is_set():
                has_slot.set()
                while not slot.acquire(block=False):
                    await sleep(0.005)
                turn, served.value = served.value, served.value + 1
                try:
                    while True:
                        result.text += tokens[turn]
                        await sleep(0.05)
                finally:
                    # Only a process that waits for its first token without end is still there.
                    (timer := Timer(20, slot.release)).daemon = True
                    timer.start()
            await Event().wait()

        yield SimpleNamespace(send=send)

    monkeypatch.setattr(traffic, "connect", connect)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    speed = traffic.measure("", traffic.Load("queued", 64), 0.2)
    assert 0 < speed.tokens_per_second < 1000


def test_no_ratio_is_given_against_a_front_that_failed_its_requests():
    def cells(errors):
        speeds = (traffic.Speed(10, None, errors), traffic.Speed(770, None, []))
        pairs = zip(tiny_plan(), speeds, strict=True)
        outcomes = [run.Outcome(setup, speeds={"load": speed}) for setup, speed in pairs]
        return report.render("", outcomes, run.Ceiling())

    assert "(77.00x)" in cells([])
    assert "77.00x" not in (failed := cells(["Context size has been exceeded."]))
    assert "(with errors)" in failed


def test_the_report_says_why_it_has_no_ceiling(monkeypatch):
    monkeypatch.setattr(models, "beside_engine", lambda _: None)
    ceiling = run.ceiling(tiny_plan()[0], [])
    assert "llama-batched-bench is not beside the engine" in report.render("", [], ceiling)


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "Q4_K", "Q6_K"])
def test_random_blocks_have_the_spread_that_keeps_a_deep_model_finite(kind):
    kind = gguf.GGMLQuantizationType[kind]
    values = gguf.dequantize(shaped._blocks(np.random.default_rng(0), kind, 0.02), kind)
    assert (values.mean(), values.std()) == pytest.approx((0, 0.02), abs=0.001)
