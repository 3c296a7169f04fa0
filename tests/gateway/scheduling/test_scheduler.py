"""Admission, on a clock that the test turns."""

import itertools
import sys
from functools import partial
from unittest.mock import patch

import pytest

from llama_gateway.errors import shutting_down
from llama_gateway.scheduling.forecast import Forecast
from llama_gateway.scheduling.order import MOST_OVERTAKES
from llama_gateway.scheduling.reservations import fit
from llama_gateway.scheduling.types import (
    MEDIA_TOKENS,
    Capacity,
    Demand,
    Isolation,
    Outcome,
)
from tests.gateway.scheduling.desk import FOUR_CHOICES, HILLS, RIVERS, Desk


def test_the_owner_hears_of_each_start_and_refusal(desk):
    desk.open(1)
    first, second, third = [desk.add() for _ in range(3)]
    assert (desk.decided, first.started, second.started) == ([first], desk.now, None)
    desk.finish(first)
    desk.scheduler.close(error := shutting_down())
    assert desk.decided == [first, second, third]
    assert (second.refusal, third.refusal, desk.add().refusal.code) == (None, error, error.code)
    assert error.__traceback__ is None
    desk.scheduler.release(third, Outcome.FAILED)
    assert (desk.running, desk.scheduler.wake_at) == ({second}, None)


def test_first_come_first_served_and_1024_may_wait(desk):
    desk.open(2)
    grants = [desk.add() for _ in range(1027)]
    assert desk.running == set(grants[:2])
    assert grants[-1].refusal.code == "queue_full"
    desk.finish(grants[1])
    assert desk.running == {grants[0], grants[2]}


def test_a_caller_who_fills_the_queue_does_not_lock_the_others_out():
    desk = Desk(size=4)
    desk.open(1)
    _, *anns = [desk.add(caller="ann") for _ in range(5)]
    bobs = [desk.add(caller="bob") for _ in range(3)]
    assert list(desk.scheduler.waiting) == [*anns[:2], *bobs[:2]]
    assert {each.refusal.code for each in (*anns[2:], bobs[2])} == {"queue_full"}


def test_a_cancelled_waiter_is_given_no_slot(desk):
    desk.open(1)
    first, cancelled, last = [desk.add() for _ in range(3)]
    desk.scheduler.release(cancelled, Outcome.CANCELLED)
    desk.finish(first)
    assert desk.running == {last}


def test_several_choices_take_several_slots(desk):
    desk.open(4)
    four, one = desk.add(demand=FOUR_CHOICES), desk.add()
    assert desk.running == {four}
    desk.finish(four)
    assert desk.running == {one}


@pytest.mark.parametrize("asked", [Demand(prompt=11_250), Demand(slots=99, choices=99)])
def test_what_the_engine_will_refuse_reserves_nothing(asked):
    demand = fit(asked, Capacity(slots=4, context=1024), counted=False)
    assert (demand.slots, demand.prompt, demand.limit) == (1, 0, 1)


def test_a_shared_cache_is_reserved_by_prompt_and_answer(desk):
    desk.open(4, shared=1000)
    grants = [desk.add(letter * 400, 300) for letter in "abc"]
    assert desk.running == set(grants[:2])


@pytest.mark.parametrize(("counted", "reserved"), [(90, 190), (0, 600), (700, 800), (990, 1000)])
def test_the_engines_count_corrects_a_reservation(desk, counted, reserved):
    desk.open(4, shared=1000)
    first, second = (desk.add(letter * 400, 100, demand={"margin": 400}) for letter in "ab")
    assert desk.running == {first}
    for _ in range(2):  # A request whose slot is saved has its first token twice.
        desk.scheduler.count(first, counted)
    assert first.reserved == reserved
    desk.wake()
    assert (second in desk.running) == (counted == 90)
    for grant in (first, second):
        desk.finish(grant)
    assert desk.scheduler.replicas[0].reserved == 0


def test_an_unlimited_answer_reserves_an_estimate_that_grows(desk):
    desk.open(4, shared=1000)
    first, second = desk.add(max_tokens=None), desk.add(max_tokens=None)
    assert desk.running == {first, second}
    desk.write(first, 1)
    desk.now += 4
    assert desk.scheduler.progress(first, 440)
    assert desk.add(max_tokens=None) not in desk.running
    assert not desk.scheduler.progress(first, 250)
    assert desk.scheduler.progress(second, 1)


