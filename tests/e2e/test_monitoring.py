"""Traces and the `status` command, with the real engine and a collector on loopback."""

import json
import os
import subprocess
import time

import pytest

from tests.support.collector import running_collector
from tests.support.gateway import COMMAND, clean_environ, free_port, running_gateway, wait_for
from tests.support.real_models import chat_model
from tests.support.sagemaker import DUMMY_AWS, local_runtime
from tests.support.streams import request_lines

CHAT = "/v1/chat/completions"
ALIAS = "[bold]smol[/nope]"  # This is markup to rich.
PARENT = "b7ad6b7169203331"
ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
BODY = {
    "messages": [{"role": "user", "content": "My secret is zebra."}],
    "max_tokens": 4,
    "ignore_eos": True,
    "temperature": 0,
}


@pytest.fixture(scope="module")
def collector():
    with running_collector() as running:
        yield running


@pytest.fixture(scope="module")
def gateway(collector):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_EXPORTER_OTLP_HEADERS": "x-token=abc",
        "OTEL_RESOURCE_ATTRIBUTES": "team=search",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    arguments = ("--threads", 1, "--ctx-size", 512, "--parallel", 1, "--alias", ALIAS)
    with running_gateway(chat_model(), *arguments, env=env) as running:
        yield running


def traceparent(sampled=True):
    trace = os.urandom(16).hex()
    return trace, f"00-{trace}-{PARENT}-0{int(sampled)}"


def root_of(collector, trace):
    """A request's own span ends last, so the others have arrived by then."""

    def find():
        return [each for each in collector.spans if (each.trace, each.parent) == (trace, PARENT)]

    return wait_for(find, "the trace")[0]


def children(collector, span):
    return sorted(
        (each for each in collector.spans if each.parent == span.id), key=lambda s: s.start
    )


def status(*arguments):
    command = [COMMAND, "status", *arguments]
    return subprocess.run(command, env=clean_environ(**DUMMY_AWS), capture_output=True, text=True)


@pytest.mark.parametrize("more", [{}, {"stream": True}, {"logprobs": True}], ids=str)
def test_a_request_is_a_span_under_its_caller_with_three_phases(gateway, collector, more):
    (trace, header), before = traceparent(), time.time()
    answer = gateway.post(CHAT, BODY | more, {"traceparent": header})
    root = root_of(collector, trace)
    queue, prefill, decode = phases = children(collector, root)
    assert [each.name for each in phases] == ["queue", "prefill", "decode"]
    assert before - 0.01 < root.start <= queue.start <= queue.end == prefill.start
    assert prefill.start < prefill.end == decode.start < decode.end <= root.end + 0.05
    line = wait_for(lambda: request_lines(gateway).get(answer.headers["X-Request-Id"]), "its line")
    assert (root.name, root.is_error, line["trace_id"]) == (f"POST {CHAT}", False, trace)
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "llama.cpp",
        "gen_ai.response.model": ALIAS,
        "gen_ai.request.max_tokens": 4,
        "gen_ai.request.temperature": 0,
        "gen_ai.usage.input_tokens": line["prompt_tokens"],
        "gen_ai.usage.output_tokens": 4,
        "http.response.status_code": 200,
    }
    assert {name: root.attributes.get(name) for name in expected} == expected
    assert (root.resource["service.name"], root.resource["team"]) == ("llama-gateway", "search")
    assert collector.headers["x-token"] == "abc"
    assert b"zebra" not in collector.bodies


def test_a_batch_through_sagemaker_has_a_span_for_each_record(gateway, collector):
    trace, header = traceparent()
    headers = {ATTRIBUTES: f"timeout=200,traceparent={header}", "Content-Type": "application/jsonl"}
    gateway.post("/invocations", json.dumps(BODY) + "\n{}", headers)
    root = root_of(collector, trace)
    good, bad = children(collector, root)
    assert [each.name for each in children(collector, good)] == ["queue", "prefill", "decode"]
    assert good.attributes["gen_ai.usage.output_tokens"] == 4
    assert "gen_ai.usage.output_tokens" not in root.attributes
    assert bad.attributes["error.type"] == "unknown_shape"


def test_probes_and_unsampled_requests_leave_no_span_and_odd_input_does_no_harm(gateway, collector):
    (unsampled, off), (probe, on), (last, header) = traceparent(False), traceparent(), traceparent()
    gateway.post("/tokenize", {"content": "a"}, {"traceparent": off})
    gateway.get("/ping", {"traceparent": on})
    assert gateway.post("/tokenize", {"content": "a"}, {"traceparent": "00-nonsense"}).status == 200
    odd = BODY | {"seed": 2**64 - 1, "top_p": "zebra", "max_tokens": 1}
    assert gateway.post(CHAT, odd, {"traceparent": header}).status < 500
    root_of(collector, last)
    assert not {unsampled, probe} & {each.trace for each in collector.spans}
    assert b"zebra" not in collector.bodies


def test_an_engine_is_restarted_while_the_exporter_runs(gateway, collector):
    gateway.engine().kill()
    trace, header = traceparent()
    assert gateway.post(CHAT, BODY, {"traceparent": header}).status == 200
    assert root_of(collector, trace).attributes["gen_ai.usage.output_tokens"] == 4


def test_the_command_shows_the_same_for_a_url_and_a_sagemaker_endpoint(gateway):
    gateway.post(CHAT, BODY, {"X-Request-Id": "mine"})
    direct = status(f"{gateway.url}/status", "--request", "mine")
    with local_runtime(gateway.url) as url:
        through = status("--endpoint", "any", "--endpoint-url", url, "--request", "mine")
    for result in (direct, through):
        assert result.returncode == 0, result.stderr
        assert "It is idle, with 1 slot free." in result.stdout.splitlines()[0]
        assert f"main {ALIAS}" in result.stdout
        assert result.stdout.splitlines()[-1].startswith(f"Request mine to {CHAT} took")
    assert direct.stdout.splitlines()[-4:] == through.stdout.splitlines()[-4:]


def test_the_command_says_what_is_wrong_with_an_address(gateway):
    for url, words in (
        (f"127.0.0.1:{free_port()}", "Nothing answers"),
        (f"{gateway.url}/elsewhere", "There is no status at"),
    ):
        result = status(url)
        assert (result.returncode, words in result.stderr) == (1, True), result.stderr
