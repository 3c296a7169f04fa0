"""What the queue learns of the engine's speed and of answers' lengths."""

from dataclasses import astuple

import pytest

from llama_gateway.proxy.admission.demand import Demand
from llama_gateway.proxy.admission.forecast import Forecast
from llama_gateway.proxy.admission.lengths import Lengths
from llama_gateway.proxy.admission.pace import Pace
from llama_gateway.proxy.admission.speed import Speed, Speedometer
from llama_gateway.proxy.admission.ticket import Ticket
from llama_gateway.proxy.usage import Usage


def ticket(prompt=100, limit=None, written=None, **fields):
    made = Ticket(Demand(prompt=prompt, limit=limit), 0, **fields)
    if written is not None:
        made.started, made.usage.generated = 1, written
    return made


class Engine:
    """Requests that the test moves along by hand."""

    def __init__(self):
        self.running = set()
        self.pace = Pace(self.running)

    def start(self, at, *arguments, **fields):
        started = ticket(*arguments, started=at, **fields)
        self.pace.starts(started)
        self.running.add(started)
        return started

    def write(self, writer, at, length):
        writer.first_token = writer.first_token or at
        writer.last_token, writer.usage.generated = at, length

    def end(self, ended, at, finished=True):
        self.pace.ends(ended, at, finished=finished)
        self.running.remove(ended)

    def speed(self, at):
        return pytest.approx(astuple(self.pace.speed(at)), abs=1e-6)


@pytest.fixture
def engine():
    return Engine()


def test_crowds_of_several_sizes_show_what_a_batch_and_a_token_cost():
    meter = Speedometer()
    for crowd in (1, 8, 16):
        meter.stepped(crowd, 10, 10 * (0.020 + 0.004 * crowd), now=0)
    assert astuple(meter.read(0)) == pytest.approx((0, 0.020, 0.004), rel=0.05)


@pytest.mark.parametrize("prompt_token", [0, 0.001, 1])
def test_one_size_of_crowd_is_predicted_as_it_was_measured(prompt_token):
    meter = Speedometer()
    meter.prefilled(100, 100 * prompt_token, now=0)
    meter.stepped(4, 10, 0.5, now=0)
    speed = meter.read(0)
    assert speed.step(4) == pytest.approx(0.05)
    assert 0 < speed.step(1) <= speed.step(4) <= speed.step(8) <= 2 * speed.step(4)


def test_old_measurements_fade_and_then_expire():
    meter = Speedometer()
    meter.prefilled(100, 4, now=0)
    meter.prefilled(100, 1, now=15)
    assert meter.read(15).prompt_token == pytest.approx(0.02)
    assert meter.read(76) == Speed()


def test_an_answer_that_waits_for_a_prompt_does_not_make_batches_look_slow(engine):
    first = engine.start(1)
    engine.write(first, 2, 1)
    engine.write(first, 3, 11)
    second = engine.start(3, 1000)
    engine.write(first, 13.1, 12)
    engine.write(second, 13.1, 1)
    speed = engine.pace.speed(13.1)
    assert (speed.prompt_token, speed.step(1)) == pytest.approx((0.01, 0.1))


def test_prompts_in_one_batch_share_its_time(engine):
    for each in [engine.start(1) for _ in range(4)]:
        engine.write(each, 5, 1)
    assert engine.speed(5) == (0.01, 0, 0.015)


@pytest.mark.parametrize(("left_at", "prompt_token"), [(2.5, 0.01), (12, 0.03)])
def test_callers_who_leave_in_prefill_can_only_make_it_look_slower(engine, left_at, prompt_token):
    engine.write(first := engine.start(1), 2, 1)
    engine.end(first, 2)
    for each in [engine.start(2), engine.start(2)]:
        engine.end(each, left_at, finished=False)
    assert engine.pace.speed(left_at).prompt_token == pytest.approx(prompt_token, rel=0.2)


@pytest.mark.parametrize("other", ["streamed", "sent whole", "an image", "abandoned", "gone"])
def test_a_short_prompt_is_not_charged_for_a_long_one_beside_it(engine, other):
    """Prompts take 10 ms a token, and the short one has waited for 2,000 of the other's."""
    long = engine.start(1, 2000, may_linger=other == "sent whole")
    long.demand.media = other == "an image"
    if other == "gone":
        engine.end(long, 1.5, finished=False)
    short = engine.start(2, 40)
    engine.write(short, 21.4, 1)
    assert engine.pace.speed(21.4).prompt_token < 0.011
    if other in ("streamed", "an image"):
        engine.write(long, 21.4, 1)
    for each in list(engine.running):
        engine.end(each, 21.5, finished=other != "abandoned")
    assert engine.pace.speed(22).prompt_token < 0.011


def test_short_embeddings_are_timed_by_their_ends(engine):
    engine.end(engine.start(1, 5, 0, may_linger=True), 1.5)
    waiting = [ticket(5, 0) for _ in range(9)]
    forecast = Forecast(engine.pace, engine.running, 4, 2)
    assert forecast.seconds(ticket(5, 0), waiting) == pytest.approx(5)


@pytest.mark.parametrize(("others", "speed"), [(0, (0.01, 0.085, 0.015)), (1, (0, 0, 0))])
def test_an_answer_sent_whole_is_timed_only_where_it_ran_alone(engine, others, speed):
    whole, *_ = [engine.start(1, may_linger=True) for _ in range(1 + others)]
    whole.usage = Usage(100, 0, 11, generation_seconds=1)
    engine.end(whole, 3)
    assert engine.speed(3) == speed


def lengths_of(*finished):
    lengths = Lengths()
    for length in finished:
        lengths.note(ticket(written=length), finished=True)
    return lengths


@pytest.mark.parametrize(
    ("limit", "written", "expected"),
    [(None, None, 30), (15, None, 15), (None, 35, 400), (100, 35, 100), (None, 500, 750)],
)
def test_an_answer_is_compared_with_those_that_came_as_far(limit, written, expected):
    assert lengths_of(10, 20, 30, 40, 400).expected(ticket(100, limit, written)) == expected


def test_answers_that_were_cut_off_count_only_if_they_were_already_long():
    lengths = lengths_of(20)
    for written in (1, 2, 3, 90):
        lengths.note(ticket(written=written), finished=False)
    assert (lengths.expected(ticket()), lengths.longest()) == (90, 90)
