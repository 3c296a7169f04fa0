"""Several replicas behind one queue."""

import random

import pytest

from llama_gateway.scheduling.types import Isolation, Outcome
from tests.gateway.scheduling.desk import HILLS, RIVERS, Desk, slot_text
from tests.gateway.scheduling.simulation import CPU, GPU, QUESTION, Call, Gateway, varied

SUSPECT = {"isolation": Isolation.BRIEF, "interrupted": True}


def desk_with(replicas, slots=4):
    desk = Desk()
    for replica in range(replicas):
        desk.open(slots, replica=replica, placing=True)
    return desk


def add(desk, adapter):
    desk.now += 0.001
    return desk.add(demand={"adapter": adapter})


@pytest.mark.parametrize("speeds", [CPU, GPU])
def test_four_replicas_do_nearly_four_times_the_work_of_one(speeds):
    def answers(replicas):
        rate = 1.5 * replicas * speeds.answers_per_second(200, 20)
        calls = varied(rate, seconds := 200 * replicas / rate, 200, 20)
        Gateway(speeds, replicas=replicas, shared=speeds is GPU).run(calls)
        return sum(call.prompt + call.answer for call in calls if call.ended < seconds)

    assert answers(4) >= 3.7 * answers(1)


@pytest.mark.parametrize("load", [0.3, 0.8])
def test_four_replicas_prefill_shared_documents_about_once(load):
    rng, documents, tokens = random.Random(0), 24, 1000
    rate = 4 * load * CPU.answers_per_second(QUESTION + tokens / 10, 16)
    calls = [
        Call(n / rate, tokens + QUESTION, 16, 16, document=rng.randrange(documents))
        for n in range(10 * documents)
    ]
    Gateway(CPU, replicas=4, shared=False).run(calls)
    least = len({call.document for call in calls}) * tokens + len(calls) * QUESTION
    assert sum(call.prefilled - call.cached for call in calls) <= 1.2 * least


def test_requests_go_to_the_least_loaded():
    desk = desk_with(2)
    first, *others = [desk.add() for _ in range(4)]
    assert [each.replica for each in (first, *others)] == [0, 1, 0, 1]
    desk.finish(others[0])
    assert desk.add().replica == 1


def test_a_request_goes_where_its_prefix_was_until_the_load_is_uneven():
    desk = desk_with(2, slots=16)
    for each in [desk.add(text, 200) for text in (HILLS, RIVERS)]:
        desk.finish(each, tokens=250)
    places = [desk.add(f"{RIVERS}{n}", 250).replica for n in range(5)]
    assert places == [1, 1, 1, 0, 0]


def test_a_request_waits_for_no_restart_while_another_replica_is_up():
    desk = desk_with(2)
    lost, other = desk.add(), desk.add()
    desk.scheduler.pause(0)
    desk.scheduler.release(lost, Outcome.FAILED)
    replay = desk.add(interrupted=True)
    assert (desk.running, replay.replica) == ({other, replay}, 1)


def test_a_grant_that_is_still_unsent_keeps_its_slot_and_its_room_through_a_restart():
    desk = Desk()
    desk.open(2, 1000, placing=True)
    desk.finish(desk.add(RIVERS[:400]))
    unsent = desk.add(RIVERS[:400], 600)
    desk.scheduler.pause(0)
    desk.open(2, 1000, placing=True)
    large, small = desk.add(max_tokens=600), desk.add()
    assert (unsent.id_slot, slot_text(unsent), small.id_slot, large.started) == (0, "", 1, None)


def test_a_replaced_replica_keeps_its_grants_and_hands_on_its_speed():
    desk = desk_with(1, slots=1)
    desk.finish(desk.add("x" * 400), prefill=0.3, generation=0.7)
    old = desk.add()
    desk.open(1, replica="new", index=0)
    desk.scheduler.pause(0)
    assert (old.replica, desk.add().replica) == (0, "new")
    assert desk.add("x" * 400, within=0.5).refusal.status == 429


def test_a_need_is_met_if_any_replica_that_serves_or_restarts_can_meet_it():
    desk = desk_with(2)
    assert {desk.add(needs=(lambda replica: replica == 1,)).replica for _ in range(3)} == {1}
    assert desk.add(needs=(lambda replica: False,)).replica == 0
    desk.scheduler.pause(1)
    waiting, other = desk.add(needs=(lambda replica: replica == 1,)), desk.add()
    assert (waiting.started, other.replica) == (None, 0)
    desk.open(4, replica="successor", index=1)  # So the paused one was draining.
    assert waiting.replica == "successor"


