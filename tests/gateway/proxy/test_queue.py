"""Admission, on a clock that the test turns."""

import asyncio
from types import SimpleNamespace

import pytest

from llama_gateway.errors import GatewayError, shutting_down
from llama_gateway.proxy.admission import queue as module
from llama_gateway.proxy.admission.demand import demand_of, fit
from llama_gateway.proxy.admission.order import MOST_OVERTAKES
from llama_gateway.proxy.admission.queue import Capacity, Queue
from llama_gateway.proxy.admission.ticket import Ticket
from llama_gateway.proxy.routes import Api
from llama_gateway.proxy.usage import Usage

RIVERS, HILLS = "rivers " * 600, "hills " * 700


class Desk:
    def __init__(self):
        self.now = 1000.0
        self.queue = Queue(1024)
        self.tasks = {}

    def open(self, slots, shared=None):
        self.queue.open(Capacity(slots, shared or 4096, shared))

    async def add(self, prompt="hello", max_tokens=8, within=None, body=(), **fields):
        document = {"prompt": prompt, "max_tokens": max_tokens, **dict(body)}
        deadline = within and self.now + within
        ticket = Ticket(demand_of(Api.COMPLETION, document), self.now, deadline, **fields)
        self.tasks[ticket] = asyncio.create_task(self.queue.acquire(ticket))
        await asyncio.sleep(0)
        return ticket

    def finish(self, ticket, prefill=0.0, generation=0.0, tokens=8):
        ticket.first_token = self.now + prefill
        ticket.usage = Usage(ticket.demand.prompt, 0, tokens)
        self.now += prefill + generation
        ticket.last_token = self.now
        self.queue.release(ticket, finished=True)

    async def refusal(self, ticket):
        with pytest.raises(GatewayError) as caught:
            await asyncio.wait_for(self.tasks[ticket], 5)
        return caught.value

    @property
    def running(self):
        return self.queue.running


@pytest.fixture
async def desk(monkeypatch):
    desk = Desk()
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: desk.now))
    yield desk
    desk.queue.close(shutting_down())
    await asyncio.gather(*desk.tasks.values(), return_exceptions=True)


async def test_first_come_first_served_and_1024_may_wait(desk):
    desk.open(2)
    tickets = [await desk.add() for _ in range(1027)]
    assert desk.running == set(tickets[:2])
    assert (await desk.refusal(tickets[-1])).code == "queue_full"
    desk.finish(tickets[1])
    assert desk.running == {tickets[0], tickets[2]}


async def test_a_cancelled_waiter_is_given_no_slot(desk):
    desk.open(1)
    first, cancelled, last = [await desk.add() for _ in range(3)]
    desk.tasks[cancelled].cancel()
    desk.finish(first)
    assert desk.running == {last}


async def test_several_choices_take_several_slots(desk):
    desk.open(4)
    four, one = await desk.add(body={"n": 4}), await desk.add()
    assert desk.running == {four}
    desk.finish(four)
    assert desk.running == {one}


@pytest.mark.parametrize("body", [{"prompt": "word " * 9000}, {"prompt": "Hi", "n": 99}])
def test_what_the_engine_will_refuse_reserves_nothing(body):
    demand = fit(demand_of(Api.COMPLETION, body), slots=4, context=1024, counted=False)
    assert (demand.slots, demand.prompt, demand.limit) == (1, 0, 1)


async def test_a_shared_cache_is_reserved_by_prompt_and_answer(desk):
    desk.open(4, shared=1000)
    tickets = [await desk.add(letter * 400, 300) for letter in "abc"]
    assert desk.running == set(tickets[:2])


async def test_an_unlimited_answer_reserves_an_estimate_that_grows(desk):
    desk.open(4, shared=1000)
    first, second = await desk.add(max_tokens=None), await desk.add(max_tokens=None)
    assert desk.running == {first, second}
    first.usage.generated = 400
    assert await desk.add(max_tokens=None) not in desk.running


async def test_one_request_per_document_prefills_and_the_rest_follow_it(desk):
    desk.open(8)
    rivers = [await desk.add(f"{RIVERS}{n}?") for n in range(3)]
    hills = [await desk.add(f"{HILLS}{n}?") for n in range(2)]
    assert desk.running == {rivers[0], hills[0]}
    desk.finish(rivers[0])
    assert desk.running == {rivers[1], hills[0]}


@pytest.mark.parametrize(("shared", "max_tokens"), [("Be brief. " * 20, 8), (RIVERS, 500)])
async def test_short_prefixes_and_long_answers_run_side_by_side(desk, shared, max_tokens):
    desk.open(4)
    assert {await desk.add(f"{shared}{n}?", max_tokens) for n in range(4)} == desk.running


