"""What the scheduler learns of the engine's throughput and of answers' lengths."""

from dataclasses import astuple

import pytest

from llama_gateway.scheduling.forecast import Forecast
from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.lengths import Lengths
from llama_gateway.scheduling.throughput import Throughput, ThroughputMeter
from llama_gateway.scheduling.tracker import Tracker
from llama_gateway.scheduling.types import Demand, Ticket


def grant(prompt=100, limit=None, written=None, media=0, **fields):
    made = Grant(Ticket(Demand(prompt=prompt, limit=limit, media=media), 0, **fields))
    if written is not None:
        made.started, made.generated = 1, written
    return made


class Engine:
    """Requests that the test moves along by hand."""

    def __init__(self):
        self.running = set()
        self.tracker = Tracker(self.running)

    def start(self, at, *arguments, **fields):
        started = grant(*arguments, **fields)
        started.started = at
        self.tracker.starts(started)
        self.running.add(started)
        return started

    def write(self, writer, at, length):
        writer.first_token = writer.first_token or at
        writer.last_token, writer.generated = at, length

    def end(self, ended, at, finished=True):
        self.tracker.ends(ended, at, finished=finished)
        self.running.remove(ended)

    def throughput(self, at):
        return pytest.approx(astuple(self.tracker.throughput(at)), abs=1e-6)


@pytest.fixture
def engine():
    return Engine()


def test_batches_of_several_sizes_show_what_a_batch_and_a_token_cost():
    meter = ThroughputMeter()
    for batch_size in (1, 8, 16):
        meter.stepped(batch_size, 10, 10 * (0.020 + 0.004 * batch_size), now=0)
    assert astuple(meter.read(0)) == pytest.approx((0, 0.020, 0.004), rel=0.05)


@pytest.mark.parametrize("prompt_token", [0, 0.001, 1])
def test_one_batch_size_is_predicted_as_it_was_measured(prompt_token):
    meter = ThroughputMeter()
    meter.prefilled(100, 100 * prompt_token, now=0)
    meter.stepped(4, 10, 0.5, now=0)
    throughput = meter.read(0)
    assert throughput.step(4) == pytest.approx(0.05)
    assert (
        0 < throughput.step(1) <= throughput.step(4) <= throughput.step(8) <= 2 * throughput.step(4)
    )


def test_old_measurements_fade_and_then_expire():
    meter = ThroughputMeter()
    meter.prefilled(100, 4, now=0)
    meter.prefilled(100, 1, now=15)
    assert meter.read(15).prompt_token == pytest.approx(0.02)
    assert meter.read(76) == Throughput()


def test_an_answer_that_waits_for_a_prompt_does_not_make_batches_look_slow(engine):
    first = engine.start(1)
    engine.write(first, 2, 1)
    engine.write(first, 3, 11)
    second = engine.start(3, 1000)
    engine.write(first, 13.1, 12)
    engine.write(second, 13.1, 1)
    throughput = engine.tracker.throughput(13.1)
    assert (throughput.prompt_token, throughput.step(1)) == pytest.approx((0.01, 0.1))


def test_prompts_in_one_batch_share_its_time(engine):
    for each in [engine.start(1) for _ in range(4)]:
        engine.write(each, 5, 1)
    assert engine.throughput(5) == (0.01, 0, 0.015)


@pytest.mark.parametrize(("left_at", "prompt_token"), [(2.5, 0.01), (12, 0.03)])
def test_callers_who_leave_in_prefill_can_only_make_it_look_slower(engine, left_at, prompt_token):
    engine.write(first := engine.start(1), 2, 1)
    engine.end(first, 2)
    for each in [engine.start(2), engine.start(2)]:
        engine.end(each, left_at, finished=False)
    assert engine.tracker.throughput(left_at).prompt_token == pytest.approx(prompt_token, rel=0.2)


@pytest.mark.parametrize(
    ("other", "at_first_token", "at_end"),
    [
        ("streamed", 0, 0.01),  # The sample is complete only when both prefills have ended.
        ("sent whole", 0.01, 0.01),
        ("an image", 0, 0),  # The image's share of the time is unknown, so the sample is dropped.
        ("abandoned", 0, 20.5 / 2040),
        ("gone", 0.00727, 0.00727),  # A weighted mean of two bounds: 0.5 / 2000 and 19.4 / 2040.
    ],
)
def test_a_short_prompt_is_not_charged_for_a_long_one_beside_it(
    engine, other, at_first_token, at_end
):
    """Prompts take 10 ms a token, and the short one has waited for 2,000 of the other's."""
    long = engine.start(
        1, 2000, media=int(other == "an image"), reports_progress=other != "sent whole"
    )
    if other == "gone":
        engine.end(long, 1.5, finished=False)
    short = engine.start(2, 40)
    engine.write(short, 21.4, 1)
    assert engine.tracker.throughput(21.4).prompt_token == pytest.approx(at_first_token, rel=1e-3)
    if other in ("streamed", "an image"):
        engine.write(long, 21.4, 1)
    for each in list(engine.running):
        engine.end(each, 21.5, finished=other != "abandoned")
    assert engine.tracker.throughput(22).prompt_token == pytest.approx(at_end, rel=1e-3)


def test_short_embeddings_are_timed_by_their_ends(engine):
    engine.end(engine.start(1, 5, 0, reports_progress=False), 1.5)
    waiting = [grant(5, 0) for _ in range(9)]
    forecast = Forecast(engine.tracker, engine.running, 4, 2)
    assert forecast.seconds(grant(5, 0), waiting) == pytest.approx(5)


@pytest.mark.parametrize(("others", "throughput"), [(0, (0.01, 0.085, 0.015)), (1, (0, 0, 0))])
def test_an_answer_sent_whole_is_timed_only_where_it_ran_alone(engine, others, throughput):
    whole, *_ = [engine.start(1, reports_progress=False) for _ in range(1 + others)]
    whole.generated, whole.generation_seconds = 11, 1
    engine.end(whole, 3)
    assert engine.throughput(3) == throughput


def lengths_of(*finished):
    lengths = Lengths()
    for length in finished:
        lengths.note(grant(written=length), finished=True)
    return lengths


@pytest.mark.parametrize(
    ("limit", "written", "expected"),
    [(None, None, 30), (15, None, 15), (None, 35, 400), (100, 35, 100), (None, 500, 750)],
)
def test_an_answer_is_compared_with_those_that_came_as_far(limit, written, expected):
    assert lengths_of(10, 20, 30, 40, 400).expected(grant(100, limit, written)) == expected


def test_answers_that_were_cut_off_count_only_if_they_were_already_long():
    lengths = lengths_of(20)
    for written in (1, 2, 3, 90):
        lengths.note(grant(written=written), finished=False)
    assert (lengths.expected(grant()), lengths.longest()) == (90, 90)
