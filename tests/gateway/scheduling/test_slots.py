"""A request is never told to use a slot that another may have taken."""

import pytest

from llama_gateway.scheduling.slots import UNKNOWN
from llama_gateway.scheduling.types import Isolation, Outcome
from tests.gateway.scheduling.desk import RIVERS, Desk, slot_text

TWO_CHOICES = {"slots": 2, "choices": 2, "placeable": False}


@pytest.fixture
def desk(desk):
    desk.open(4, placing=True)
    return desk


def see(desk, busy):
    slots = desk.slots
    slots.saw(busy, slots.version)
    desk.scheduler.tick()


def test_requests_are_placed_in_adjacent_slots_unless_another_holds_their_prompt(desk):
    others = [desk.add(letter * 100) for letter in "xyz"]
    assert [each.id_slot for each in others] == [0, 1, 2]
    for each in reversed(others):
        desk.finish(each)
    again = desk.add("z" * 100 + " And then?")
    assert (again.id_slot, slot_text(again)) == (2, "z" * 100)
    desk.finish(again)  # Adapters take turns.
    adapted = desk.add("y" * 100, demand={"adapter": "[{'id': 0}]"})
    assert (adapted.id_slot, slot_text(adapted)) == (0, "")


@pytest.mark.parametrize(
    ("shared", "max_tokens", "slot"), [(None, 8, 3), (None, 1000, 1), (4096, 1000, 3)]
)
def test_a_cached_prompt_is_worth_a_gap_only_if_its_answer_is_short(desk, shared, max_tokens, slot):
    desk.open(4, shared, placing=True)
    _running, *others = [desk.add(text) for text in ("a", "b", "c", RIVERS)]
    for each in others:
        desk.finish(each, tokens=max_tokens)
    assert desk.add(RIVERS, max_tokens).id_slot == slot


def test_scopes_keep_their_own_slots_while_others_are_unused(desk):
    desk.open(4, placing=True, is_divided=True)
    grants = []
    for scope in "abab":
        grants.append(desk.add(demand={"scope": scope}))
        desk.finish(grants[-1])
    seen = [(each.id_slot, each.slot_is_own) for each in grants]
    assert seen == [(0, False), (1, False), (0, True), (1, True)]


def test_no_slot_is_a_scopes_own_once_another_scope_may_have_taken_it(desk):
    desk.finish(desk.add(demand={"scope": "a"}))
    desk.finish(desk.add(demand=TWO_CHOICES | {"scope": "b"}))
    assert not desk.add(demand={"scope": "a"}).slot_is_own


def test_a_prompt_that_must_not_be_cached_is_not_offered_for_saving(desk):
    desk.finish(desk.add(RIVERS, demand={"cacheable": False, "prefix": ()}))
    assert slot_text(desk.add(RIVERS)) == ""


def test_the_least_recently_used_idle_slots_are_vacated_once(desk):
    first, second, third, _running = [desk.add(letter * 400) for letter in "wxyz"]
    for each in (third, first, second):
        desk.finish(each)
    vacate = desk.slots.vacate
    assert [vacate(150), vacate(150), vacate(150)] == [[2, 0], [1], []]


def test_only_the_unplaceable_request_is_unplaced(desk):
    two, beside = desk.add(demand=TWO_CHOICES), desk.add()
    see(desk, {0})  # Its second choice has not taken a slot yet.
    assert desk.running == {two}
    see(desk, {0, 2})
    assert (two.id_slot, beside.id_slot, desk.add().id_slot) == (None, 1, 3)
    assert not desk.slots.needs_check
    desk.finish(two)
    assert [desk.add().id_slot for _ in range(2)] == [0, 2]


def test_a_slot_that_falls_free_meanwhile_may_be_the_one_that_it_takes(desk):
    first = desk.add()
    desk.now += 1
    desk.add(demand={"placeable": False})
    desk.finish(first)
    beside = desk.add()
    assert beside.started is None
    see(desk, {0})
    assert beside.id_slot == 1


def test_a_list_that_is_older_than_the_last_start_is_ignored(desk):
    desk.add(demand={"placeable": False})
    version = desk.slots.version
    desk.add(demand={"placeable": False})
    desk.slots.saw({0, 1}, version)
    assert desk.slots.needs_check


