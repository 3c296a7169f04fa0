"""How much useful work the scheduler gets from a simulated engine under load."""

import pytest

from tests.gateway.scheduling.simulation import (
    CPU,
    GPU,
    Call,
    Gateway,
    Nginx,
    evenly,
    tally,
    varied,
)


@pytest.fixture(scope="module")
def behind_nginx():
    """The overload of `make bench`."""
    return tally(Nginx(CPU).run(evenly(8, 30, leaves=6)))


def test_every_run_is_the_same():
    first, second = [Gateway(CPU).run(varied(3, 20, 200, 80, timeout=15)) for _ in range(2)]
    assert [(c.fate, c.ended) for c in first] == [(c.fate, c.ended) for c in second]


def test_with_a_deadline_an_overload_gets_six_times_nginxs_answers(behind_nginx):
    calls = Gateway(CPU, deadline=6).run(evenly(8, 30, timeout=6))
    assert tally(calls) >= 6 * behind_nginx > 0
    assert tally(calls, "late") <= 0.05 * tally(calls)


def test_with_nothing_set_an_overload_gets_nearly_as_many(behind_nginx):
    """It falls short of six times, since the first to start leave before anything is known."""
    assert tally(Gateway(CPU).run(evenly(8, 30, leaves=6))) >= 5.8 * behind_nginx > 0


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("speeds", "rate", "prompt", "answer"),
    [(CPU, 8, 220, 32), (CPU, 8, 600, 8), (CPU, 8, 1200, 8), (GPU, 15, 500, 64)],
)
def test_with_a_deadline_the_engine_stays_useful(speeds, rate, prompt, answer, streams):
    calls = evenly(rate, 30, prompt, answer, timeout=6, streams=streams)
    Gateway(speeds, deadline=6).run(calls)
    assert tally(calls) > 0.95 * 30 * speeds.answers_per_second(prompt, answer)
    assert tally(calls, "late") < 0.1 * tally(calls)


@pytest.mark.parametrize(
    ("speeds", "rate", "prompt", "answer"),
    [(CPU, 8, 90, 32), (CPU, 8, 220, 32), (CPU, 8, 600, 8), (GPU, 15, 500, 64)],
)
def test_with_nothing_set_callers_who_leave_teach_the_same(speeds, rate, prompt, answer):
    calls = Gateway(speeds).run(evenly(rate, 30, prompt, answer, leaves=6))
    # Most of the first 6 s are lost, since nothing says how long callers wait until they leave.
    assert tally(calls) > 0.95 * (30 - 6) * speeds.answers_per_second(prompt, answer)
    assert not tally(calls, "refused")


@pytest.mark.parametrize("patience", ["timeout", "leaves"])
@pytest.mark.parametrize(("speeds", "rate", "sizes"), [(CPU, 3, (200, 80)), (GPU, 11, (500, 200))])
def test_answers_of_widely_varying_length_keep_the_engine_useful(speeds, rate, sizes, patience):
    calls = Gateway(speeds).run(varied(rate, 30, *sizes, **{patience: 15}))
    assert tally(calls) > 30 * speeds.answers_per_second(*sizes)


@pytest.mark.parametrize(("speeds", "sizes"), [(CPU, (200, 80)), (GPU, (500, 200))])
def test_nobody_is_refused_while_the_engine_keeps_up(speeds, sizes):
    calls = varied(0.5 * speeds.answers_per_second(*sizes), 60, *sizes, timeout=60)
    assert {call.fate for call in Gateway(speeds, deadline=60).run(calls)} == {"answered"}


def test_a_pause_of_the_engine_refuses_nobody_afterwards():
    gateway = Gateway(CPU)
    gateway.engine.pause(10)
    pairs = [Call(12 + n // 2 * 2, 90, 8, 8, timeout=2) for n in range(60)]
    gateway.run([Call(0, 90, 8, 8), *pairs])
    assert tally(pairs) == 60


def test_a_long_prompt_pauses_a_stream_a_third_as_long_as_behind_nginx():
    def run(front):
        stream, long = front.run([Call(0, 40, 300, streams=True), Call(1, 1500, 1)])
        return stream.longest_gap, long.seconds

    (gap, seconds), (nginx_gap, nginx_seconds) = run(Gateway(CPU, noise=0)), run(Nginx(CPU, 0))
    assert gap < nginx_gap / 3
    assert seconds < 1.05 * nginx_seconds


@pytest.mark.parametrize(("timeout", "fit"), [(12, 1), (25, 2), (100, 9)])
def test_as_many_images_are_read_as_fit(timeout, fit):
    """Each takes 11 s, and nothing is known of that beforehand."""
    calls = [Call(0, 20, 46, 512, timeout, bulk=True, images=1) for _ in range(20)]
    Gateway(CPU, noise=0).run(calls)
    assert [call.fate for call in calls] == ["answered"] * fit + ["refused"] * (20 - fit)


@pytest.mark.parametrize(("speeds", "timeout"), [(CPU, 5), (CPU, 30), (GPU, 10)])
def test_a_batch_under_a_deadline_finishes_most_of_what_the_engine_can_do(speeds, timeout):
    calls = [Call(0, 200, 64, 64, timeout, bulk=True) for _ in range(100)]
    Gateway(speeds).run(calls)
    assert tally(calls) >= 0.65 * timeout * speeds.answers_per_second(200, 64)
    assert tally(calls, "late") <= 1
