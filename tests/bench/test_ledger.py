"""Each way that an answer can end, from real sockets through the client to its fate."""

import asyncio

import pytest
from aiohttp import web

from bench.faults import report
from bench.faults.ledger import HANG, Fate, Fault, Request, fate
from bench.faults.storm import Record, Script
from llama_gateway.tools.load.client import connect
from llama_gateway.tools.load.result import GAVE_UP, Result

TOKEN = b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n'
END = b'data: {"choices":[],"timings":{"predicted_n":2}}\n\ndata: [DONE]\n\n'
ERROR = b'data: {"error":{"code":"engine_crashed"}}\n\n'
CRASHED = b'{"error":{"code":"engine_crashed"}}'
ALWAYS = Fault("kill", 0, float("inf"))
EARLIER = Fault("kill", -2, -1)


@pytest.mark.parametrize(
    ("stream", "status", "body", "then", "faults", "expected"),
    [
        (True, 200, TOKEN * 2 + END, "end", [], Fate.ANSWERED),
        (True, 200, TOKEN * 3 + END, "end", [], Fate.LOOKS_WHOLE),
        (True, 200, TOKEN + b"data: [DONE]\n\n", "end", [], Fate.LOOKS_WHOLE),
        (True, 200, TOKEN, "end", [], Fate.LOOKS_WHOLE),
        (True, 200, TOKEN, "drop", [], Fate.CUT),
        (True, 200, TOKEN + ERROR, "drop", [], Fate.CUT_WITH_ERROR),
        (True, 200, TOKEN, "wait", [], Fate.LEFT),
        (False, 200, b'{"usage":{"completion_tokens":2}}', "end", [], Fate.ANSWERED),
        (False, 200, b'{"usage":{"completion_tokens":1}}', "end", [], Fate.LOOKS_WHOLE),
        (False, 502, b"<html>", "end", [ALWAYS] * 2, Fate.LOST),
        (False, 502, CRASHED, "end", [EARLIER, ALWAYS], Fate.LOST),
        (True, 502, CRASHED, "end", [ALWAYS] * 2, Fate.TWO_CRASHES),
    ],
)
async def test_fates(aiohttp_raw_server, stream, status, body, then, faults, expected):
    async def answer(request):
        response = web.StreamResponse(status=status)
        await response.prepare(request)
        await response.write(body)
        if then == "drop":
            request.transport.close()
        elif then == "wait":
            await asyncio.Event().wait()
        return response

    patience = 0.05 if then == "wait" else HANG
    async with connect(str((await aiohttp_raw_server(answer)).make_url("/"))) as client:
        result = await client.send({"stream": stream}, patience)
    assert fate(Request("a", stream, 2, patience, result), faults) is expected


@pytest.mark.parametrize(("seconds", "expected"), [(1, Fate.LOST), (26, Fate.DRAIN_ENDED)])
def test_shutting_down_is_an_excuse_only_after_the_whole_drain(seconds, expected):
    result = Result(0, seconds, 503, "HTTP 503", "shutting_down")
    assert fate(Request("a", False, 2, HANG, result), []) is expected


def test_a_patient_caller_that_gives_up_has_hung():
    assert fate(Request("a", False, 2, HANG, Result(error=GAVE_UP)), []) is Fate.HUNG


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({}, None),
        ({"log": []}, "0 log lines"),
        ({"log": [{"id": "a"}] * 2}, "2 log lines"),
        ({"faults": []}, "did not recover"),
        ({"megabytes": [50, 60]}, "memory"),
        ({"descriptors": [20, 21]}, "descriptors"),
        ({"exit_status": 1}, "SIGTERM"),
        ({"engine_outlived": True}, "outlived"),
        ({"requests": [Request("a", False, 2, HANG, Result(error="HTTP 503"))]}, Fate.LOST),
    ],
)
def test_every_target_can_be_missed(change, complaint):
    clean = {
        "requests": [Request("a", False, 2, HANG, Result(counted_tokens=2))],
        "faults": [ALWAYS],
        "megabytes": [50, 50.5],
        "descriptors": [20, 20],
        "exit_status": 0,
        "log": [{"id": "a"}],
    }
    misses = report.misses(Record(**clean | change), Script(10, 1, 0, 1, 1, 1))
    assert [complaint in miss for miss in misses] == ([True] if complaint else [])