def test_one_request_per_document_prefills_and_the_rest_follow_it(desk):
    desk.open(8)
    rivers = [desk.add(f"{RIVERS}{n}?") for n in range(3)]
    hills = [desk.add(f"{HILLS}{n}?") for n in range(2)]
    assert desk.running == {rivers[0], hills[0]}
    desk.finish(rivers[0])
    assert desk.running == {rivers[1], hills[0]}


@pytest.mark.parametrize(("shared", "max_tokens"), [("Be brief. " * 20, 8), (RIVERS, 500)])
def test_short_prefixes_and_long_answers_run_side_by_side(desk, shared, max_tokens):
    desk.open(4)
    assert {desk.add(f"{shared}{n}?", max_tokens) for n in range(4)} == desk.running


@pytest.mark.parametrize(
    ("written", "max_tokens", "stored", "waits"),
    [(2, 8, 0, True), (0, 8, 0, False), (2, 500, 0, False), (2, 8, 1050, False)],
    ids=["too late to copy", "still prefilling", "a long answer", "saved"],
)
def test_a_prompt_that_can_no_longer_be_copied_is_followed(
    desk, written, max_tokens, stored, waits
):
    desk.open(4, placing=True, copies_prompts=True)
    leader = desk.add(f"{RIVERS}Why?", max_tokens)
    if written:
        desk.write(leader, written)
    follower = desk.add(f"{RIVERS}How?", max_tokens, stored=stored)
    assert (follower not in desk.running) == waits
    desk.finish(leader)
    assert (follower.id_slot == leader.id_slot) == waits


def test_followers_stop_waiting_for_a_leader_that_goes_on_and_on(desk):
    desk.open(2)
    leader, follower = desk.add(RIVERS, None), desk.add(RIVERS, None)
    assert desk.running == {leader}
    desk.write(leader, 500)
    desk.wake()
    assert desk.running == {leader, follower}


def test_a_cached_prefix_overtakes_but_only_so_often(desk):
    desk.open(1)
    current, stranger = desk.add(RIVERS), desk.add(HILLS)
    overtakes = -1
    while current is not stranger:
        desk.add(RIVERS)
        desk.finish(current)
        (current,) = desk.running
        overtakes += 1
    assert overtakes == MOST_OVERTAKES


def test_batch_items_yield_to_other_callers(desk):
    desk.open(1)
    first, _, person = desk.add(bulk=True), desk.add(bulk=True), desk.add()
    desk.finish(first)
    assert desk.running == {person}


def test_callers_take_turns(desk):
    desk.open(1)
    many = [desk.add(caller=1) for _ in range(1000)]
    few = [desk.add(caller="ann") for _ in range(2)]
    for _ in range(5):
        desk.finish(*desk.running)
    assert desk.decided == [many[0], many[1], few[0], many[2], few[1], many[3]]


def test_a_cached_prefix_does_not_take_another_callers_turn(desk):
    desk.open(1)
    first, _, _ = [desk.add(RIVERS, caller="ann") for _ in range(3)]
    other = desk.add(HILLS, caller="bob")
    desk.finish(first)
    desk.finish(*desk.running)
    assert desk.running == {other}


def test_another_callers_long_line_does_not_count_against_a_deadline(desk):
    learn_one_second_each(desk)
    for _ in range(1000):
        desk.add("x" * 400, caller="ann")
    assert desk.add("y" * 400, within=5, caller="ann").refusal.status == 429
    assert desk.add("y" * 400, within=5, caller="bob").refusal is None


@pytest.mark.parametrize(
    ("quitters", "overloaded"),
    [([""], False), (["ann"] * 5, False), ([""] * 3, True), (["ann", "bob", "eve"], True)],
)
def test_only_several_callers_who_hang_up_change_the_order(desk, quitters, overloaded):
    desk.open(1)
    first, patient = desk.add(), desk.add()
    leaving = [desk.add(caller=caller) for caller in quitters]
    desk.now += 6
    for each in leaving:
        desk.scheduler.release(each, Outcome.ABANDONED)
    desk.now += 0.1
    newest = desk.add()
    desk.add()
    desk.scheduler.release(first, Outcome.FAILED)
    assert desk.running == {newest if overloaded else patient}
    if overloaded:  # It goes first once it has waited twice as long as the others did.
        desk.finish(newest, generation=7)
        assert desk.running == {patient}


