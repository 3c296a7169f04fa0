"""Track how far each running request has come, and measure the backend's throughput from that.

Decode steps are timed by one answer, the probe request, and only while no prefill delays it.
"""

from collections.abc import Collection
from operator import attrgetter

from llama_gateway.scheduling.grant import Grant
from llama_gateway.scheduling.lengths import Lengths
from llama_gateway.scheduling.prefills import Prefills, first_start, hides_prefill, uncached
from llama_gateway.scheduling.throughput import Throughput, ThroughputMeter


class Tracker:
    """Call `starts` and `ends` before adding a grant to `running` or removing it."""

    def __init__(self, running: Collection[Grant]) -> None:
        self.lengths = Lengths()
        self._running = running
        self._meter = ThroughputMeter()
        self._before_first_token: set[Grant] = set()
        self._prefills = Prefills(self._meter)
        self._probe: tuple[Grant, float, int] | None = None  # The request, a time, its length then.
        self._alone: Grant | None = None  # The request that has had the backend to itself.

    def starts(self, grant: Grant) -> None:
        if self._running:
            self._observe()
        self._before_first_token.add(grant)
        self._prefills.starts(grant)
        self._alone = None if self._running else grant

    def ends(self, grant: Grant, now: float, *, finished: bool) -> None:
        self._observe()
        self.lengths.note(grant, finished=finished)
        if grant in self._before_first_token:
            self._time_without_tokens(grant, now, finished=finished)
        self.forget(grant)

    def forget(self, grant: Grant) -> None:
        self._before_first_token.discard(grant)
        self._prefills.forget(grant)
        if self._probe and self._probe[0] is grant:
            self._probe = None
        if self._alone is grant:
            self._alone = None

    def throughput(self, now: float) -> Throughput:
        self._observe()
        return self._meter.read(now)

    def prompt_left(self, grant: Grant) -> int:
        return uncached(grant) if grant.started is None or self._is_prefilling(grant) else 0

    def seconds_into_prefill(self, grants: Collection[Grant], now: float) -> float:
        """The time already spent on the tokens that `prompt_left` counts for these grants."""
        began = first_start(list(filter(self._is_prefilling, grants)))
        return max(0, now - max(began, self._prefills.last_end))

    def _is_prefilling(self, grant: Grant) -> bool:
        """An unstreamed request reports no progress, so assume that its prefill is done."""
        return grant in self._before_first_token and not hides_prefill(grant)

    def _observe(self) -> None:
        begun = [(each.first_token, each) for each in self._before_first_token if each.first_token]
        decoding = len(self._running) - len(self._before_first_token)
        for moment, grant in sorted(begun, key=lambda pair: pair[0]):
            self._prefills.ended(grant, moment, self._meter.read(moment).step(decoding))
            self._before_first_token.remove(grant)
            self._probe = (grant, moment, 1)
        if any(map(self._is_prefilling, self._before_first_token)):
            self._probe = None
        else:
            self._time_batches()

    def _time_batches(self) -> None:
        if self._probe:
            grant, then, length = self._probe
            tokens, end = grant.generated - length, grant.last_token
            if tokens > 0 and end > then:
                batch_size = sum(each.demand.slots for each in self._running)
                self._meter.stepped(batch_size, tokens / grant.demand.slots, end - then, end)
        latest = max(self._running, key=attrgetter("last_token"), default=None)
        if latest and latest.first_token and latest.last_token >= self._prefills.last_end:
            self._probe = (latest, latest.last_token, latest.generated)

    def _time_without_tokens(self, grant: Grant, now: float, *, finished: bool) -> None:
        slots, seconds = grant.demand.slots, grant.generation_seconds
        if finished and grant.demand.limit == 0:
            self._prefills.ended(grant, now)
        elif grant is self._alone and seconds and grant.generated > slots:
            self._prefills.ended(grant, now - seconds)
            self._meter.stepped(slots, grant.generated / slots - 1, seconds, now)
        else:
            self._prefills.vanished(grant, now)
