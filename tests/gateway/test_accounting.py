"""What the log and the metrics say of batches, of callers who hang up, and of unknown paths."""

import json
from contextlib import closing

import pytest

from tests.support.fake_engine import chat, gateway_on_fake
from tests.support.gateway import free_port, wait_for
from tests.support.pictures import b64, swatch
from tests.support.real_models import embedding_model, vision_folder
from tests.support.streams import finish, request_lines

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    config = f"""
[backends.vectors]
model = '{embedding_model()}'

[backends.down]
url = "http://127.0.0.1:{free_port()}"
routes = ["/v1/audio/speech"]
"""
    folder = tmp_path_factory.mktemp("fake")
    with gateway_on_fake(folder, model=vision_folder(), config=config) as running:
        yield running


def send_batch(gateway, name, records, attributes=""):
    headers = {"Content-Type": "application/jsonlines", "X-Request-Id": name}
    headers["X-Amzn-SageMaker-Custom-Attributes"] = attributes
    return gateway.send("POST", "/invocations", "\n".join(map(json.dumps, records)), headers)


def line_of(gateway, name):
    return wait_for(lambda: request_lines(gateway).get(name), f"the line of {name}")


def counter(gateway, name, **labels):
    """Return a function that gives the increase since now."""
    name = f"llama_gateway_{name}_total"
    before = gateway.metric(name, **labels)
    return lambda: gateway.metric(name, **labels) - before


def test_each_record_counts_under_its_own_backend_and_outcome(gateway):
    counts = [
        counter(gateway, "requests", backend="main", outcome="ok"),
        counter(gateway, "requests", backend="vectors", outcome="ok"),
        counter(gateway, "requests", outcome="unknown_shape"),
        counter(gateway, "prompt_tokens", backend="main"),
        counter(gateway, "prompt_tokens", backend="vectors"),
    ]
    records = [chat("a"), {"input": ["a", "b", "c"]}, {}, chat("b")]
    assert finish(send_batch(gateway, "mixed", records)).whole
    line = line_of(gateway, "mixed")
    assert (line["records"], line["records_failed"], line["prompt_tokens"]) == (4, 1, 25)
    assert line_of(gateway, "mixed/3")["outcome"] == "unknown_shape"
    assert [each() for each in counts] == [2, 1, 1, 10, 15]


def test_records_that_miss_the_deadline_are_counted(gateway, tmp_path):
    refused = counter(gateway, "refusals", reason="deadline_unreachable")
    late = counter(gateway, "requests", outcome="deadline_exceeded")
    records = [chat("late", gate=str(tmp_path / "never"))] * 20
    assert finish(send_batch(gateway, "late", records, "timeout=0.3")).whole
    assert line_of(gateway, "late")["records_failed"] == refused() + late() == 20
    assert refused() > 0


def test_records_that_have_not_begun_count_as_waiting(gateway, tmp_path):
    cancelled = counter(gateway, "cancellations")
    records = [chat("first"), *[chat("held", gate=str(tmp_path / "never"))] * 299]
    with closing(send_batch(gateway, "long", records)):
        wait_for(lambda: len(gateway.seen("held")) == 2, "the slots to fill")
        assert gateway.metric("llama_gateway_queue_depth", backend="main") == 297
        assert gateway.metric("llama_gateway_queue_depth") == 297
        assert gateway.metric("vllm:num_requests_waiting") == 297
    line = line_of(gateway, "long")
    assert (line["outcome"], line["records"], cancelled()) == ("cancelled", 1, 1)
    assert gateway.metric("llama_gateway_queue_depth") == 0


def test_each_image_counts_once_even_inside_a_record(gateway):
    good = counter(gateway, "requests", outcome="ok", route=CHAT)
    bad = counter(gateway, "requests", status="400")
    body = {"images": [b64(swatch()), 7, b64(swatch())]}
    assert gateway.post("/invocations", body, {"X-Request-Id": "ocr"}).status == 200
    assert finish(send_batch(gateway, "scans", [body, body])).whole
    lines = [line_of(gateway, name) for name in ("ocr", "scans")]
    assert [(each["records"], each["records_failed"]) for each in lines] == [(3, 1), (2, 2)]
    assert (good(), bad()) == (6, 3)


def test_a_backend_that_is_down_breaks_the_transfer_after_every_line(gateway):
    speech = {"url": "/v1/audio/speech", "body": {"input": "a"}}
    answer = finish(send_batch(gateway, "outage", [speech, chat("spared")]))
    failed, spared, last = map(json.loads, answer.raw.splitlines())
    assert (failed["response"]["status_code"], "choices" in spared) == (502, True)
    assert (last["error"]["code"], answer.whole) == ("unreachable", False)
    assert line_of(gateway, "outage")["outcome"] == "unreachable"


@pytest.mark.parametrize(("last", "outcome"), [(b"[DONE]", "ok"), (b'"x"', "cancelled")])
def test_a_caller_who_hangs_up_at_the_last_event_has_not_cancelled(
    gateway, tmp_path, last, outcome
):
    at = {"at": 1} if outcome == "cancelled" else {"at": "end"}
    body = chat(outcome, stream=True, gate=str(tmp_path / "never"), **at)
    with closing(gateway.send("POST", CHAT, body, {"X-Request-Id": outcome})) as connection:
        response = connection.getresponse()
        while last not in response.readline():
            pass
        response.close()
    assert line_of(gateway, outcome)["outcome"] == outcome


def test_an_unknown_path_is_logged_escaped_short_and_without_its_query(gateway):
    gateway.get('/v2/"a=b%0A?key=secret', {"X-Request-Id": "odd"})
    gateway.get("/" + "a" * 999, {"X-Request-Id": "lengthy"})
    assert line_of(gateway, "odd")["path"] == "/v2/%22a%3Db%0A"
    assert len(line_of(gateway, "lengthy")["path"]) == 200


def test_giving_up_in_mid_batch_breaks_the_transfer(tmp_path):
    with gateway_on_fake(tmp_path, env={"LLAMA_GATEWAY_MAX_RESTARTS": "0"}) as gateway:
        records = [chat("held", gate=str(tmp_path / "never"), size=n) for n in range(200)]
        connection = send_batch(gateway, "doomed", records)
        wait_for(lambda: len(gateway.seen("held")) == 2, "the slots to fill")
        gateway.engine().kill()
        answer = finish(connection)
        assert (answer.whole, answer.error["code"]) == (False, "shutting_down")