@pytest.mark.parametrize(("waited", "rest"), [(2, 0.2), (600, 1)])
def test_a_hang_up_changes_only_when_its_own_slot_is_free(desk, waited, rest):
    desk.open(3)
    leaving, finishing, _, first, second = [desk.add() for _ in range(5)]
    desk.now = left = desk.now + waited
    desk.scheduler.release(leaving, Outcome.ABANDONED)
    desk.finish(finishing)
    assert (first.started, second.started) == (left, None)
    while second.started is None:
        desk.wake()
    assert second.started == pytest.approx(left + rest, abs=0.06)


def test_a_burst_that_gives_up_together_is_set_aside_in_few_passes(desk):
    """Health checks wait while the scheduler works, so one forecast must judge many requests."""
    learn_one_second_each(desk)
    first, *burst = [desk.add("x" * 400) for _ in range(500)]
    desk.now += 2
    for each in burst[:3]:
        desk.scheduler.release(each, Outcome.ABANDONED)
    with patch("llama_gateway.scheduling.deadlines.Forecast", wraps=Forecast) as forecast:
        desk.scheduler.release(first, Outcome.ABANDONED)
    assert desk.running == {burst[-1]}
    assert list(desk.scheduler.waiting.set_aside) == burst[3:-1]
    assert forecast.call_count <= 20


def test_the_newest_of_those_set_aside_is_the_one_that_is_spared(desk):
    learn_one_second_each(desk)
    first, *aside = [desk.add("x" * 400, within=9) for _ in range(4)]
    for each in aside:
        desk.scheduler.waiting.put_aside(each)
    desk.now += 8.5
    desk.scheduler.release(first, Outcome.FAILED)
    assert desk.running == {aside[-1]}
    assert [each.refusal.status for each in aside[:-1]] == [429, 429]


def test_hang_ups_are_no_timeout_where_others_wait_longer(desk):
    desk.open(1)
    for _ in range(3):
        desk.finish(desk.add(), generation=3)
    first, patient, *leaving = [desk.add() for _ in range(5)]
    desk.now += 1
    for each in leaving:
        desk.scheduler.release(each, Outcome.ABANDONED)
    desk.add()
    desk.finish(first)
    assert desk.running == {patient}


def test_a_large_request_lets_small_ones_pass_but_not_for_ever(desk):
    desk.open(4)
    first, large = desk.add(), desk.add(demand=FOUR_CHOICES)
    for _ in range(4):
        desk.finish(desk.add())
    held = desk.add()
    assert desk.running == {first}
    desk.finish(first)
    assert (desk.running, list(desk.scheduler.waiting)) == ({large}, [held])


def test_with_copies_a_shared_prefix_runs_side_by_side_and_is_paid_for_once(desk):
    prefilled_at_100_tokens_a_second(desk)
    desk.scheduler.adjust(0, Capacity(8, 4096, copies_prompts=True))
    grants = [desk.add(f"{RIVERS}{n}?", within=20) for n in range(7)]
    assert desk.running >= set(grants)


def test_a_stored_prompt_costs_nothing_in_the_forecast(desk):
    learn_one_second_each(desk)
    desk.add()
    assert desk.add(RIVERS, within=3).refusal.status == 429
    assert desk.add(RIVERS, within=3, stored=1000).refusal is None


def test_an_answer_that_cannot_be_watched_reserves_all_that_it_may_take(desk):
    desk.open(4, shared=1000)
    limited, _ = desk.add(max_tokens=480), desk.add(max_tokens=None, reports_progress=False)
    assert desk.running == {limited}


@pytest.mark.parametrize("tokens_a_second", [10, 100, 400])
def test_unlimited_answers_are_stopped_before_they_overflow_a_limited_one(desk, tokens_a_second):
    desk.open(4, shared=2048)
    limited, *others = [desk.add(max_tokens=limit) for limit in (480, None, None)]
    tokens = tokens_a_second // 5
    while desk.running != {limited}:
        desk.now += 0.2
        assert 480 + sum(each.generated + tokens for each in others) <= 2048
        assert desk.scheduler.progress(limited, min(tokens, 480 - limited.generated))
        for each in list(others):
            if not desk.scheduler.progress(each, tokens):
                desk.scheduler.release(each, Outcome.CANCELLED)
                others.remove(each)


