"""The real engine is killed at each kind of seam, and the caller sees an unbroken answer."""

import json
import re

import openai
import pytest

from llama_gateway.tools.sagemaker.stream import text_of
from tests.e2e.test_reassembly import ASKED, CALL, REQUIRED, TEMPLATE, TOOLS
from tests.support.cutting_engine import gateway_with_cuts, inside
from tests.support.gateway import running_gateway, wait_for
from tests.support.real_models import chat_model
from tests.support.streams import finish

CHAT, TEXT, NATIVE = "/v1/chat/completions", "/v1/completions", "/completion"
FRANCE = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
COUNT = {"prompt": "1, 2, 3,", "max_tokens": 12}
CITY = {"const": "東京 Parisian"}
SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}


def begun(**message):
    return {"messages": [*FRANCE["messages"], {"role": "assistant", **message}]}


# Each case has a route, a body, and the texts after which the engine is killed.
CASES = {
    "in prefill, and after the role": (CHAT, FRANCE | {"max_tokens": 7}, "", '"role"'),
    "twice in a chat": (CHAT, FRANCE | {"max_tokens": 6}, " capital", " is"),
    "with logprobs": (CHAT, FRANCE | {"max_tokens": 4, "logprobs": True}, " capital"),
    "after the finish reason": (CHAT, FRANCE | {"max_tokens": 2}, '"length"'),
    "before the end marker": (CHAT, FRANCE | {"max_tokens": 2}, '"usage"'),
    "inside a character": (CHAT, FRANCE | SCHEMA | {"max_tokens": 8}, inside("京")),
    "after the last token": (CHAT, FRANCE | {"max_tokens": 4}, " France"),
    "in an answer that the caller began": (CHAT, begun(content="The") | {"max_tokens": 5}, '" of"'),
    "in a stop string": (TEXT, COUNT | {"stop": [", 6"], "logprobs": 1}, '"predicted_n":7,'),
    "in what only looked like one": (NATIVE, COUNT | {"stop": [", 9"]}, '"predicted_n":4,'),
    "in a prompt of token ids": (TEXT, {"prompt": [[33, 28, 216, 34, 28]], "max_tokens": 4}, '"3"'),
    "under the server's limit": (NATIVE, {"prompt": "1, 2, 3,"}, '"5"'),
}


# The model does not reason, so the engine's empty reasoning would not be what it wrote.
NO_REASONING = re.sub(r"{% if message.reasoning_content %}.*?{% endif %}", "", TEMPLATE)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    arguments = ("-c", 512, "-np", 1, "-t", 1, "-n", 24, "--no-warmup")
    arguments += ("--chat-template", NO_REASONING)
    with gateway_with_cuts(tmp_path_factory.mktemp("cuts"), chat_model(), *arguments) as running:
        yield running


def send(gateway, path, body, *cuts):
    gateway.cut(*cuts)
    answer = finish(gateway.send("POST", path, body))
    assert gateway.cuts_left() == []
    return answer


def comparable(value):
    """Leave out what differs between any two runs."""
    if isinstance(value, list):
        return list(map(comparable, value))
    if not isinstance(value, dict):
        return value
    varying = ("id", "created", "cache_n", "prompt_n", "cached_tokens", "tokens_cached", "seed")
    # The rounding of these depends on the size of a batch.
    varying += ("logprob", "top_logprobs", "token_logprobs")
    return {
        name: comparable(each)
        for name, each in value.items()
        if name not in varying and not name.endswith(("_ms", "_second"))
    }


def joined(stream, name):
    deltas = (choice["delta"] for record in stream.records for choice in record["choices"])
    return "".join(delta.get(name) or "" for delta in deltas)


