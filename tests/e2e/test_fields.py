"""Schemas and other servers' fields, on the real engine."""

import json
import re

import jsonschema
import pytest

from tests.support.gateway import running_gateway
from tests.support.real_models import chat_model

COUNT = {"prompt": "1, 2, 3,", "max_tokens": 6, "temperature": 0}
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 60, "temperature": 0}
ENGINE = ("--threads", 1, "--ctx-size", 512, "--parallel", 1)
DIGITS = {"type": "string", "pattern": r"^\d{2}-\w\.$"}
SKIPPED = {
    "type": "object",
    "$defs": {"Whole": {"type": "integer"}},
    "properties": {
        "a": DIGITS,
        "b": {"$ref": "#/$defs/Whole", "exclusiveMinimum": 40, "maximum": 43, "multipleOf": 7},
        "c": {"allOf": [{"type": "string"}, {"format": "ipv4"}]},
        "d": False,
    },
    "required": ["a", "b", "c"],
}


@pytest.fixture(scope="module")
def gateway():
    with running_gateway(chat_model(), *ENGINE) as running:
        yield running


def text_of(gateway, body):
    answer = gateway.post("/invocations", body)
    assert answer.status == 200, answer.body
    if "inputs" in body:
        return answer.json()["generated_text"]
    choice = answer.json()["choices"][0]
    return choice["text"] if "prompt" in body else choice["message"]["content"]


def test_constraints_that_the_engine_would_skip_hold(gateway):
    body = HI | {"response_format": {"type": "json_schema", "schema": SKIPPED}}
    value = json.loads(text_of(gateway, body))
    jsonschema.validate(value, SKIPPED, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        (
            COUNT | {"max_tokens": 9, "response_format": {"type": "json_object", "schema": DIGITS}},
            r'"\d\d-\w\."\s*',
        ),
        (HI | {"max_tokens": 8, "response_format": {"type": "json_object"}}, r"(?s)\s*[{`].*"),
        (HI | {"guided_choice": ['né "x"', "né y"]}, 'né ("x"|y)'),
        (
            {"inputs": "Hi", "parameters": {"grammar": {"type": "regex", "value": r"\d{2}(px|)!"}}},
            r"\d\d(px)?!",
        ),
    ],
)
def test_other_spellings_are_enforced(gateway, body, pattern):
    assert re.fullmatch(pattern, text_of(gateway, body))


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_breaks_a_bound_is_an_error(gateway, stream):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    body = HI | {"json_schema": schema | {"uniqueItems": True}, "stream": stream}
    connection = gateway.send("POST", "/v1/chat/completions", body)
    response = connection.getresponse()
    assert response.status == (200 if stream else 400)
    assert b"uniqueItems" in next(line for line in response if b"schema_not_met" in line)
    connection.close()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("least", "is_met"), [(1, True), (2, False)])
def test_an_answer_below_min_tokens_is_an_error(gateway, stream, least, is_met):
    body = HI | {"grammar": 'root ::= "a"', "min_tokens": least, "stream": stream}
    connection = gateway.send("POST", "/v1/chat/completions", body)
    assert all(b"min_tokens" not in line for line in connection.getresponse()) == is_met
    connection.close()


def test_fields_that_need_the_tokenizer(gateway):
    five = gateway.post("/tokenize", {"content": "5"}).json()["tokens"]
    assert text_of(gateway, COUNT | {"stop_token_ids": five}) == " 4, "
    long = "word " * 600 + COUNT["prompt"]
    cut = gateway.post("/v1/completions", COUNT | {"prompt": long, "truncate_prompt_tokens": 8})
    assert cut.json()["usage"]["prompt_tokens"] == 8
    parameters = {"truncate": 8, "max_new_tokens": 6, "stop": [""]}
    assert text_of(gateway, {"inputs": long, "parameters": parameters}) == " 4, 5,"


@pytest.mark.parametrize(
    "fields", [{"lora": [{"id": 0, "scale": 1}]}, {"logit_bias": {"99999": 5}}]
)
def test_ids_that_the_model_lacks_are_refused(gateway, fields):
    assert gateway.post("/invocations", HI | fields).json()["error"]["param"] in fields


def test_each_prompt_has_its_own_log_probabilities(gateway):
    body = {"prompt": ["1,", "a,"], "max_tokens": 1, "logprobs": 0}
    choices = gateway.post("/v1/completions", body).json()["choices"]
    assert [each["logprobs"]["text_offset"] for each in choices] == [[0], [0]]


def test_a_special_token_stops_a_chat_or_is_refused(gateway):
    start, end = gateway.post("/tokenize", {"content": "<|im_start|><|im_end|>"}).json()["tokens"]
    forced = {"max_tokens": 3, "logit_bias": {str(end): 100}, "stop_token_ids": [end]}
    assert text_of(gateway, HI | forced) == ""
    refused = gateway.post("/invocations", HI | {"stop_token_ids": [end, start]})
    assert (refused.status, refused.json()["error"]["param"]) == (400, "stop_token_ids")
    forced = {"logit_bias": {str(start): 100}, "stop_token_ids": [start]}
    assert gateway.post("/invocations", COUNT | forced).json()["usage"]["completion_tokens"] == 1


def test_a_grammar_is_enforced_or_refused(gateway):
    assert text_of(gateway, HI | {"grammar": r'root ::= [\-] "a" | <|im_start|> "b"'}) in (
        "-a",
        "b",
    )
    for grammar in ('root ::= ("a"', "root ::= <no-such-token>"):
        assert gateway.post("/invocations", HI | {"grammar": grammar}).status == 400


def test_the_engines_lines_quote_no_caller(gateway):
    gateway.post("/invocations", HI | {"messages": [{"role": "user", "tool_calls": ["Secret"]}]})
    gateway.post("/invocations", HI | {"reasoning_format": "Secret\nSecret"})
    gateway.wait_log("Unknown reasoning format [...]")
    assert "Secret" not in gateway.log


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_has_openais_code(gateway, stream):
    body = {"messages": [{"role": "user", "content": "a " * 600}], "stream": stream}
    error = gateway.post("/v1/chat/completions", body).json()["error"]
    assert (error["code"], error["n_ctx"]) == ("context_length_exceeded", 512)
    assert "the slots divide" in error["message"]


@pytest.mark.parametrize(
    ("path", "nearest"),
    [
        ("/api/chat", "/v1/chat/completions"),
        ("/v2/rerank", "/v1/rerank"),
        ("/v1/batches", "/invocations"),
        ("/v1/v1/messages", "/v1/messages"),
    ],
)
def test_an_unknown_path_names_the_nearest_one(gateway, path, nearest):
    error = gateway.post(path, HI).json()["error"]
    assert error["code"] == "not_found" and f" {nearest}" in error["message"]


def test_messages_has_anthropics_errors_and_names_a_full_context(gateway):
    def ask(words):
        body = {"messages": [{"role": "user", "content": "a " * words}], "ignore_eos": True}
        return gateway.post("/v1/messages", body)

    assert ask(475).json()["stop_reason"] == "model_context_window_exceeded"
    assert ask(600).json()["error"]["message"].startswith("prompt is too long: 631 tokens > 511")
    for answer in (ask(600), gateway.post("/v1/messages", b"{")):
        body = answer.json()
        assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
        assert body["request_id"] == answer.headers["X-Request-Id"]
