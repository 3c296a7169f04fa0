"""Turns and slots, on the real engine."""

import json
from contextlib import ExitStack, closing

import pytest

from tests.support.gateway import running_gateway, wait_for
from tests.support.real_models import chat_model

ENDLESS = {"prompt": "Count:", "n_predict": 400, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def gateway():
    flags = ("--threads", 1, "--parallel", 3, "--ctx-size", 1536, "--api-key", "key-ann,key-bob")
    with running_gateway(chat_model(), *flags) as running:
        yield running


def send(gateway, stack, body, key="key-ann"):
    connection = gateway.send("POST", "/completion", body, {"X-Api-Key": key})
    return stack.enter_context(closing(connection))


def gauge(gateway, name):
    page = gateway.get("/metrics", {"X-Api-Key": "key-ann"}).body.decode()
    assert "key-ann" not in page
    return sum(float(line.split()[-1]) for line in page.splitlines() if line.startswith(name))


@pytest.mark.parametrize("unplaceable", [{"n_cmpl": 2}, {"prompt": ["A", "B"]}, {"id_slot": 0}])
def test_nobody_waits_for_a_slot_that_an_unplaced_request_took(gateway, unplaceable):
    with ExitStack() as stack:
        send(gateway, stack, ENDLESS | unplaceable).getresponse().readline()
        for _ in range(2):
            answer = send(gateway, stack, {"prompt": "Hi", "n_predict": 1}).getresponse()
            assert json.load(answer)["tokens_predicted"] == 1
        slots = gateway.get("/slots", {"X-Api-Key": "key-ann"}).json()
        assert any(slot["is_processing"] for slot in slots)


def test_a_second_key_does_not_wait_behind_the_first(gateway):
    with ExitStack() as stack:
        wait_for(lambda: not gauge(gateway, "llama_gateway_requests_running"), "an idle engine")
        running = [send(gateway, stack, ENDLESS | {"user": str(n)}) for n in range(3)]
        wait_for(lambda: gauge(gateway, "llama_gateway_requests_running") == 3, "busy slots")
        for number in range(10):
            send(gateway, stack, ENDLESS | {"user": str(number)})
        wait_for(lambda: gauge(gateway, "llama_gateway_queue_depth") == 10, "a line")
        bob = send(gateway, stack, {"prompt": "Hi", "n_predict": 1}, "key-bob")
        wait_for(lambda: gauge(gateway, "llama_gateway_queue_depth") == 11, "the second caller")
        for each in running[:2]:
            each.close()
        assert bob.getresponse().status == 200
        assert gauge(gateway, "llama_gateway_queue_depth") >= 8
    assert "key-bob" not in gateway.log
