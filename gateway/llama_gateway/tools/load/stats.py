"""Percentiles, spreads and the summary of a run."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from llama_gateway.tools.load.result import Result


def percentile(values: Iterable[float], percent: float) -> float:
    """By nearest rank, so that the figure is one that was measured."""
    ordered = sorted(values)
    return ordered[max(0, math.ceil(len(ordered) * percent / 100) - 1)]


def spread(values: Iterable[float]) -> tuple[float, float]:
    """A 95% confidence interval for the median, from ranks. Up to 8 values it is their range."""
    ordered = sorted(values)
    count = len(ordered)
    skipped, tail = 0, 1
    while 40 * (tail := tail + math.comb(count, skipped + 1)) <= 2**count:
        skipped += 1
    return ordered[skipped], ordered[-1 - skipped]


def latencies(results: Sequence[Result]) -> dict[str, list[float]]:
    """Milliseconds, of whole answers only. Tokens are timed only in streams."""
    answers = [each for each in results if each.ok]
    seconds = {
        "whole answer": [each.seconds for each in answers],
        "first token": [each.first_token for each in answers if each.first_token is not None],
        "between tokens": [b - a for each in answers for a, b in pairwise(each.token_times)],
    }
    return {name: [1000 * each for each in values] for name, values in seconds.items() if values}


@dataclass(frozen=True)
class Summary:
    requests: int
    answers: int
    in_time: int
    errors: dict[str, int]
    seconds: float
    answers_per_second: float
    tokens_per_second: float
    generated_tokens: int
    prompt_tokens: int
    cached_tokens: int
    milliseconds: dict[str, dict[str, float]]


def summarize(results: Sequence[Result], deadline: float = math.inf) -> Summary:
    """Only whole answers count as work done. A stream is in time when its first token is."""
    answers = [each for each in results if each.ok]
    seconds = max(each.ended for each in results) - min(each.started for each in results)
    tokens = sum(each.tokens for each in answers)
    return Summary(
        requests=len(results),
        answers=len(answers),
        in_time=sum((each.first_token or each.seconds) <= deadline for each in answers),
        errors=dict(Counter(each.error for each in results if each.error)),
        seconds=seconds,
        answers_per_second=len(answers) / seconds,
        tokens_per_second=tokens / seconds,
        generated_tokens=tokens,
        prompt_tokens=sum(each.prompt_tokens for each in answers),
        cached_tokens=sum(each.cached_tokens for each in answers),
        milliseconds={
            name: {f"p{percent}": percentile(values, percent) for percent in (50, 90, 99, 100)}
            for name, values in latencies(results).items()
        },
    )
