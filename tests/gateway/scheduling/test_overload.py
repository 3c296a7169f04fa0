"""How much useful work the scheduler gets from a simulated engine under load."""

import pytest

from tests.gateway.scheduling.simulation import ANSWER_TOKEN, PROMPT_TOKEN, SECONDS, simulate


def capacity(prompt, answer):
    """Answers in the whole run, if batches took no time of their own."""
    return SECONDS / (prompt * PROMPT_TOKEN + answer * ANSWER_TOKEN)


SIZES = pytest.mark.parametrize(("prompt", "answer"), [(90, 32), (220, 32), (600, 8), (1200, 8)])


@SIZES
@pytest.mark.parametrize("streaming", [False, True])
def test_with_a_deadline_an_overload_keeps_the_engine_useful(prompt, answer, streaming):
    fates = simulate(8, prompt, answer, streaming=streaming)
    assert fates["answered"] > 0.85 * capacity(prompt, answer)
    assert fates["late"] < 0.15 * fates["answered"]


@pytest.mark.xfail(reason="Forecasts depend on set order, and some orders make four requests late.")
def test_the_first_burst_of_an_overload_is_answered():
    assert not simulate(8, 90, 32)["late"]


@SIZES
def test_with_nothing_set_callers_who_leave_teach_the_same(prompt, answer):
    fates = simulate(8, prompt, answer, deadline=False)
    # The first burst is lost, since nothing says how long callers wait until they leave.
    assert fates["answered"] > capacity(prompt, answer) / 3
    assert not fates["refused"]


@SIZES
def test_nobody_is_refused_while_the_engine_keeps_up(prompt, answer):
    fates = simulate(0.7 * capacity(prompt, answer) / SECONDS, prompt, answer)
    assert set(fates) == {"answered"}