async def test_followers_stop_waiting_for_a_leader_that_goes_on_and_on(desk):
    desk.open(2)
    leader, follower = await desk.add(RIVERS, None), await desk.add(RIVERS, None)
    assert desk.running == {leader}
    leader.usage.generated = 500
    await asyncio.wait_for(desk.tasks[follower], 5)
    assert desk.running == {leader, follower}


async def test_a_cached_prefix_overtakes_but_only_so_often(desk):
    desk.open(1)
    current, stranger = await desk.add(RIVERS), await desk.add(HILLS)
    overtakes = -1
    while current is not stranger:
        await desk.add(RIVERS)
        desk.finish(current)
        (current,) = desk.running
        overtakes += 1
    assert overtakes == MOST_OVERTAKES


async def test_batch_items_yield_to_other_callers(desk):
    desk.open(1)
    first, _, person = await desk.add(bulk=True), await desk.add(bulk=True), await desk.add()
    desk.finish(first)
    assert desk.running == {person}


async def test_the_newest_go_first_once_callers_give_up_until_one_shows_patience(desk):
    desk.open(1)
    first, quitter, patient, _, newest = [await desk.add() for _ in range(5)]
    desk.now += 6
    desk.tasks[quitter].cancel()
    desk.queue.release(quitter, gave_up=True)
    desk.finish(first)
    assert desk.running == {newest}
    desk.finish(newest, generation=7)
    assert desk.running == {patient}


async def learn_one_second_each(desk):
    desk.open(1)
    desk.finish(await desk.add("x" * 400), prefill=0.3, generation=0.7)


async def test_what_cannot_finish_in_time_is_refused_on_arrival(desk):
    await learn_one_second_each(desk)
    tickets = [await desk.add(f"{n}" * 400, within=5) for n in range(9)]
    assert desk.queue.waiting == tickets[1:4]  # the fifth would end with no margin
    error = await desk.refusal(tickets[4])
    assert (error.status, error.code) == (429, "deadline_unreachable")
    assert await desk.add("y" * 400) in desk.queue.waiting  # it has no deadline


async def test_an_idle_backend_refuses_only_the_certain_and_forgets_a_slow_spell(desk):
    await learn_one_second_each(desk)
    certain = {"max_tokens": 900, "within": 5, "body": {"ignore_eos": True}}
    assert (await desk.refusal(await desk.add(**certain))).status == 429
    for hopeful in ({"max_tokens": 900, "within": 5}, certain | {"streaming": True}):
        ticket = await desk.add(**hopeful)
        assert ticket in desk.running
        desk.queue.release(ticket)
    desk.now += 61
    assert await desk.add(**certain) in desk.running


async def test_a_waiter_whose_time_has_gone_wastes_no_slot(desk):
    await learn_one_second_each(desk)
    slow, late = await desk.add(), await desk.add("y" * 400, within=5)
    desk.finish(slow, generation=4.9)
    assert (await desk.refusal(late)).status == 429


async def test_replays_run_alone_until_they_have_shown_themselves_harmless(desk):
    fresh = await desk.add()
    older = await desk.add(crashes=1)
    desk.now += 1
    newer = await desk.add(crashes=1)
    desk.open(4)
    assert desk.running == {newer}
    newer.first_token = desk.now
    desk.now += 1
    await asyncio.wait_for(desk.tasks[older], 5)
    assert desk.running == {newer, older}
    desk.finish(older)
    assert desk.running == {newer, fresh}


async def test_many_replays_share_the_time_for_running_alone(desk):
    first, second, *_ = [await desk.add(crashes=1) for _ in range(16)]
    desk.open(16)
    assert desk.running == {first}
    first.first_token = desk.now
    desk.now += 0.13
    await asyncio.wait_for(desk.tasks[second], 5)
    assert desk.running == {first, second}


def test_demand_counts_text_tokens_and_images_but_not_their_bytes():
    image = {"type": "image_url", "image_url": {"url": "data:" + "A" * 100_000}}
    content = [image, {"type": "text", "text": RIVERS}]
    demand = demand_of(Api.CHAT, {"messages": [{"role": "user", "content": content}]})
    assert (demand.media, demand.limit, demand.prefix) == (1, None, ())
    assert 2000 < demand.prompt < 2200
    ids = demand_of(Api.NATIVE, {"prompt": [1, 2, 3], "n_predict": -1})
    assert (ids.slots, ids.prompt, ids.limit) == (1, 3, None)