@pytest.mark.parametrize("slot_is_free", [False, True])
def test_an_arrival_costs_the_same_with_3000_waiting_as_with_100(slot_is_free):
    def calls_for_one_more(waiting):
        desk = Desk(size=4000)
        learn_one_second_each(desk)
        desk.open(1 + slot_is_free, shared=1000)
        for number in range(waiting):
            desk.add(max_tokens=900, within=1e6, caller=str(number % 50))
        release = partial(desk.scheduler.release, outcome=Outcome.CANCELLED)
        calls = count_calls(lambda: release(desk.add(max_tokens=900, within=1e6)))
        assert len(desk.scheduler.waiting) == waiting - 1
        return calls

    assert calls_for_one_more(3000) <= 1.1 * calls_for_one_more(100)


@pytest.mark.parametrize(
    ("layout", "shared", "within"),
    [
        ({}, True, None),
        ({"placing": True}, False, 1e6),
        ({"placing": True, "copies_prompts": True}, False, None),
        ({"placing": True, "copies_prompts": True, "is_divided": True}, True, 1e6),
    ],
)
def test_an_end_and_a_start_take_at_most_twice_the_calls_at_256_slots(layout, shared, within):
    def calls_for_eight(slots, waiting):
        desk, numbers = Desk(deadline=within), itertools.count()

        def add():
            desk.add(f"{RIVERS[:1500]}{next(numbers):4} " + "x" * 500, None, within)

        desk.open(slots, 4096 * slots if shared else None, **layout)
        for _ in range(slots):
            add()
        while desk.running:
            desk.finish(next(iter(desk.running)), 0.1, 1, tokens=500)
        for _ in range(slots + waiting):
            add()
        for each in desk.running:
            desk.write(each, 100)
        assert len(desk.running) == min(slots, slots + waiting)

        def replace_eight():
            for _ in range(8):
                desk.finish(next(iter(desk.running)), tokens=400)
                add()

        return count_calls(replace_eight)

    assert calls_for_eight(256, 128) <= 2 * calls_for_eight(16, 128)
    assert calls_for_eight(256, -128) <= 2 * calls_for_eight(16, -8)  # Half the slots are idle.


def count_calls(action):
    calls = []
    sys.setprofile(lambda frame, event, argument: calls.append(event.endswith("call")))
    try:
        action()
    finally:
        sys.setprofile(None)
    return sum(calls)


def learn_one_second_each(desk):
    desk.open(1)
    desk.finish(desk.add("x" * 400), prefill=0.3, generation=0.7)


def test_what_cannot_finish_in_time_is_refused_on_arrival(desk):
    learn_one_second_each(desk)
    grants = [desk.add(f"{n}" * 400, within=5) for n in range(9)]
    assert list(desk.scheduler.waiting) == grants[1:4]  # the fifth would end with no margin
    error = grants[4].refusal
    assert (error.status, error.code) == (429, "deadline_unreachable")
    assert desk.add("y" * 400) in desk.scheduler.waiting  # it has no deadline


@pytest.mark.parametrize("busy", [0, 1])
def test_nobody_is_refused_while_a_slot_is_free_and_nobody_waits(desk, busy):
    desk.open(16)
    for _ in range(3):
        desk.finish(desk.add(max_tokens=None), prefill=10, generation=20, tokens=400)
    for _ in range(busy):
        desk.write(desk.add(max_tokens=None), 1)
    assert desk.add(max_tokens=None, within=3) in desk.running


def test_a_waiter_whose_time_has_gone_wastes_no_slot(desk):
    learn_one_second_each(desk)
    slow, late, patient = desk.add(), desk.add("y" * 400, within=5), desk.add()
    desk.finish(slow, generation=4.9)
    assert (late.refusal.status, desk.running) == (429, {patient})


def test_replays_run_alone_until_they_have_shown_themselves_harmless(desk):
    fresh = desk.add()
    older = desk.add(isolation=Isolation.BRIEF)
    desk.now += 1
    newer = desk.add(isolation=Isolation.BRIEF)
    desk.open(4)
    assert desk.running == {newer}
    desk.write(newer, 1)
    desk.now += 1
    desk.wake()
    assert desk.running == {newer, older}
    desk.finish(older)
    assert desk.running == {newer, fresh}


def test_replays_that_are_not_suspected_go_first_and_together(desk):
    fresh = [desk.add() for _ in range(3)]
    replays = [desk.add(interrupted=True) for _ in range(3)]
    desk.open(4)
    assert desk.running == {*replays, fresh[0]}


