"""What one run of the traffic showed, and how good that is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from llama_gateway.tools.load.result import Result
from llama_gateway.tools.load.stats import latencies, percentile, summarize

PERCENTILE = 95


@dataclass(frozen=True)
class Sample:
    """Times are in seconds. Without a stream, the first token comes with the whole answer."""

    callers: int
    rate: float = 0  # answers a second
    tokens: int = 0  # generated
    first_token: float = 0
    gap: float = 0
    overtaken: bool = False  # It was stopped once it could not win, and `rate` is an upper bound.
    failure: str | None = None


@dataclass(frozen=True)
class Pair:
    """The same requests, on the best settings so far and on a change to them."""

    incumbent: Sample
    challenger: Sample
    interleaved: bool  # They took turns many times, so the machine's drift hit both alike.


@dataclass(frozen=True)
class Goals:
    first_token: float = math.inf
    gap: float = math.inf

    def __bool__(self) -> bool:
        return min(self.first_token, self.gap) < math.inf

    def met(self, sample: Sample) -> bool:
        return not sample.failure and self.penalty(sample) == 1

    def penalty(self, sample: Sample) -> float:
        """What a missed goal divides the rate by. It is squared, so that latency comes first."""
        return max(1, sample.first_token / self.first_token, sample.gap / self.gap) ** 2

    def gain(self, pair: Pair) -> float:
        """The logarithm of how many times better the challenger did."""
        old, new = pair.incumbent, pair.challenger
        # Other settings can change an answer's length, and a shorter answer is no gain.
        work = min(1, new.tokens / old.tokens) if old.tokens and new.tokens else 1
        return math.log(work * new.rate / self.penalty(new) / (old.rate / self.penalty(old)))


def sample_of(results: Sequence[Result], callers: int) -> Sample:
    if failed := next((each for each in results if not each.ok), None):
        return Sample(callers, failure=f"a request failed with {failed.error}. {failed.message}")
    summary = summarize(results)
    first_token = percentile((each.first_token or each.seconds for each in results), PERCENTILE)
    gap = percentile(latencies(results).get("between tokens", [0]), PERCENTILE) / 1000
    rate = summary.answers_per_second
    return Sample(callers, rate, summary.generated_tokens, first_token, gap)


def typical(samples: Sequence[Sample]) -> Sample:
    """The median of each figure."""
    return Sample(
        samples[0].callers,
        rate=median(each.rate for each in samples),
        first_token=median(each.first_token for each in samples),
        gap=median(each.gap for each in samples),
    )
