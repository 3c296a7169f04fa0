"""Admission, on a clock that the test turns."""

from types import SimpleNamespace

import pytest

from llama_gateway.errors import GatewayError, shutting_down
from llama_gateway.scheduling.order import MOST_OVERTAKES
from llama_gateway.scheduling.prefix import prefix_of
from llama_gateway.scheduling.scheduler import Scheduler, fit
from llama_gateway.scheduling.types import (
    CHARS_PER_TOKEN,
    MEDIA_TOKENS,
    Capacity,
    Demand,
    Isolation,
    Outcome,
    Ticket,
)

RIVERS, HILLS = "rivers " * 600, "hills " * 700
FOUR_CHOICES = {"slots": 4, "choices": 4, "placeable": False}


class Desk:
    def __init__(self):
        self.now = 1000.0
        self.decided = []
        self.scheduler = Scheduler(1024, lambda: self.now, self.decided.append)
        self.running = self.scheduler.running

    def open(self, slots, shared=None):
        self.scheduler.open(Capacity(slots, shared or 4096, shared))

    def add(self, text="hello", max_tokens=8, within=None, demand=(), **fields):
        """Return the grant, or a stand-in that holds the error if it was refused at once."""
        usual = {
            "prompt": len(text) // CHARS_PER_TOKEN,
            "prefix": prefix_of(text),
            "placeable": True,
        }
        demand = Demand(limit=max_tokens, text=text, **usual | dict(demand))
        deadline = within and self.now + within
        try:
            return self.scheduler.submit(Ticket(demand, self.now, deadline, **fields))
        except GatewayError as error:
            return SimpleNamespace(refusal=error)

    def write(self, grant, tokens):
        self.scheduler.progress(grant, 1)
        self.scheduler.progress(grant, tokens - 1)

    def finish(self, grant, prefill=0.0, generation=0.0, tokens=8):
        self.now += prefill
        self.scheduler.progress(grant, 1)
        self.now += generation
        self.scheduler.progress(grant, tokens - 1)
        self.scheduler.release(grant, Outcome.FINISHED, tokens)

    def wake(self):
        assert self.scheduler.wake_at is not None
        self.now = max(self.now, self.scheduler.wake_at)
        self.scheduler.tick()


@pytest.fixture
def desk():
    return Desk()


def test_the_owner_hears_of_each_start_and_refusal(desk):
    desk.open(1)
    first, second, third = [desk.add() for _ in range(3)]
    assert (desk.decided, first.started, second.started) == ([first], desk.now, None)
    desk.finish(first)
    desk.scheduler.close(error := shutting_down())
    assert desk.decided == [first, second, third]
    assert (second.refusal, third.refusal, desk.add().refusal) == (None, error, error)
    desk.scheduler.release(third, Outcome.FAILED)
    assert (desk.running, desk.scheduler.wake_at) == ({second}, None)


def test_first_come_first_served_and_1024_may_wait(desk):
    desk.open(2)
    grants = [desk.add() for _ in range(1027)]
    assert desk.running == set(grants[:2])
    assert grants[-1].refusal.code == "queue_full"
    desk.finish(grants[1])
    assert desk.running == {grants[0], grants[2]}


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


def test_the_newest_go_first_once_callers_give_up_until_one_outlasts_the_timeout(desk):
    desk.open(1)
    first, quitter, patient, _, newest = [desk.add() for _ in range(5)]
    desk.now += 6
    desk.scheduler.release(quitter, Outcome.ABANDONED)
    desk.finish(first)
    assert desk.running == {newest}
    desk.finish(newest, generation=7)
    assert desk.running == {patient}


def learn_one_second_each(desk):
    desk.open(1)
    desk.finish(desk.add("x" * 400), prefill=0.3, generation=0.7)


def test_what_cannot_finish_in_time_is_refused_on_arrival(desk):
    learn_one_second_each(desk)
    grants = [desk.add(f"{n}" * 400, within=5) for n in range(9)]
    assert desk.scheduler.waiting == grants[1:4]  # the fifth would end with no margin
    error = grants[4].refusal
    assert (error.status, error.code) == (429, "deadline_unreachable")
    assert desk.add("y" * 400) in desk.scheduler.waiting  # it has no deadline


def test_an_idle_backend_refuses_only_the_certain_and_forgets_a_slow_spell(desk):
    learn_one_second_each(desk)
    certain = {"max_tokens": 900, "within": 5, "demand": {"exhaustive": True}}
    assert desk.add(**certain).refusal.status == 429
    for hopeful in ({"max_tokens": 900, "within": 5}, certain | {"streaming": True}):
        grant = desk.add(**hopeful)
        assert grant in desk.running
        desk.scheduler.release(grant, Outcome.CANCELLED)
    desk.now += 61
    assert desk.add(**certain) in desk.running