async def test_requests_are_placed_in_adjacent_slots_unless_another_holds_their_prompt(desk):
    desk.queue.open(Capacity(8, placing=True))
    others = [await desk.add(letter * 100) for letter in "xyz"]
    assert [(each.placed, each.slot.number) for each in others] == [(True, n) for n in range(3)]
    for each in reversed(others):
        desk.finish(each)
    assert (await desk.add("z" * 100 + " And then?")).slot.number == 2
    assert (await desk.add("y" * 20)).slot.number == 0


async def test_nobody_is_placed_while_a_slot_may_be_busy_unseen(desk):
    desk.queue.open(Capacity(4, placing=True))
    own_choice = await desk.add(body={"id_slot": 0})
    beside = await desk.add()
    assert not own_choice.placed and not beside.placed
    own_choice.may_linger = True
    for each in (own_choice, beside):
        desk.queue.release(each)
    soon = await desk.add()
    desk.finish(soon)
    desk.now += 3
    assert (soon.placed, (await desk.add()).placed) == (False, True)


async def prefilled_at_100_tokens_a_second(desk, **fields):
    """A running request with 50 tokens still to write."""
    desk.open(8)
    ticket = await desk.add("x" * 400, 51, **fields)
    desk.now += 1
    ticket.first_token, ticket.usage.generated = desk.now, 1
    return ticket


async def test_a_long_prompt_waits_for_the_answer_that_it_would_make_late(desk):
    urgent = await prefilled_at_100_tokens_a_second(desk, within=5)
    short, long = await desk.add("y" * 200), await desk.add("z" * 4000)
    assert desk.running == {urgent, short}
    desk.queue.release(urgent, finished=True)
    assert desk.running == {short, long}


@pytest.mark.parametrize("fields", [{}, {"within": 5, "streaming": True}, {"within": 1.1}])
async def test_no_prompt_waits_for_an_answer_that_cannot_gain_by_it(desk, fields):
    await prefilled_at_100_tokens_a_second(desk, **fields)
    assert await desk.add("z" * 4000) in desk.running


async def test_prompts_ahead_count_against_a_deadline_before_anything_has_finished(desk):
    await prefilled_at_100_tokens_a_second(desk)
    await desk.add("z" * 4000)
    assert (await desk.refusal(await desk.add(within=5))).code == "deadline_unreachable"
    desk.now += 8
    assert await desk.add(within=5) in desk.running


async def test_a_held_prompt_is_refused_as_soon_as_it_is_too_late(desk):
    await prefilled_at_100_tokens_a_second(desk, within=11.6)
    held = await desk.add("z" * 4000, within=13)
    assert desk.queue.waiting == [held]
    desk.now += 4
    assert (await desk.refusal(held)).code == "deadline_unreachable"


async def test_a_slow_image_is_no_reason_to_refuse_text(desk):
    desk.open(8)
    image = await desk.add({"prompt_string": "Read this.", "multimodal_data": ["AAAA"]})
    desk.now += 50
    image.first_token = desk.now
    assert await desk.add("z" * 4000, within=5) in desk.running


async def test_a_long_answer_is_protected_behind_a_more_urgent_short_one(desk):
    await prefilled_at_100_tokens_a_second(desk, within=5)
    long = await desk.add(max_tokens=250, within=6)
    long.first_token, long.usage.generated = desk.now, 1
    assert await desk.add("z" * 400) in desk.queue.waiting


async def test_a_crash_teaches_nothing_of_speed(desk):
    desk.open(1)
    lost = await desk.add("x" * 400)
    desk.now += 50
    desk.queue.pause()
    desk.queue.release(lost)
    desk.open(1)
    assert await desk.add("x" * 400, within=5) in desk.running


async def test_only_the_shared_part_of_a_prompt_is_spared_in_the_forecast(desk):
    desk.open(8)
    leader = await desk.add(RIVERS)
    desk.now += 10
    leader.first_token, leader.usage.generated = desk.now, 1
    assert await desk.add(f"{RIVERS} Why?", within=5) in desk.queue.waiting
    assert (await desk.refusal(await desk.add(RIVERS + HILLS, within=5))).status == 429


async def test_several_choices_wait_for_as_many_slots_in_the_forecast(desk):
    await learn_one_second_each(desk)
    desk.open(4)
    first, second, third = [await desk.add(body={"n": 4}, within=2.2) for _ in range(3)]
    assert (desk.running, desk.queue.waiting) == ({first}, [second])
    assert (await desk.refusal(third)).status == 429
