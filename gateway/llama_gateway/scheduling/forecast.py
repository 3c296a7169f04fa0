"""Predict when a request will be answered, from the tokens ahead of it and the throughput.

Prefills gain nothing from running together, and every running answer waits for them. A burst of
prompts can therefore make all requests late at once, which counting tokens predicts.
"""

import heapq
from bisect import bisect
from collections.abc import Collection, Iterable
from itertools import accumulate

from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.prefix import most_shared_tokens
from llama_gateway.scheduling.tracker import Tracker

_MARGIN = 1.2  # Estimates are padded: a refusal costs one caller, but a miss wastes shared time.
_FULL_BATCH = 512  # This many prompt tokens keep an engine fully busy.


class Forecast:
    """Predictions made at one moment. A `caller_timeout` of 0 means that none is known."""

    def __init__(
        self, tracker: Tracker, running: Collection[Grant], slots: int, now: float
    ) -> None:
        self._tracker = tracker
        self._running = running
        self._slots = max(1, slots)
        self._now = now
        self._throughput = tracker.throughput(now)

    def seconds(self, grant: Grant, others: Iterable[Grant]) -> float:
        """The time to the answer's end, or a stream's first token, with `others` going first."""
        group = [*(each for each in others if each is not grant), grant]
        spans = self._spans(group)
        first, last = spans[-1]
        # A request on an idle backend may end early, so count only the work that is certain.
        hopeful = len(group) == 1 and not self._running and not grant.demand.exhaustive
        batches = first if grant.ticket.streaming or hopeful else last
        tokens = sum(min(end, batches) - start for start, end in spans if start < batches)
        return self._prefill(group) + self._throughput.decode_seconds(batches, tokens)

    def seconds_in_line(
        self, newcomer: Grant, waiting: Collection[Grant], recent_rejections: int
    ) -> float:
        """The time to allow an arriving request, including its wait and a margin."""
        running, throughput = self._running, self._throughput
        seconds = self.seconds(newcomer, (*running, *waiting))
        if not running:
            return seconds
        if not newcomer.ticket.streaming and (
            waiting or len(running) >= self._slots or self.endangers(newcomer, 0)
        ):
            # Allow time for later requests to join its batches. Otherwise it would have to run
            # nearly alone, where the engine is least efficient.
            company = min(self._slots - 1, len(running) + len(waiting), recent_rejections)
            seconds += company * self._tracker.prompt_left(newcomer) * throughput.prompt_token
            seconds += company * self._tracker.lengths.left(newcomer) * throughput.decode_token
        return seconds * _MARGIN

    def endangers(self, newcomer: Grant, caller_timeout: float) -> bool:
        """Whether starting `newcomer` would make a running request late."""
        now, running = self._now, self._running
        due = {each: end for each in running if (end := _due(each, caller_timeout)) > now}
        if not due:
            return False
        if not self._throughput.prompt_token:  # Until it is measured, admit one full batch.
            texts = (each for each in running if not each.demand.media)
            return sum(map(self._tracker.prompt_left, texts)) >= _FULL_BATCH
        group = [*running, newcomer]
        prefill, throughput = self._prefill(group), self._throughput
        lefts = {each: self._tracker.lengths.left(each) for each in group}
        # Sort and sum once, or a few hundred slots would hold up the event loop.
        lengths = sorted(left for each, left in lefts.items() for _ in range(self._width(each)))
        sums = [0, *accumulate(lengths)]
        for each, moment in due.items():
            batches = 0 if each.ticket.streaming else lefts[each]
            shorter = bisect(lengths, batches)
            tokens = sums[shorter] + batches * (len(lengths) - shorter)
            late = now + (prefill + throughput.decode_seconds(batches, tokens)) * _MARGIN > moment
            if late and self._ends_by(moment, each, ()):  # Protect only those that can be on time.
                return True
        return False

    def misses_deadline(self, newcomer: Grant) -> bool:
        """Whether `newcomer` would miss its deadline even if it started now."""
        if newcomer.ticket.deadline is None:
            return False
        margin = _MARGIN if self._running else 1
        return self._now + self.seconds(newcomer, self._running) * margin > newcomer.ticket.deadline

    def would_be_abandoned(self, newcomer: Grant, caller_timeout: float) -> bool:
        """Whether the running requests would delay `newcomer` until its caller timed out."""
        return (
            self._now - newcomer.ticket.arrived < 2 * caller_timeout
            and not self._ends_by(newcomer.ticket.arrived + caller_timeout, newcomer, self._running)
            and self.seconds(newcomer, ()) < caller_timeout
        )

    def _ends_by(self, moment: float, grant: Grant, others: Iterable[Grant]) -> bool:
        return self._now + self.seconds(grant, others) * _MARGIN <= moment

    def _width(self, grant: Grant) -> int:
        return min(grant.demand.slots, self._slots)

    def _spans(self, group: Iterable[Grant]) -> list[tuple[int, int]]:
        """The decode steps at which each answer begins and ends, as slots are taken in turn."""
        spans = []
        falling_free = [0] * self._slots
        for each in group:
            left = self._tracker.lengths.left(each)
            for _ in range(self._width(each)):
                first = falling_free[0]
                heapq.heapreplace(falling_free, first + left)
                spans.append((first, first + left))
        return spans

    def _prefill(self, group: Collection[Grant]) -> float:
        tokens = 0
        leaders: dict[int, Grant] = {}
        for each in group:
            left, prefix = self._tracker.prompt_left(each), each.demand.prefix
            leader = leaders.setdefault(prefix[0], each) if prefix else each
            if leader is not each and each.started is None:  # It can reuse the leader's cache.
                shared = most_shared_tokens(prefix, leader.demand.prefix)
                left = min(left, max(0, each.demand.prompt - shared))
            tokens += left
        spent = self._tracker.seconds_into_prefill(group, self._now)
        return max(0, tokens * self._throughput.prompt_token - spent)


def _due(grant: Grant, caller_timeout: float) -> float:
    """When the request's caller will stop waiting, or 0 if no such time is known."""
    if grant.ticket.streaming and grant.first_token:
        return 0
    return grant.ticket.deadline or (caller_timeout and grant.ticket.arrived + caller_timeout)
