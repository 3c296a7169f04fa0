"""The queue in front of a model of the engine, on a simulated clock."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from llama_gateway.proxy.admission import queue as module
from llama_gateway.proxy.admission.demand import Demand
from llama_gateway.proxy.admission.queue import Capacity, Queue
from llama_gateway.proxy.admission.ticket import Ticket

STEP, PROMPT_TOKEN, ANSWER_TOKEN = 0.015, 0.003, 0.005  # seconds for a batch, and for what is in it
BATCH, PATIENCE, SECONDS = 2048, 6, 60


class Simulation:
    """As in llama-server, a batch holds a token of every answer, and prompts up to its size."""

    def __init__(self, deadline, streaming):
        self.now = 1000.0
        self.queue = Queue(1024)
        self.queue.open(Capacity(16, 4096))
        self.fates = Counter()
        self._deadline, self._streaming = deadline, streaming
        self._turns = {}
        self._batch, self._batch_end = {}, None

    async def run(self, rate, prompt, answer):
        arrivals = [self.now + n / rate for n in range(int(SECONDS * rate))]
        while arrivals or self._turns:
            if self.queue.running and not self._batch_end:
                self._begin_batch()
            moments = [self._batch_end, *arrivals[:1], *map(self._leaves_at, self._turns)]
            self.now = min(filter(None, moments))
            if self.now == self._batch_end:
                self._end_batch()
            if self.now in arrivals[:1]:
                del arrivals[0]
                self._arrive(Demand(prompt=prompt, limit=answer, exhaustive=True, text="Hi"))
            self.queue._assign()  # its own timer runs on the real clock
            await asyncio.sleep(0)
            self._see_off()

    def _arrive(self, demand):
        deadline = self.now + PATIENCE if self._deadline else None
        ticket = Ticket(demand, self.now, deadline, streaming=self._streaming)
        self._turns[ticket] = asyncio.create_task(self.queue.acquire(ticket))

    def _begin_batch(self):
        self._batch, room = {}, BATCH
        for ticket in filter(self.queue.running.__contains__, self._turns):
            left = ticket.demand.prompt - ticket.usage.prompt
            self._batch[ticket] = min(left, room)
            room -= self._batch[ticket]
        answers = sum(bool(each.first_token) for each in self._batch)
        self._batch_end = self.now + STEP + PROMPT_TOKEN * (BATCH - room) + ANSWER_TOKEN * answers

    def _end_batch(self):
        self._batch_end = None
        for ticket, count in self._batch.items():
            ticket.usage.prompt += count
            if ticket in self._turns and ticket.usage.prompt == ticket.demand.prompt:
                ticket.first_token = ticket.first_token or self.now
                ticket.usage.generated += 1
                ticket.last_token = self.now
                if ticket.usage.generated == ticket.demand.limit:
                    self._end(ticket, "answered", finished=True)

    def _leaves_at(self, ticket):
        return None if ticket.streaming and ticket.first_token else ticket.arrived + PATIENCE

    def _see_off(self):
        for ticket, turn in list(self._turns.items()):
            if turn.done() and turn.exception():
                self._end(ticket, "refused")
            elif self._leaves_at(ticket) == self.now:
                turn.cancel()
                self._end(ticket, "late", gave_up=not self._deadline)

    def _end(self, ticket, fate, **how):
        self.fates[fate] += 1
        del self._turns[ticket]
        self.queue.release(ticket, **how)


@pytest.fixture
def simulate(monkeypatch):
    async def simulate(rate, prompt, answer, deadline=True, streaming=False):
        simulation = Simulation(deadline, streaming)
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: simulation.now))
        await simulation.run(rate, prompt, answer)
        return simulation.fates

    return simulate


def capacity(prompt, answer):
    """Answers in the whole run, if batches took no time of their own."""
    return SECONDS / (prompt * PROMPT_TOKEN + answer * ANSWER_TOKEN)


SIZES = pytest.mark.parametrize(("prompt", "answer"), [(90, 32), (220, 32), (600, 8), (1200, 8)])


@SIZES
@pytest.mark.parametrize("streaming", [False, True])
async def test_with_a_deadline_an_overload_keeps_the_engine_useful(
    simulate, prompt, answer, streaming
):
    fates = await simulate(8, prompt, answer, streaming=streaming)
    assert fates["answered"] > 0.85 * capacity(prompt, answer)
    assert fates["late"] < 0.15 * fates["answered"]


async def test_the_first_crowd_of_an_overload_is_answered(simulate):
    assert not (await simulate(8, 90, 32))["late"]


@SIZES
async def test_with_nothing_set_callers_who_leave_teach_the_same(simulate, prompt, answer):
    fates = await simulate(8, prompt, answer, deadline=False)
    # The first crowd is lost, since nothing says how long callers wait until they leave.
    assert fates["answered"] > capacity(prompt, answer) / 3
    assert not fates["refused"]


@SIZES
async def test_nobody_is_refused_while_the_engine_keeps_up(simulate, prompt, answer):
    fates = await simulate(0.7 * capacity(prompt, answer) / SECONDS, prompt, answer)
    assert set(fates) == {"answered"}