def test_a_waiter_whose_time_has_gone_wastes_no_slot(desk):
    learn_one_second_each(desk)
    slow, late = desk.add(), desk.add("y" * 400, within=5)
    desk.finish(slow, generation=4.9)
    assert late.refusal.status == 429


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


def test_many_replays_share_the_time_for_running_alone(desk):
    first, second, *_ = [desk.add(isolation=Isolation.BRIEF) for _ in range(16)]
    desk.open(16)
    assert desk.running == {first}
    desk.write(first, 1)
    desk.now += 0.13
    desk.wake()
    assert desk.running == {first, second}


def test_requests_are_placed_in_adjacent_slots_unless_another_holds_their_prompt(desk):
    desk.scheduler.open(Capacity(8, placing=True))
    others = [desk.add(letter * 100) for letter in "xyz"]
    assert [each.id_slot for each in others] == [0, 1, 2]
    for each in reversed(others):
        desk.finish(each)
    assert (desk.add("z" * 100 + " And then?")).id_slot == 2
    assert (desk.add("y" * 20)).id_slot == 0


def test_nobody_is_placed_while_a_slot_may_be_busy_unseen(desk):
    desk.scheduler.open(Capacity(4, placing=True))
    own_choice = desk.add(demand={"placeable": False}, reports_progress=False)
    beside = desk.add()
    assert (own_choice.id_slot, beside.id_slot) == (None, None)
    for each in (own_choice, beside):
        desk.scheduler.release(each, Outcome.CANCELLED)
    soon = desk.add()
    desk.finish(soon)
    desk.now += 3
    assert (soon.placed, (desk.add()).placed) == (False, True)


def prefilled_at_100_tokens_a_second(desk, **fields):
    """A running request with 50 tokens still to write."""
    desk.open(8)
    grant = desk.add("x" * 400, 51, **fields)
    desk.now += 1
    desk.write(grant, 1)
    return grant


def test_a_long_prompt_waits_for_the_answer_that_it_would_make_late(desk):
    urgent = prefilled_at_100_tokens_a_second(desk, within=5)
    short, long = desk.add("y" * 200), desk.add("z" * 4000)
    assert desk.running == {urgent, short}
    desk.scheduler.release(urgent, Outcome.FINISHED)
    assert desk.running == {short, long}


@pytest.mark.parametrize("fields", [{}, {"within": 5, "streaming": True}, {"within": 1.1}])
def test_no_prompt_waits_for_an_answer_that_cannot_gain_by_it(desk, fields):
    prefilled_at_100_tokens_a_second(desk, **fields)
    assert desk.add("z" * 4000) in desk.running


def test_prompts_ahead_count_against_a_deadline_before_anything_has_finished(desk):
    prefilled_at_100_tokens_a_second(desk)
    desk.add("z" * 4000)
    assert desk.add(within=5).refusal.code == "deadline_unreachable"
    desk.now += 8
    assert desk.add(within=5) in desk.running


def test_a_held_prompt_is_refused_as_soon_as_it_is_too_late(desk):
    prefilled_at_100_tokens_a_second(desk, within=11.6)
    held = desk.add("z" * 4000, within=13)
    assert desk.scheduler.waiting == [held]
    desk.now += 4
    desk.wake()
    assert held.refusal.code == "deadline_unreachable"


def test_a_slow_image_is_no_reason_to_refuse_text(desk):
    desk.open(8)
    image = desk.add("Read this.", demand={"prompt": MEDIA_TOKENS + 2, "media": 1})
    desk.now += 50
    desk.write(image, 1)
    assert desk.add("z" * 4000, within=5) in desk.running


def test_a_long_answer_is_protected_behind_a_more_urgent_short_one(desk):
    prefilled_at_100_tokens_a_second(desk, within=5)
    long = desk.add(max_tokens=250, within=6)
    desk.write(long, 1)
    assert desk.add("z" * 400) in desk.scheduler.waiting


def test_a_crash_does_not_change_the_throughput_estimate(desk):
    desk.open(1)
    lost = desk.add("x" * 400)
    desk.now += 50
    desk.scheduler.pause()
    desk.scheduler.release(lost, Outcome.FAILED)
    desk.open(1)
    assert desk.add("x" * 400, within=5) in desk.running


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
    assert (desk.running, desk.scheduler.waiting) == ({first}, [second])
    assert third.refusal.status == 429