def test_a_suspect_waits_for_the_restart_rather_than_risk_the_last_replica():
    desk = desk_with(2)
    desk.scheduler.pause(0)
    suspect, other = desk.add(**SUSPECT), desk.add()
    desk.finish(other)
    assert (suspect.started, other.replica) == (None, 1)
    desk.open(4, replica=0)
    assert suspect.started


def test_a_suspect_takes_the_last_replica_once_no_other_will_come():
    desk = desk_with(2)
    desk.scheduler.pause(0)
    suspect = desk.add(**SUSPECT)
    desk.scheduler.remove(0)
    assert suspect.replica == 1


def test_suspects_leave_one_replica_to_the_others():
    desk = desk_with(2)
    first, second, other = desk.add(**SUSPECT), desk.add(**SUSPECT), desk.add()
    assert (first.replica, second.started, other.replica) == (0, None, 1)
    desk.finish(first)
    assert second.replica == 0


def test_no_replica_is_drained_for_a_suspect_while_another_restarts():
    desk = desk_with(3)
    desk.scheduler.pause(0)
    busy = [desk.add() for _ in range(2)]
    suspect = desk.add(**SUSPECT)
    assert {desk.add().replica for _ in range(6)} == {1, 2}
    assert (suspect.started, len(desk.running)) == (None, len(busy) + 6)


def test_a_likely_culprit_waits_for_the_replica_that_it_crashed():
    desk = desk_with(4)
    desk.scheduler.pause(2)
    culprit, suspect = desk.add(**SUSPECT, culprit_of=2), desk.add(**SUSPECT)
    assert (culprit.started, suspect.replica) == (None, 0)
    desk.open(4, replica=2)
    assert culprit.replica == 2


def test_replicas_serve_different_adapters_at_the_same_time():
    desk = desk_with(2)
    grants = [add(desk, adapter) for adapter in "abab"]
    assert [each.replica for each in grants] == [0, 1, 0, 1]


def test_a_new_adapter_drains_only_one_replica():
    desk = desk_with(3)
    busy = [add(desk, "a") for _ in range(6)]
    new, *later = [add(desk, adapter) for adapter in "baaaa"]
    desk.wake()
    (draining,) = {0, 1, 2} - {each.replica for each in later}
    for each in busy:
        if each.replica == draining:
            desk.finish(each)
    assert new.replica == draining


@pytest.mark.parametrize("seed", range(6))
def test_through_crashes_no_replica_mixes_adapters_and_everybody_is_served(seed):
    rng, desk = random.Random(seed), desk_with(3, slots=3)
    scheduler, grants = desk.scheduler, []
    for _ in range(300):
        desk.now += rng.expovariate(10)
        action, replica = rng.random(), rng.randrange(3)
        if action < 0.45:
            kind = rng.choices([{}, {"interrupted": True}, SUSPECT], [20, 2, 1])[0]
            grants.append(desk.add(demand={"adapter": rng.choice("aabcd")}, **kind))
        elif action < 0.85 and desk.running:
            desk.finish(rng.choice(list(desk.running)))
        elif action < 0.88:
            scheduler.pause(replica)
        elif action < 0.95:
            desk.open(3, replica=replica, placing=True)
        elif scheduler.wake_at:
            desk.wake()
        for state in scheduler.replicas.values():
            assert len({each.demand.adapter for each in state.running}) <= 1
            assert len({each.id_slot for each in state.running}) == len(state.running) <= 3
        assert not all(state.suspects for state in scheduler.replicas.values())
    for replica in range(3):
        desk.open(3, replica=replica, placing=True)
    while desk.running:
        desk.finish(next(iter(desk.running)), 0.1)
    assert all(each.started for each in grants)


def test_a_replica_that_was_held_for_a_caller_who_left_takes_requests_again():
    desk = desk_with(2)
    for _ in range(2):
        desk.add()
    suspect = desk.add(**SUSPECT)
    assert any(each.is_held for each in desk.scheduler.replicas.values())
    desk.scheduler.release(suspect, Outcome.CANCELLED)
    desk.wake()
    assert {desk.add(text).replica for text in (RIVERS, HILLS)} == {0, 1}