def test_many_replays_share_the_time_for_running_alone(desk):
    first, second, *_ = [desk.add(isolation=Isolation.BRIEF) for _ in range(16)]
    desk.open(16)
    assert desk.running == {first}
    desk.write(first, 1)
    desk.now += 0.13
    desk.wake()
    assert desk.running == {first, second}


def prefilled_at_100_tokens_a_second(desk, **fields):
    """A running request with 50 tokens still to write."""
    desk.open(8)
    grant = desk.add("x" * 400, 51, **fields)
    desk.now += 1
    desk.write(grant, 1)
    return grant


def test_a_long_prompt_waits_for_the_answer_that_it_would_make_late_and_holds_up_nobody():
    desk = Desk(deadline=5)
    urgent = prefilled_at_100_tokens_a_second(desk, within=5)
    long = [desk.add(f"{n:4}" * 1000, within=600) for n in range(200)]
    short = desk.add("y" * 20, 2, within=5)
    assert desk.running == {urgent, short}
    desk.finish(short)
    desk.scheduler.release(urgent, Outcome.FINISHED)
    assert long[0] in desk.running


@pytest.mark.parametrize("within", [None, 60])
def test_one_callers_timeout_holds_up_nobody(desk, within):
    prefilled_at_100_tokens_a_second(desk, within=5)
    assert desk.add("z" * 4000, within=within) in desk.running


@pytest.mark.parametrize(("deadline", "streaming"), [(5, True), (1.1, False)])
def test_no_prompt_waits_for_an_answer_that_cannot_gain_by_it(deadline, streaming):
    desk = Desk(deadline)
    prefilled_at_100_tokens_a_second(desk, within=deadline, streaming=streaming)
    assert desk.add("z" * 4000, within=60) in desk.running


def test_prompts_ahead_count_against_a_deadline_before_anything_has_finished(desk):
    prefilled_at_100_tokens_a_second(desk)
    desk.add("z" * 4000)
    held = desk.add(within=5)
    assert list(desk.scheduler.waiting) == [held]
    assert desk.add(within=5).refusal.code == "deadline_unreachable"
    desk.wake()
    desk.now += 8
    assert desk.add(within=5) in desk.running
    assert held not in desk.running


def test_the_words_before_an_image_do_not_make_images_look_quick(desk):
    desk.open(8)
    image = {"prompt": MEDIA_TOKENS + 2, "media": 1}
    first, *_ = [desk.add(demand=image, within=25, bulk=True) for _ in range(8)]
    desk.now += 0.05
    desk.scheduler.prefilled(first, 0, 0.1)
    desk.wake()
    assert desk.running == {first}


def test_a_prompts_progress_measures_prefill_before_its_first_token(desk):
    desk.open(1)
    long = desk.add("z" * 8000)
    desk.now += 2
    desk.scheduler.prefilled(long, 0.5, 0.6)  # Half was cached, so 8 s are left.
    assert desk.add(within=8).refusal.status == 429
    assert desk.add(within=12).refusal is None


def test_a_slow_image_is_no_reason_to_refuse_text(desk):
    desk.open(8)
    image = desk.add("Read this.", demand={"prompt": MEDIA_TOKENS + 2, "media": 1})
    desk.now += 50
    desk.write(image, 1)
    desk.add()
    assert desk.add("z" * 4000, within=5) in desk.running


def test_a_crash_does_not_change_the_throughput_estimate(desk):
    desk.open(1)
    lost = desk.add("x" * 400)
    desk.now += 50
    desk.scheduler.pause(0)
    desk.scheduler.release(lost, Outcome.FAILED)
    desk.open(1)
    desk.add()
    assert desk.add("x" * 400, within=5) in desk.scheduler.waiting


def test_only_the_shared_part_of_a_prompt_is_spared_in_the_forecast(desk):
    desk.open(8)
    leader = desk.add(RIVERS)
    desk.now += 10
    desk.write(leader, 1)
    assert desk.add(f"{RIVERS} Why?", within=5) in desk.scheduler.waiting
    assert desk.add(RIVERS + HILLS, within=5).refusal.status == 429


def test_several_choices_wait_for_as_many_slots_in_the_forecast(desk):
    learn_one_second_each(desk)
    desk.open(4)
    first, second, third = [desk.add(demand=FOUR_CHOICES, within=2.2) for _ in range(3)]
    assert (desk.running, list(desk.scheduler.waiting)) == ({first}, [second])
    assert third.refusal.status == 429
