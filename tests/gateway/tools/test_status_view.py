from collections import Counter

import pytest
from rich.console import Console

from llama_gateway.tools.status.view import render


def printed(load):
    request = {
        "id": "abc",
        "time": 0,
        "route": "/v1/chat/completions",
        "seconds": 9 + load,
        "phases": {"load": load, "queue": 2, "prefill": 3, "decode": 4},
        "outcome": "ok",
        "result": "ok",
        "explanation": "",
    }
    status = {
        "state": "healthy",
        "summary": "",
        "problems": [],
        "version": "1",
        "uptime_seconds": 1,
        "models": [],
        "last_minute": Counter(ok=1),
        "requests": {"latest": [request]},
    }
    console = Console(width=80, record=True)
    console.print(*render(status, "latest", 80))
    return " ".join(console.export_text().split())


@pytest.mark.parametrize(
    ("load", "titles", "row"),
    [
        (0, "Id Queue Prefill Decode Total", "abc 2.0 s 3.0 s 4.0 s 9.0 s"),
        (1, "Id Load Queue Prefill Decode Total", "abc 1.0 s 2.0 s 3.0 s 4.0 s 10.0 s"),
    ],
)
def test_the_wait_for_a_model_to_load_has_a_column_of_its_own(load, titles, row):
    text = printed(load)
    assert titles in text
    assert row in text
