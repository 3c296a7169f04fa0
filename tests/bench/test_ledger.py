"""The fault run's judge: each way of going wrong gets its fate, and each target can be missed."""

import asyncio
from contextlib import closing
from dataclasses import replace

import orjson
import pytest
from aiohttp import web

from bench.faults import report
from bench.faults.answers import Answer
from bench.faults.clients import Clients
from bench.faults.ledger import HANG, Fate, Fault, Request, fate
from bench.faults.questions import Api, Ending, Question
from bench.faults.storm import Record, Script
from tests.support.sagemaker import local_runtime

QUESTION = Question(Api.CHAT, 31, Ending.LIMIT, stream=True)
TEXT = "31, 32, 33, 34, 35, 36, 37, 38, 39"
UNBROKEN = Answer(TEXT, ("length",), ((70, 34),), 1, 1)


def event(delta=None, finish=None, **members):
    record = {"id": "a", "choices": [{"index": 0, "delta": delta or {}, "finish_reason": finish}]}
    return b"data: %b\n\n" % orjson.dumps(record | members)


def usage(tokens):
    return event(choices=[], usage={"prompt_tokens": 70, "completion_tokens": tokens})


ROLE, START = event({"role": "assistant"}), event({"content": TEXT[:9]})
REST, END = event({"content": TEXT[9:]}), event(finish="length") + usage(34)
REASON = b'{"error":{"message":"No."}}'
ENDINGS = [
    (200, ROLE + START + REST + END, Fate.RIGHT),
    (200, ROLE + START + START + REST + END, Fate.WRONG_TEXT),
    (200, ROLE + START, Fate.WRONG_TEXT),
    (200, ROLE + START + REST + event(finish="stop") + usage(34), Fate.WRONG_FINISH),
    (200, ROLE + START + REST + event(finish="length") + usage(25), Fate.WRONG_USAGE),
    (200, ROLE + START + REST + event(finish="length"), Fate.WRONG_USAGE),
    (200, ROLE + START + ROLE + REST + END, Fate.WRONG_IDENTITY),
    (200, ROLE + START + event({"content": TEXT[9:]}, id="b") + END, Fate.WRONG_IDENTITY),
    (200, ROLE + START + b"data: %b\n\n" % REASON, Fate.CUT),
    (429, REASON, Fate.REFUSED),
    (504, b"<html>", Fate.LOST),
    (502, REASON, Fate.LOST),
]


async def test_fates_through_real_clients(aiohttp_raw_server):
    async def answer(request):
        number = request.headers.get("X-Request-Id")
        status, body, _ = ENDINGS[int(number or request.headers["X-Amzn-SageMaker-Inference-Id"])]
        return web.Response(status=status, body=body, content_type="text/event-stream")

    def fates(client):
        requests = [Request(str(n), client, QUESTION, UNBROKEN) for n in range(len(ENDINGS))]
        for request in requests:
            clients.ask(request)
        return [fate(request) for request in requests]

    url = str((await aiohttp_raw_server(answer)).make_url("")).rstrip("/")
    with local_runtime(url) as runtime, closing(Clients(url, runtime)) as clients:
        for client in ("openai", "boto3"):
            assert await asyncio.to_thread(fates, client) == [each[2] for each in ENDINGS]


RIGHT = Request("a", "openai", QUESTION, UNBROKEN, started=0, ended=1, answer=UNBROKEN)
REFUSED = replace(RIGHT, answer=None, error="429", status=429, reason="No.")


@pytest.mark.parametrize(
    ("change", "overload", "complaint"),
    [
        ({}, None, None),
        ({"requests": [REFUSED]}, 2, None),
        ({"requests": [REFUSED]}, None, Fate.REFUSED),
        ({}, 2, "nothing was refused"),
        ({"requests": [replace(RIGHT, ended=None)]}, None, Fate.HUNG),
        ({"requests": [replace(RIGHT, ended=HANG)]}, None, Fate.HUNG),
        ({"log": []}, None, "0 log lines"),
        ({"log": [{"id": "a"}] * 2}, None, "2 log lines"),
        ({"faults": []}, None, "did not recover"),
        ({"faults": [Fault("kill", 0, 1, streams=0)]}, None, "under a stream"),
        ({"megabytes": [50, 60]}, None, "memory"),
        ({"descriptors": [20, 21]}, None, "descriptors"),
        ({"exit_status": 1}, None, "SIGTERM"),
        ({"engine_outlived": True}, None, "outlived"),
    ],
)
def test_every_target_can_be_missed(change, overload, complaint):
    clean = {
        "requests": [RIGHT],
        "faults": [Fault("kill", 0, 1, streams=1)],
        "megabytes": [50, 50.5],
        "descriptors": [20, 20],
        "exit_status": 0,
        "log": [{"id": "a"}],
    }
    misses = report.misses(Record(**clean | change), Script(1, 0, 1, overload, 1, 1))
    assert [complaint in miss for miss in misses] == ([True] if complaint else [])
