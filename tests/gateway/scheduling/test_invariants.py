"""Whatever mix of requests and events it gets, the scheduler keeps its promises."""

import random

import pytest

from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.types import Isolation, Outcome
from tests.gateway.scheduling.desk import HILLS, RIVERS, Desk

_DEMANDS = [{}, {}, {}, {"own_slot": 1}, {"media": 1}, {"slots": 2, "placeable": False}]


def arrive(desk, rng):
    return desk.add(
        rng.choice(["Hi", RIVERS, HILLS]),
        rng.choice([None, 1, 50]),
        rng.choice([None, None, 1, 20]),
        rng.choice(_DEMANDS),
        caller=rng.choice(["", "", "ann", 1]),
        bulk=rng.random() < 0.2,
        streaming=rng.random() < 0.3,
        reports_progress=rng.random() < 0.9,
        isolation=Isolation.BRIEF if rng.random() < 0.02 else Isolation.NONE,
    )


@pytest.mark.parametrize("seed", range(24))
def test_no_slot_is_given_twice_and_everybody_is_served_in_the_end(seed):
    rng, desk = random.Random(seed), Desk(deadline=20 if seed % 3 else None)
    desk.open(4, rng.choice([None, 4096]), placing=seed % 2, copies_prompts=seed % 4 == 1)
    scheduler, grants = desk.scheduler, []
    for _ in range(400):
        desk.now += rng.expovariate(10)
        grants = [each for each in grants if not each.refusal]
        action, grant = rng.random(), rng.choice(grants or [None])
        if action < 0.3 or grant is None:
            grants += [each for each in [arrive(desk, rng)] if isinstance(each, Grant)]
        elif action < 0.4:
            grants.remove(grant)
            scheduler.release(grant, Outcome.ABANDONED)
        elif action < 0.7 and desk.running:
            scheduler.progress(rng.choice(list(desk.running)), rng.randint(1, 20))
        elif action < 0.9 and desk.running:
            grants.remove(grant := rng.choice(list(desk.running)))
            scheduler.release(grant, Outcome.FINISHED)
        elif scheduler.wake_at:
            desk.wake()
        in_use = sum(each.demand.slots for each in desk.running)
        named = [each.id_slot for each in desk.running if each.id_slot is not None]
        assert in_use <= 4
        assert len(named) == len(set(named))
        assert in_use == 4 or not scheduler.waiting or scheduler.wake_at
    for _ in range(2000):
        if desk.running:
            desk.finish(next(iter(desk.running)), 0.1, 0.1)
        elif scheduler.waiting:
            desk.wake()
    assert not scheduler.waiting
    assert len(desk.decided) == len(set(desk.decided))
