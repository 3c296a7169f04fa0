"""When a request will be answered, from the tokens ahead of it and the backend's pace.

Prompts gain nothing from running together, and every answer under way waits for them. So a burst
of prompts can make all requests late at once. Counting tokens sees that coming.
"""

import heapq
from bisect import bisect
from collections.abc import Collection, Iterable
from itertools import accumulate

from llama_gateway.proxy.admission.pace import Pace
from llama_gateway.proxy.admission.prefix import most_shared_tokens
from llama_gateway.proxy.admission.ticket import Ticket

_MARGIN = 1.2  # on estimates: a refusal costs one caller, a miss wastes everybody's engine
_FULL_BATCH = 512  # prompt tokens that keep an engine fully busy


class Forecast:
    """As things stand at one moment. A `patience` is how long callers usually wait, or 0."""

    def __init__(self, pace: Pace, running: Collection[Ticket], slots: int, now: float) -> None:
        self._pace = pace
        self._running = running
        self._slots = max(1, slots)
        self._now = now
        self._speed = pace.speed(now)

    def seconds(self, ticket: Ticket, others: Iterable[Ticket]) -> float:
        """Until the caller has what its deadline is about, with `others` before or beside it."""
        crowd = [*(each for each in others if each is not ticket), ticket]
        spans = self._spans(crowd)
        first, last = spans[-1]
        # Alone, it is given its chance unless what it is sure to need is already too much.
        hopeful = len(crowd) == 1 and not self._running and not ticket.demand.exhaustive
        batches = first if ticket.streaming or hopeful else last
        tokens = sum(min(end, batches) - start for start, end in spans if start < batches)
        return self._prefill(crowd) + self._speed.answering(batches, tokens)

    def seconds_in_line(self, newcomer: Ticket, waiting: Collection[Ticket], rivals: int) -> float:
        """What to allow a request that is arriving. `rivals` have lately been turned away."""
        running, speed = self._running, self._speed
        seconds = self.seconds(newcomer, (*running, *waiting))
        if not running:
            return seconds
        if not newcomer.streaming and (
            waiting or len(running) >= self._slots or self.endangers(newcomer, 0)
        ):
            # Once it starts, later ones will want to join it. With no time left for them, it
            # would run nearly alone, at the engine's worst efficiency.
            company = min(self._slots - 1, len(running) + len(waiting), rivals)
            seconds += company * self._pace.prompt_left(newcomer) * speed.prompt_token
            seconds += company * self._pace.lengths.left(newcomer) * speed.answer_token
        return seconds * _MARGIN

    def endangers(self, newcomer: Ticket, patience: float) -> bool:
        """Whether starting it would make a running request late."""
        now, running = self._now, self._running
        due = {each: end for each in running if (end := _due(each, patience)) > now}
        if not due:
            return False
        if not self._speed.prompt_token:  # a busy engine will soon show how quick it is
            texts = (each for each in running if not each.demand.media)
            return sum(map(self._pace.prompt_left, texts)) >= _FULL_BATCH
        crowd = [*running, newcomer]
        prefill, speed = self._prefill(crowd), self._speed
        lefts = {each: self._pace.lengths.left(each) for each in crowd}
        # Sorted and summed once, or a few hundred slots would hold up the event loop.
        lengths = sorted(left for each, left in lefts.items() for _ in range(self._width(each)))
        sums = [0, *accumulate(lengths)]
        for each, moment in due.items():
            batches = 0 if each.streaming else lefts[each]
            shorter = bisect(lengths, batches)
            tokens = sums[shorter] + batches * (len(lengths) - shorter)
            late = now + (prefill + speed.answering(batches, tokens)) * _MARGIN > moment
            if late and self._ends_by(moment, each, ()):  # else it is lost anyway
                return True
        return False

    def misses_deadline(self, newcomer: Ticket) -> bool:
        """Even if it starts now."""
        if newcomer.deadline is None:
            return False
        margin = _MARGIN if self._running else 1
        return self._now + self.seconds(newcomer, self._running) * margin > newcomer.deadline

    def would_be_abandoned(self, newcomer: Ticket, patience: float) -> bool:
        """Whether its caller would leave first, in this crowd. One who stays on is patient."""
        return (
            self._now - newcomer.arrived < 2 * patience
            and not self._ends_by(newcomer.arrived + patience, newcomer, self._running)
            and self.seconds(newcomer, ()) < patience
        )

    def _ends_by(self, moment: float, ticket: Ticket, others: Iterable[Ticket]) -> bool:
        return self._now + self.seconds(ticket, others) * _MARGIN <= moment

    def _width(self, ticket: Ticket) -> int:
        return min(ticket.demand.slots, self._slots)

    def _spans(self, crowd: Iterable[Ticket]) -> list[tuple[int, int]]:
        """For each slot that they take in turn, after how many batches that begins and ends."""
        spans = []
        falling_free = [0] * self._slots
        for each in crowd:
            left = self._pace.lengths.left(each)
            for _ in range(self._width(each)):
                first = falling_free[0]
                heapq.heapreplace(falling_free, first + left)
                spans.append((first, first + left))
        return spans

    def _prefill(self, crowd: Collection[Ticket]) -> float:
        tokens = 0
        leaders: dict[int, Ticket] = {}
        for each in crowd:
            left, prefix = self._pace.prompt_left(each), each.demand.prefix
            leader = leaders.setdefault(prefix[0], each) if prefix else each
            if leader is not each and each.started is None:  # it can wait for that one's cache
                shared = most_shared_tokens(prefix, leader.demand.prefix)
                left = min(left, max(0, each.demand.prompt - shared))
            tokens += left
        spent = self._pace.seconds_into_prefill(crowd, self._now)
        return max(0, tokens * self._speed.prompt_token - spent)


def _due(ticket: Ticket, patience: float) -> float:
    """When its caller will stop waiting, or 0 where nothing says that it will."""
    if ticket.streaming and ticket.first_token:
        return 0
    return ticket.deadline or (patience and ticket.arrived + patience)
