"""The scheduler in front of a model of the engine, on a simulated clock."""

from collections import Counter

from llama_gateway.errors import GatewayError
from llama_gateway.scheduling.scheduler import Scheduler
from llama_gateway.scheduling.types import Capacity, Demand, Outcome, Ticket

STEP, PROMPT_TOKEN, ANSWER_TOKEN = 0.015, 0.003, 0.005  # Seconds for a batch, and for each token.
BATCH, CALLER_TIMEOUT, SECONDS = 2048, 6, 60


def simulate(rate, prompt, answer, deadline=True, streaming=False):
    """Count the requests that were answered, refused and late."""
    simulation = Simulation(deadline, streaming)
    simulation.run(rate, prompt, answer)
    return simulation.fates


class Simulation:
    """As in llama-server, a batch holds a token of every answer, and prompts up to its size."""

    def __init__(self, deadline, streaming):
        self.now = 1000.0
        self.scheduler = Scheduler(1024, lambda: self.now, lambda grant: None)
        self.scheduler.open(Capacity(16, 4096))
        self.fates = Counter()
        self._deadline, self._streaming = deadline, streaming
        self._prompt_left = {}  # For each grant that is not yet released, in order of arrival.
        self._batch, self._batch_end = {}, None

    def run(self, rate, prompt, answer):
        arrivals = [self.now + n / rate for n in range(int(SECONDS * rate))]
        while arrivals or self._prompt_left:
            if self.scheduler.running and not self._batch_end:
                self._begin_batch()
            moments = [self._batch_end, self.scheduler.wake_at, *arrivals[:1]]
            self.now = min(filter(None, [*moments, *map(self._leaves_at, self._prompt_left)]))
            if self.now == self._batch_end:
                self._end_batch()
            if self.now == self.scheduler.wake_at:
                self.scheduler.tick()
            if self.now in arrivals[:1]:
                del arrivals[0]
                self._arrive(Demand(prompt=prompt, limit=answer, exhaustive=True, text="Hi"))
            self._release_refused_and_late()

    def _arrive(self, demand):
        deadline = self.now + CALLER_TIMEOUT if self._deadline else None
        try:
            grant = self.scheduler.submit(Ticket(demand, self.now, deadline, self._streaming))
        except GatewayError:
            self.fates["refused"] += 1
        else:
            self._prompt_left[grant] = demand.prompt

    def _begin_batch(self):
        self._batch, room = {}, BATCH
        for grant, left in self._prompt_left.items():
            if grant.started:
                self._batch[grant] = min(left, room)
                room -= self._batch[grant]
        answers = sum(bool(each.first_token) for each in self._batch)
        self._batch_end = self.now + STEP + PROMPT_TOKEN * (BATCH - room) + ANSWER_TOKEN * answers

    def _end_batch(self):
        self._batch_end = None
        for grant, count in self._batch.items():
            if grant not in self._prompt_left:
                continue
            self._prompt_left[grant] -= count
            if not self._prompt_left[grant]:
                self.scheduler.progress(grant, 1)
                if grant.generated == grant.demand.limit:
                    self._end(grant, "answered", Outcome.FINISHED)

    def _leaves_at(self, grant):
        if self._streaming and grant.first_token:
            return None
        return grant.ticket.arrived + CALLER_TIMEOUT

    def _release_refused_and_late(self):
        for grant in list(self._prompt_left):
            if grant.refusal:
                self._end(grant, "refused", Outcome.FAILED)
            elif self._leaves_at(grant) == self.now:
                self._end(grant, "late", Outcome.CANCELLED if self._deadline else Outcome.ABANDONED)

    def _end(self, grant, fate, outcome):
        self.fates[fate] += 1
        del self._prompt_left[grant]
        self.scheduler.release(grant, outcome)
