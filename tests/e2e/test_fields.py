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
