from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_gateway.tools.load.result import Result
from llama_gateway.tools.load.stats import percentile, spread, summarize


@pytest.mark.parametrize(("percent", "expected"), [(0, 1), (50, 50), (99, 99), (100, 100)])
def test_percentiles_go_by_nearest_rank(percent, expected):
    assert percentile(range(100, 0, -1), percent) == expected


@pytest.mark.parametrize(
    ("count", "ranks"), [(1, (1, 1)), (3, (1, 3)), (8, (1, 8)), (9, (2, 8)), (100, (40, 61))]
)
def test_spread_has_the_ranks_of_the_sign_test(count, ranks):
    assert spread(range(1, count + 1)) == ranks


@given(st.lists(st.integers(-1000, 1000), min_size=1))
def test_spread_holds_the_median(values):
    low, high = spread(values)
    assert low <= median(values) <= high


def test_only_whole_answers_count_and_a_stream_is_due_at_its_first_token():
    summary = summarize(
        [
            Result(started=0, ended=10, token_times=[1, 1.5, 10]),
            Result(started=0, ended=3, counted_tokens=7),
            Result(started=1, ended=2, counted_tokens=10),
            Result(started=0, ended=1, token_times=[0.5], error="error event"),
        ],
        deadline=2,
    )
    assert (summary.requests, summary.answers, summary.in_time) == (4, 3, 2)
    assert summary.errors == {"error event": 1}
    assert summary.tokens_per_second == 2
    assert summary.milliseconds["first token"]["p50"] == 1000
    assert summary.milliseconds["between tokens"]["p100"] == 8500