@pytest.mark.parametrize("name", CASES)
def test_a_stream_has_the_events_of_an_unbroken_one(gateway, name):
    path, body, *cuts = CASES[name]
    body = body | {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    unbroken, broken = send(gateway, path, body), send(gateway, path, body, *cuts)
    assert broken.whole and len({record.get("id") for record in broken.records}) == 1
    assert broken.raw.count(b"[DONE]") == unbroken.raw.count(b"[DONE]")
    assert comparable(broken.records) == comparable(unbroken.records)


def test_an_unstreamed_answer_goes_on_from_where_it_was(gateway):
    def generated():
        return gateway.metric("llama_gateway_generation_tokens_total")

    body, before = COUNT | {"temperature": 0}, generated()
    answer = json.loads(send(gateway, TEXT, body, '"6"').raw)
    assert answer["choices"][0]["text"] == " 4, 5, 6, 7,"
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (8, 12)
    assert generated() - before == 12
    # The new engine made only the 4 tokens that were missing.
    wait_for(lambda: gateway.metric("llamacpp:tokens_predicted_total") == 4, "the engine's count")


@pytest.mark.parametrize("chat", [FRANCE, begun(content="The")])
def test_an_unstreamed_chat_keeps_its_start_its_stop_string_and_its_usage(gateway, chat):
    body = chat | {"temperature": 0, "stop": [" France is"]}
    unbroken, broken = send(gateway, CHAT, body), send(gateway, CHAT, body, " capital")
    assert json.loads(broken.raw)["choices"][0]["message"]["content"] == "The capital of"
    assert comparable(json.loads(broken.raw)) == comparable(json.loads(unbroken.raw))


def test_a_request_that_must_start_again_is_given_up_however_far_it_gets(gateway):
    body = COUNT | {"grammar": 'root ::= " 4, 5"', "temperature": 0}
    answer = send(gateway, TEXT, body, *['"4"'] * 5)
    assert (answer.status, answer.error["code"]) == (502, "engine_crashed")
    assert json.loads(send(gateway, TEXT, body).raw)["choices"][0]["text"] == " 4, 5"


def test_a_schema_holds_across_seams_beside_a_character_and_inside_a_word(gateway):
    body = FRANCE | SCHEMA | {"stream": True, "temperature": 0, "max_tokens": 14}
    stream = send(gateway, CHAT, body, "東", '"Paris"')
    assert json.loads(joined(stream, "content")) == CITY["const"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", FRANCE | {"max_tokens": 6}),
        ("/v1/responses", {"input": FRANCE["messages"], "max_output_tokens": 6}),
    ],
)
def test_a_translated_stream_continues(gateway, path, body):
    body = body | {"stream": True, "temperature": 0}
    unbroken, broken = send(gateway, path, body), send(gateway, path, body, " capital")
    assert [each["type"] for each in broken.records] == [each["type"] for each in unbroken.records]
    assert "".join(map(text_of, broken.records)) == "The capital of France is Paris"
    assert broken.whole and broken.raw.count(b'"output_tokens":6') == 1


def test_an_lmi_stream_continues(gateway):
    body = {"inputs": "1, 2, 3,", "parameters": {"max_new_tokens": 9}, "stream": True}
    unbroken, broken = (
        send(gateway, "/invocations", body),
        send(gateway, "/invocations", body, '"5"'),
    )
    assert (broken.raw, broken.whole) == (unbroken.raw, True)
    assert json.loads(broken.raw.splitlines()[-1])["generated_text"] == " 4, 5, 6,"


def test_the_openai_client_sees_one_answer_with_tools_on_offer(gateway):
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0)
    options = FRANCE | {"model": "", "tools": TOOLS, "temperature": 0, "max_tokens": 6}
    expected = client.chat.completions.create(**options).choices[0].message.content
    gateway.cut('"predicted_n":3')
    chunks = list(client.chat.completions.create(**options, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert gateway.cuts_left() == []


ANNOUNCED = [ASKED, {"role": "assistant", "content": "Let me look.", "tool_calls": [CALL]}] * 2
ANNOUNCING = {
    "messages": [*ANNOUNCED, ASKED, {"role": "assistant", "content": "Let me"}],
    "continue_final_message": True,
    "tool_choice": "auto",
}


@pytest.mark.parametrize(("members", "text"), [({}, ""), (ANNOUNCING, " look.")])
def test_a_kill_inside_a_call_gives_the_call_once_and_whole(gateway, members, text):
    stream = send(gateway, CHAT, REQUIRED | members | {"stream": True, "temperature": 0}, "Paris")
    deltas = [choice["delta"] for record in stream.records for choice in record["choices"]]
    calls = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
    assert stream.whole and calls == [CALL["function"]]
    assert joined(stream, "content").rstrip() == text


def test_a_new_turn_after_an_assistants_message_continues_as_a_new_turn(tmp_path):
    body = begun(content="The capital of France") | {"temperature": 0, "max_tokens": 5}
    arguments = ("-c", 256, "-np", 1, "-t", 1, "--no-prefill-assistant", "--no-warmup")
    with gateway_with_cuts(tmp_path, chat_model(), *arguments) as gateway:
        unbroken = send(gateway, CHAT, body | {"stream": True})
        broken = send(gateway, CHAT, body | {"stream": True}, '"predicted_n":2,')
    assert broken.whole and comparable(broken.records) == comparable(unbroken.records)


def test_a_stream_outlasts_sigterm_to_the_engine():
    """An older engine then falls silent without closing the stream, and must not count as stuck."""
    arguments = (chat_model(), "-c", 256, "-np", 1, "-t", 1, "--no-warmup")
    with running_gateway(*arguments) as gateway:
        body = COUNT | {"max_tokens": 40, "ignore_eos": True, "stream": True}
        connection = gateway.send("POST", TEXT, body)
        response, engine = connection.getresponse(), gateway.engine()
        engine.terminate()
        stream = finish(connection, response)
        assert stream.whole and stream.records[-1]["usage"]["completion_tokens"] == 40
        assert gateway.metric("llama_gateway_replays_total") == 1
        assert "without progress" not in gateway.log