def test_without_a_list_the_engine_chooses_until_the_unplaced_have_ended(desk):
    two, beside = desk.add(demand=TWO_CHOICES), desk.add()
    see(desk, None)
    assert (desk.running, beside.id_slot) == ({two, beside}, None)
    desk.finish(two)
    desk.finish(beside)
    assert desk.add().id_slot == 0


def test_an_unplaced_request_waits_until_a_named_slot_is_in_use(desk):
    desk.open(4, placing=True, copies_prompts=True)
    held, two = desk.add(RIVERS), desk.add(demand=TWO_CHOICES)
    desk.now += 5
    desk.wake()
    assert desk.running == {held}
    desk.scheduler.restored(held, 1000)
    desk.now += 0.1
    desk.wake()
    assert desk.running == {held, two}


def test_a_callers_own_slot_is_kept_for_it_and_holds_up_nobody(desk):
    first, second = [desk.add(demand={"own_slot": number}) for number in (0, 4)]
    beside = desk.add()
    assert (desk.running, first.id_slot, beside.id_slot) == ({first, beside}, 0, 1)
    desk.finish(first)
    assert second.id_slot == 0  # The engine wraps the number around.


def test_a_slot_is_avoided_while_an_abandoned_request_may_run_on_in_it(desk):
    desk.scheduler.release(desk.add(reports_progress=False), Outcome.ABANDONED)
    assert desk.add().id_slot == 1
    see(desk, {0, 1})
    assert desk.add().id_slot == 2
    see(desk, {1, 2})
    assert (desk.add().id_slot, desk.slots.needs_check) == (0, False)


def after_a_burst(shared, steps):
    """Three callers came together, and then one alone decoded for that many steps."""
    desk = Desk()
    desk.open(4, shared, placing=True)
    for each in [desk.add(letter * 100) for letter in "xyz"]:
        desk.finish(each)
    desk.finish(desk.add("x" * 200, None), tokens=steps)
    return desk


@pytest.mark.parametrize(("shared", "steps"), [(None, 100_000), (4096, 1000)])
def test_a_prompt_stays_while_it_has_cost_less_than_its_prefill(shared, steps):
    assert after_a_burst(shared, steps).scheduler.take_stale(0) is None


def test_stale_slots_of_a_shared_cache_are_held_until_they_are_empty():
    desk = after_a_burst(4096, 10_000)
    requests = set(desk.running)
    one, other = desk.scheduler.take_stale(0), desk.scheduler.take_stale(0)
    assert desk.running == requests
    assert [(each.id_slot, each.evicted.text[0]) for each in (one, other)] == [(1, "y"), (2, "z")]
    assert desk.scheduler.take_stale(0) is None
    assert [desk.add("y" * 100).id_slot, desk.add().id_slot] == [0, 3]
    desk.scheduler.release_stale(one, is_erased=True)
    desk.scheduler.release_stale(other, is_erased=False)
    assert desk.scheduler.take_stale(0) is None
    assert [desk.add().evicted, desk.add().evicted] == [None, UNKNOWN]


def test_a_request_that_names_no_slot_waits_for_a_sweep_and_ends_it():
    desk = after_a_burst(4096, 10_000)
    sweep = desk.scheduler.take_stale(0)
    desk.now += 10
    unplaced = desk.add(demand=TWO_CHOICES)
    assert unplaced not in desk.running
    desk.scheduler.release_stale(sweep, is_erased=True)
    assert unplaced in desk.running
    assert desk.scheduler.take_stale(0) is None


def test_a_chat_that_ended_late_in_a_long_answer_is_not_stale():
    desk = Desk()
    desk.open(4, 100_000, placing=True)
    desk.write(long := desk.add("x" * 100, None), 10_000)
    desk.finish(desk.add("y" * 100))
    desk.finish(long)
    assert desk.scheduler.take_stale(0) is None


def test_the_slots_that_the_engine_chose_are_swept_too():
    desk = Desk()
    desk.open(2, 100_000, placing=True)
    desk.finish(desk.add(demand=TWO_CHOICES))
    desk.finish(desk.add(max_tokens=None), tokens=10_000)
    assert desk.scheduler.take_stale(0).id_slot == 1


def test_nothing_is_swept_beside_a_request_that_must_run_alone():
    desk = after_a_burst(4096, 10_000)
    suspect = desk.add(isolation=Isolation.FULL)
    assert desk.scheduler.take_stale(0) is None
    desk.finish(suspect)
    assert desk.scheduler.take_stale(0)
