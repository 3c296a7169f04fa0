import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_gateway import limits
from llama_gateway.api.body import documents, lines, text
from llama_gateway.errors import GatewayError

AWKWARD = st.text('"\\[]{},: \n\u2028éa')
VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | AWKWARD,
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(AWKWARD, inner, min_size=1),
    max_leaves=20,
)
FIELDS = st.dictionaries(AWKWARD, AWKWARD, min_size=1, max_size=2)
RECORDS = st.lists(FIELDS | st.fixed_dictionaries({"nested": FIELDS}), min_size=1, max_size=4)


def count_inside(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return sum(1 + count_inside(each) for each in inner)


@given(VALUES, st.integers(1, 9))
def test_values_are_counted_exactly_wherever_a_slice_ends(value, size):
    body, count = json.dumps([value]).encode(), count_inside([value])
    with patch.object(text, "SLICE", size):
        with patch.object(limits, "JSON_VALUES", count):
            assert documents.parse(body)[0] == [value]
        with patch.object(limits, "JSON_VALUES", count - 1), pytest.raises(GatewayError) as caught:
            documents.parse(body)
    assert (caught.value.status, caught.value.code) == (413, "too_many_values")


@pytest.mark.parametrize("depth", [limits.JSON_DEPTH + 1, 100_000])
def test_depth_is_limited(depth):
    assert documents.parse(b"[" * limits.JSON_DEPTH + b"1" + b"]" * limits.JSON_DEPTH)[0]
    with pytest.raises(GatewayError, match="128 levels"):
        documents.parse(b"[" * depth + b"1" + b"]" * depth)


def test_the_weight_is_that_of_the_parsed_values():
    body = b"[" + b"[]," * 1000 + b"[]]"
    assert documents.parse(body)[1] > 10 * len(body)


@pytest.mark.parametrize(
    ("body", "hint"),
    [
        (b"", "is empty"),
        (b" \r\n", "is empty"),
        (b"What is the capital of France?", "plain text"),
        (b"{'prompt': 'hi'}", "json.dumps"),
        (b"b'{}'", "json.dumps"),
        (b'{"stream": True}', "true, false and null"),
        (b'{"seed": NaN}', "no NaN"),
        ("{“prompt”: 1}".encode(), "typographic"),
        ('{"a":\xa01}'.encode(), "no-break space"),
        (b'{"a": 1, // one\n}', "comments"),
        (b'{"a": [1, 2,]}', "comma"),
        (b'{"a": 1,\n}', "comma"),
        (b'{"a": "one\ntwo"}', "line break"),
        (b'{"a": "C:\\dir"}', "backslash"),
        (b'{"a": "C:\\users"}', "backslash"),
        (b'{"a": "\\ud83d"}', "middle of a character"),
        (b"```json\n{}\n```", "Markdown"),
        (b"{prompt:hi}", "shell"),
        (b'{"a": [1', "ends early"),
        ('{"a": "é"}'.encode("cp1252"), "charset=windows-1252"),
        (b"\x89PNG\r\n\x1a\n", "PNG"),
    ],
)
def test_text_that_is_not_json_gets_a_hint(body, hint):
    with pytest.raises(GatewayError) as caught:
        documents.parse(body)
    assert caught.value.status == 400
    assert hint in caught.value.message


@given(st.binary() | st.text('{}[]",:\\u0 a').map(str.encode))
def test_any_bytes_parse_as_they_do_elsewhere_or_are_a_400(body):
    try:
        value, _ = documents.parse(body)
    except GatewayError as error:
        assert error.status == 400
    else:
        assert value == json.loads(body)


@pytest.mark.parametrize(
    ("body", "hides"),
    [
        (b'{"url": "http:", "url": "b"}', True),
        (b'{"url": "\\u0068ttp:", "\\u0075rl": "b"}', True),
        (b'{"url": "http:", "other": "a:b"}', False),
    ],
)
def test_a_url_under_a_repeated_key_is_noticed(body, hides):
    assert documents.may_hide_url(body, json.loads(body)) is hides


@given(
    RECORDS,
    st.sampled_from(["\n", "\r\n", "\r", "\n\n \n", "\r\n\ufeff"]),
    st.booleans(),
)
def test_records_survive_every_line_ending(records, ending, final):
    body = ending.join(json.dumps(each, ensure_ascii=False) for each in records) + ending * final
    assert [json.loads(line) for line in lines.split(body.encode())] == records


@given(RECORDS)
def test_indented_records_are_found(records):
    body = "\n".join(json.dumps(each, indent=2) for each in records).encode()
    assert [json.loads(line) for line in lines.split(body)] == records


def test_broken_json_is_not_mistaken_for_records():
    assert not lines.holds_records(b'{"messages": [\n{"role": "user", "content": "a"}\n]')
    assert lines.holds_records(b'{"input": oops}\n{"input": "a"}')


def test_records_are_limited(monkeypatch):
    monkeypatch.setattr(limits, "RECORDS", 2)
    lines.check_count(b"{}\n\n{}\n")
    with pytest.raises(GatewayError, match="more than 2 records"):
        lines.check_count(b"{}\n{}\n{}")
