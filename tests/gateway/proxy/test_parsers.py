import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from multidict import CIMultiDict

from llama_gateway.errors import GatewayError
from llama_gateway.proxy import sse
from llama_gateway.proxy.headers import Attributes, custom_attributes, end_to_end
from llama_gateway.proxy.routes import canonical_path
from llama_gateway.proxy.usage import Usage

TRICKY = st.text() | st.sampled_from(
    ['"error"', "\n\n", "\n:", "data: x", 'event: error"usage":{}']
)
NEWLINE = st.sampled_from([b"\n", b"\r\n"])


def event(text, newline=b"\n"):
    return b"data: " + json.dumps({"text": text}, ensure_ascii=False).encode() + newline * 2


@given(st.lists(TRICKY), NEWLINE, st.lists(st.integers(1, 40), min_size=1))
def test_the_framer_gives_back_whole_events_however_they_are_cut(texts, newline, sizes):
    rest, framer, seen = b"".join(event(text, newline) for text in texts), sse.Framer(), []
    while rest:
        size = sizes[len(rest) % len(sizes)]
        whole, rest = framer.feed(rest[:size]), rest[size:]
        seen += sse.split(whole)
    assert seen == [event(text, newline) for text in texts]
    assert [record["text"] for record in sse.records(b"".join(seen))] == texts


@given(st.lists(TRICKY), NEWLINE)
def test_only_comments_are_dropped(texts, newline):
    events = [event(text, newline) for text in texts]
    noisy = b"".join(b":" + newline * 2 + b": note" + newline + each for each in events)
    assert sse.without_comments(noisy) == b"".join(events)


@given(st.lists(TRICKY))
def test_generated_text_is_never_taken_for_an_error(texts):
    before = b"".join(map(event, texts))
    assert sse.find_error(before) == (before, None)
    assert sse.find_error(before + b'data: {"error":{"code":500}}\n\n') == (before, {"code": 500})
    assert sse.find_error(before + b'event: error\ndata: {"code":1}\n\n') == (before, {"code": 1})


@given(TRICKY, st.integers(0, 20_000))
def test_counts_are_found_beside_any_text(text, padding):
    counts = {
        "prompt_tokens": 9,
        "completion_tokens": 4,
        "prompt_tokens_details": {"cached_tokens": 2},
    }
    usage = Usage()
    usage.read_body(json.dumps({"text": text + " " * padding, "usage": counts}).encode())
    assert usage == Usage(9, 2, 4)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", Attributes()),
        ("route=/v1/embeddings", Attributes("/v1/embeddings")),
        ("a=1,route=/x;b=2", Attributes("/x")),
        ('a=1 Route = "/x" timeout=2.5', Attributes("/x", 2.5)),
        ("timeout=30s&route=/x", Attributes("/x", 30)),
        ("timeout=500ms", Attributes(None, 0.5)),
        ("route=blue,reroute=/x,my_timeout=never", Attributes()),
    ],
)
def test_custom_attributes(text, expected):
    assert custom_attributes(text) == expected


@given(
    st.lists(st.sampled_from(["route=", "timeout=", "/", ",", "nan", "-1", "7", "ms"]) | st.text())
)
def test_any_attributes_give_sane_values_or_a_400(parts):
    try:
        found = custom_attributes("".join(parts))
    except GatewayError as error:
        assert error.status == 400
    else:
        assert found.route is None or found.route.startswith("/")
        assert found.timeout is None or found.timeout > 0


@given(st.lists(st.sampled_from(["/", ".", "..", "%2e", "%2F", "%25", "v1", "%ff", "é", "#", "?"])))
def test_a_canonical_path_has_one_spelling(parts):
    path = canonical_path("/" + "".join(parts))
    assert canonical_path(quote(path)) == path
    assert path == "/" or not {"", ".", ".."} & set(path.split("/")[1:])


def test_hop_headers_go_in_any_spelling_and_repeated_ones_stay():
    headers = CIMultiDict([("x-a", "1"), ("X-A", "2"), ("TE", "x"), ("x-CONVERSATION-id", "3")])
    headers.extend([("te", "y"), ("Connection", "X-B, close"), ("x-b", "4")])
    assert list(end_to_end(headers).items()) == [("x-a", "1"), ("X-A", "2")]


def test_tokens_that_arrive_together_are_counted_without_the_ending():
    token = b'data: {"choices":[{"finish_reason":null,"delta":{"content":"a"}}]}\n\n'
    ending = b'data: {"choices":[{"finish_reason":"stop"}]}\n\ndata: {"choices":[]}\n\n'
    assert sse.count_tokens(token) == 1
    assert sse.count_tokens(token * 3 + b":\n\n" + ending + b"data: [DONE]\n\n") == 3
    assert sse.count_tokens(b"data: [DONE]\n\n") == 0
