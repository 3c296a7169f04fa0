"""What Responses and Messages requests become, and what becomes of chat's events."""

import asyncio
import base64
import json
import re
import time
from contextlib import aclosing

import pydantic
import pytest
from anthropic.types import RawMessageStreamEvent, message_create_params
from anthropic.types.beta import message_create_params as beta_params
from hypothesis import given, settings
from hypothesis import strategies as st
from multidict import CIMultiDict
from openai.types.responses import (
    ResponseStreamEvent,
    input_token_count_params,
    response_create_params,
)

from llama_gateway.api import anthropic
from llama_gateway.api.anthropic.request import FIELDS as MESSAGES_FIELDS
from llama_gateway.api.openai import responses
from llama_gateway.api.openai.responses.request import FIELDS as RESPONSES_FIELDS
from llama_gateway.api.translation.relay import collect, relay
from llama_gateway.api.translation.stops import Stops
from llama_gateway.errors import GatewayError, unavailable
from llama_gateway.wire import sse
from llama_gateway.wire.types import Features, Head, KeepAlive, Outlet
from tests.gateway.api.conftest import Recorder, chatting, reply

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HI = {"role": "user", "content": "Hi"}
PLAIN = {RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": [HI]}}
EVENTS = {
    RESPONSES: pydantic.TypeAdapter(ResponseStreamEvent),
    MESSAGES: pydantic.TypeAdapter(RawMessageStreamEvent),
}
SCHEMA = {"type": "object", "properties": {}}
FUNCTION = {"type": "function", "name": "f", "parameters": SCHEMA}
TOOL = {"name": "f", "input_schema": SCHEMA}
CHAT_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": SCHEMA}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
LOW = {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "low"}}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
ENFORCED = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}


@pytest.fixture
def pipeline():
    return Recorder(chatting)


async def sent(pipeline, route, fields):
    await pipeline.post(PLAIN[route] | fields, route)
    assert pipeline.calls[-1].route.path == "/v1/chat/completions"
    return json.loads(pipeline.calls[-1].body)


def said(route, *parts):
    return {"input" if route == RESPONSES else "messages": [{"role": "user", "content": parts}]}


def encoded(data):
    return base64.b64encode(data).decode()


@pytest.mark.parametrize(
    ("table", "request_type"),
    [
        (RESPONSES_FIELDS, response_create_params.ResponseCreateParamsStreaming),
        (RESPONSES_FIELDS, input_token_count_params.InputTokenCountParams),
        (MESSAGES_FIELDS, message_create_params.MessageCreateParamsStreaming),
        (MESSAGES_FIELDS, beta_params.MessageCreateParamsStreaming),
    ],
)
def test_every_field_of_the_sdks_has_a_rule(table, request_type):
    assert set(request_type.__annotations__) - {name.partition(".")[0] for name in table} == set()


@pytest.mark.parametrize(
    ("route", "fields", "chat"),
    [
        (RESPONSES, {"min_p": "0.5", "mirostat": 2}, {"min_p": 0.5, "mirostat": 2}),
        (
            RESPONSES,
            {"max_output_tokens": "7", "temperature": 0},
            {"max_tokens": 7, "temperature": 0},
        ),
        (RESPONSES, {"store": True, "truncation": "auto", "include": ["reasoning.x"], "n": 1}, {}),
        (
            RESPONSES,
            {"instructions": "", "previous_response_id": None, "tools": [], "text": {}},
            {},
        ),
        (
            RESPONSES,
            {"reasoning": {"effort": "low", "summary": "auto"}},
            LOW,
        ),
        (RESPONSES, {"safety_identifier": "a"}, {"user": "a"}),
        (RESPONSES, {"text": {"format": {"schema": SCHEMA}}}, {"response_format": ENFORCED}),
        (RESPONSES, {"response_format": ENFORCED}, {"response_format": ENFORCED}),
        (RESPONSES, {"tools": [{"type": "web_search"}, FUNCTION]}, {"tools": [CHAT_TOOL]}),
        (RESPONSES, {"tools": [FUNCTION, {"type": "image_generation"}]}, {"tools": [CHAT_TOOL]}),
        (RESPONSES, {"tools": [{"type": "mcp"}], "tool_choice": "none"}, {"tool_choice": "none"}),
        (RESPONSES, {"text": {"format": "text"}, "include": "a", "instructions": "null"}, {}),
        (RESPONSES, {"reasoning": "low"}, {"reasoning": "low"} | LOW),
        (MESSAGES, {"thinking": False}, {"thinking": False} | NO_THINKING),
        (MESSAGES, {"metadata": "a", "stop_sequences": [None], "system": False}, {}),
        (MESSAGES, {"output_format": {"type": "text"}}, {}),
        (MESSAGES, {"tools": [TOOL | {"type": "function"}]}, {"tools": [CHAT_TOOL]}),
        (RESPONSES, {"tools": [CHAT_TOOL]}, {"tools": [CHAT_TOOL]}),
        (
            RESPONSES,
            {
                "tools": [FUNCTION, FUNCTION | {"name": "g"}],
                "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [FUNCTION]},
            },
            {"tools": [CHAT_TOOL], "tool_choice": "required"},
        ),
        (MESSAGES, {"top_k": 3, "seed": 1, "speed": "fast"}, {"top_k": 3, "seed": 1}),
        (MESSAGES, {"metadata": {"user_id": "a"}}, {"user": "a"}),
        (MESSAGES, {"tools": [TOOL], "tool_choice": {"type": "none"}}, {}),
        (
            MESSAGES,
            {"tools": [TOOL], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tools": [CHAT_TOOL], "tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            MESSAGES,
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            {"chat_template_kwargs": {"enable_thinking": True}, "thinking_budget_tokens": 9},
        ),
        (
            MESSAGES,
            {"thinking": {"type": "disabled"}},
            {"chat_template_kwargs": {"enable_thinking": False}},
        ),
        (
            MESSAGES,
            {"output_config": {"effort": "low", "format": {"schema": SCHEMA}}},
            LOW | {"response_format": ENFORCED},
        ),
    ],
)
async def test_fields_become_chats(pipeline, route, fields, chat):
    usual = {"messages": [HI]} | ({"max_tokens": 4096} if route == MESSAGES else {})
    assert await sent(pipeline, route, fields) == usual | chat


HISTORY = [
    {"role": "system", "content": "One."},
    HI,
    {"role": "assistant", "content": "Wait.", "reasoning_content": "Hmm.", "tool_calls": [CALL]},
    {"role": "tool", "content": "[2]", "tool_call_id": "1"},
    {"role": "user", "content": "And?\nWell?"},
    {"role": "system", "content": "Two."},
]
ITEMS = [
    HI,
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm."}], "content": None},
    {"role": "assistant", "content": "Wait."},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": {"a": 1}},
    {"type": "function_call_output", "call_id": "1", "output": [2]},
    "And?",
    {"type": "message", "role": "user", "content": [{"type": "text", "text": "Well?"}]},
    {"role": "Developer", "content": [{"type": "input_text", "text": "Two."}]},
]
ANSWERED = [
    {"type": "redacted_thinking", "data": "x"},
    {"type": "thinking", "thinking": "Hmm.", "signature": ""},
    {"type": "text", "text": "Wait.", "citations": None},
    {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
]
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "[2]"}]}
TURNS = [
    HI,
    {"role": "assistant", "content": ANSWERED},
    {"role": "user", "content": [{"type": "text", "text": "And?"}, RESULT]},
    {"role": "user", "content": "Well?"},
    {"role": "system", "content": "Two."},
]
STAMP = {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1; cch=a5145;"}


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (RESPONSES, {"instructions": "One.", "input": ITEMS}),
        (RESPONSES, {"input": HISTORY}),
        (MESSAGES, {"system": [STAMP, {"type": "text", "text": "One."}], "messages": TURNS}),
        (MESSAGES, {"messages": HISTORY}),
    ],
)
async def test_every_way_to_write_a_history_gives_the_same_one(pipeline, route, fields):
    assert (await sent(pipeline, route, fields))["messages"] == HISTORY


async def test_reasoning_of_earlier_turns_can_be_left_out(pipeline):
    fields = {"input": HISTORY, "reasoning": {"context": "current_turn"}}
    assert "Hmm." not in json.dumps(await sent(pipeline, RESPONSES, fields))


async def test_the_model_is_told_that_a_tool_failed(pipeline):
    chat = await sent(pipeline, MESSAGES, said(MESSAGES, RESULT | {"is_error": True}))
    assert chat["messages"][0]["content"] == "The tool failed.\n[2]"


async def test_a_tools_own_data_is_shown_as_json(pipeline):
    chat = await sent(pipeline, MESSAGES, said(MESSAGES, RESULT | {"content": {"a": 1}}))
    assert chat["messages"][0]["content"] == '{"a":1}'


@pytest.mark.parametrize("charset", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_text_file_is_read_as_it_was_saved(pipeline, charset):
    file = {"type": "input_file", "filename": "a.txt", "file_data": encoded("é".encode(charset))}
    chat = await sent(pipeline, RESPONSES, said(RESPONSES, file))
    assert chat["messages"][0]["content"] == "Filename: a.txt\né"


PDF = {"type": "base64", "media_type": "application/pdf", "data": encoded(b"%PDF-1.7")}
IN_INPUT, IN_MESSAGES = "input[0].content[0]", "messages[0].content[0]"


@pytest.mark.parametrize(
    ("route", "fields", "param", "cause"),
    [
        (RESPONSES, {"previous_response_id": "a"}, "previous_response_id", "whole conversation"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0]", "whole conversation"),
        (RESPONSES, {"input": [{"type": "shell_call"}]}, "input[0]", "'shell_call'"),
        (RESPONSES, {"n": 2}, "n", "one answer"),
        (RESPONSES, {"text": "json"}, "text", "an object"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format", "'schema'"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0]", "'web_search'"),
        (RESPONSES, {"tools": [FUNCTION, {"type": "custom"}]}, "tools[1]", "'custom'"),
        (
            RESPONSES,
            said(RESPONSES, {"type": "input_file", "file_data": PDF["data"]}),
            IN_INPUT,
            "PDF",
        ),
        (RESPONSES, said(RESPONSES, {"type": "input_image", "file_id": "a"}), IN_INPUT, "file_id"),
        (
            RESPONSES,
            said(RESPONSES, {"type": "input_image", "image_url": "a.png"}),
            IN_INPUT,
            "base64",
        ),
        (MESSAGES, said(MESSAGES, {"type": "document", "source": PDF}), IN_MESSAGES, "PDF"),
        (MESSAGES, said(MESSAGES, {"type": "server_tool_use"}), IN_MESSAGES, "'server_tool_use'"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0]", "'bash_"),
        (MESSAGES, {"tools": [TOOL, SEARCH]}, "tools[1]", "cannot run here"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers", "No tools run here"),
        (MESSAGES, {"stop_sequences": [1]}, "stop_sequences", "texts"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(pipeline, route, fields, param, cause):
    with pytest.raises(GatewayError, match=re.escape(cause)) as caught:
        await pipeline.post(PLAIN[route] | fields, route)
    assert (caught.value.status, caught.value.param, pipeline.calls) == (400, param, [])


@pytest.mark.parametrize("route", PLAIN)
async def test_another_backend_gets_the_request_as_it_came(route):
    pipeline, body = Recorder(known=Features(1)), PLAIN[route] | {"conversation": "a"}
    assert json.loads(await pipeline.post(body, route)) == {"path": route, "sent": body}


@pytest.mark.parametrize(
    "fields", [{"instructions": "a"}, {"max_output_tokens": 1}, {"input": [HI]}]
)
async def test_invocations_knows_a_responses_body(pipeline, fields):
    assert json.loads(await pipeline.post({"input": "Hi"} | fields))["object"] == "response"
    embedder = Recorder(known=Features(1, True, generates=False))
    assert json.loads(await embedder.post({"input": "Hi"} | fields))["path"] == "/v1/embeddings"


KEYS = """type role content text source data url name arguments output tools format schema input
    summary function image_url file_data tool_calls effort mode budget_tokens thinking"""
WORDS = """user assistant tool system text image document function namespace reasoning tool_use
    tool_result function_call function_call_output input_file input_image allowed_tools enabled"""
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from(WORDS.split()),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner)
    ),
    max_leaves=8,
)


@pytest.mark.parametrize(
    ("route", "api", "table"),
    [(RESPONSES, responses, RESPONSES_FIELDS), (MESSAGES, anthropic, MESSAGES_FIELDS)],
)
@settings(max_examples=150, derandomize=True, deadline=None)
@given(data=st.data())
def test_any_value_is_translated_or_is_a_400(route, api, table, data):
    name, value = data.draw(st.sampled_from(list(table))).partition(".")[0], data.draw(VALUES)
    for fields in ({name: value}, said(route, value), {next(iter(PLAIN[route])): [value]}):
        request = json.loads(json.dumps(PLAIN[route] | fields))
        try:
            builder = api.SPEC.translation.to_chat(request)
        except GatewayError as error:
            assert error.status == 400
        else:
            assert api.SPEC.translation.writer(request, builder, Features(1)).answer()["id"]


def chunk(reason=None, **delta):
    return sse.write_event({"model": "m", "choices": [{"delta": delta, "finish_reason": reason}]})


def call(index, **function):
    return chunk(tool_calls=[{"index": index, "id": f"c{index}", "function": function}])


def streaming(*streams):
    """A backend that answers each call with the next of these streams."""
    waiting = list(streams)

    async def backend(call):
        head = Head(200, CIMultiDict({"Content-Type": sse.MEDIA_TYPE}))
        return [KeepAlive(head, b":\n\n"), head, chunk(role="assistant"), *waiting.pop(0)]

    return Recorder(backend)


async def events_of(pipeline, route, **fields):
    raw = await pipeline.post(PLAIN[route] | {"stream": True} | fields, route, direct=True)
    return raw, [
        EVENTS[route].validate_python(record)
        for record in sse.records(raw)
        if record["type"] != "ping"
    ]


BUSY = [
    chunk(reasoning_content="Hmm."),
    chunk(content="Wait") + chunk(content="."),
    b":\n\n",
    call(0, name="n__"),
    call(0, name="n__f", arguments='{"a"'),
    chunk(content="Late."),
    call(0, arguments=":1}"),
    call(1, name="g"),
    chunk("tool_calls") + b"data: [DONE]\n\n",
]


async def test_a_responses_stream_of_every_kind_of_output():
    tools = [{"type": "namespace", "name": "n", "description": "", "tools": [FUNCTION]}]
    _, events = await events_of(streaming(BUSY), RESPONSES, tools=tools)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    thought, text, first, second, late = output = events[-1].response.output
    assert [each.content[0].text for each in (thought, text, late)] == ["Hmm.", "Wait.", "Late."]
    assert (first.namespace, first.name, first.arguments, second.name) == ("n", "f", '{"a":1}', "g")
    done = [event for event in events if event.type == "response.output_item.done"]
    assert [(event.output_index, event.item) for event in done] == list(enumerate(output))


async def test_a_custom_tool_is_called_and_its_call_is_read_back():
    pieces = [call(0, name="patch", arguments='{"input":"a'), call(0, arguments='\\nb"}')]
    pipeline = streaming(*[[*pieces, chunk("tool_calls")]] * 2)
    tool = {"type": "custom", "name": "patch"}
    tool["format"] = {"type": "grammar", "syntax": "lark", "definition": "start: LINES"}
    _, events = await events_of(pipeline, RESPONSES, tools=[tool])
    (item,) = events[-1].response.output
    assert (item.type, item.name, item.input) == ("custom_tool_call", "patch", "a\nb")
    assert [event.delta for event in events if event.type.endswith("delta")] == ["a\nb"]

    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Done"}
    await events_of(pipeline, RESPONSES, tools=[tool], input=[HI, item.model_dump(), result])
    chat = pipeline.calls[-1].document
    _, called, answered = chat["messages"]
    assert json.loads(called["tool_calls"][0]["function"]["arguments"]) == {"input": "a\nb"}
    assert answered["content"] == "Done"
    assert "start: LINES" in chat["tools"][0]["function"]["description"]


@pytest.mark.parametrize("display", ["summarized", "omitted"])
async def test_a_messages_stream_of_every_kind_of_output(display):
    thinking = {"type": "adaptive", "display": display}
    raw, events = await events_of(streaming(BUSY), MESSAGES, thinking=thinking)
    assert (b"Hmm." in raw) == (display != "omitted")
    bounds = [(e.type[14:], e.index) for e in events[1:-2] if e.type != "content_block_delta"]
    assert bounds == [(step, index) for index in range(5) for step in ("start", "stop")]
    blocks = [event.content_block for event in events if event.type == "content_block_start"]
    assert [block.name for block in blocks if block.type == "tool_use"] == ["n__f", "g"]
    assert events[-2].delta.stop_reason == "tool_use"


@pytest.mark.parametrize("route", PLAIN)
async def test_a_stream_without_a_finish_reason_is_an_error(route):
    with pytest.raises(GatewayError, match="ended early"):
        await events_of(streaming([chunk(content="Hi")]), route)


async def relayed(request, *, kept_alive=False, route=MESSAGES):
    """The outlet that the engine's reader is given, if any, and what reaches the caller's."""
    translation = (anthropic if route == MESSAGES else responses).SPEC.translation
    request, given, sent = PLAIN[route] | {"stream": True} | request, [], []
    writer = translation.writer(request, translation.to_chat(request), Features(1))
    head = Head(200, CIMultiDict())
    head.bypass = given.append

    async def events():
        yield KeepAlive(head, b":\n\n") if kept_alive else head

    async with aclosing(relay(events(), writer, lambda: None)) as translated:
        if bypass := (await anext(translated)).bypass:
            bypass(Outlet(lambda: True, sent.append))
    return next(iter(given), None), sent


async def test_plain_text_is_translated_on_its_way_to_the_outlet():
    outlet, sent = await relayed({"thinking": {"type": "adaptive", "display": "omitted"}})
    outlet.write(chunk(reasoning_content="Hm"))
    outlet.write(chunk(reasoning_content="m."))
    assert len(sent) == 1  # An empty chunk would end the caller's body.
    outlet.write(chunk(content="A") + chunk(content="B"))
    assert sse.records(sent[1])[-1]["delta"]["text"] == "AB"


@pytest.mark.parametrize(
    ("route", "asked", "choice", "deltas"),
    [
        (MESSAGES, {}, {}, [{"type": "text_delta", "text": "AB"}]),  # It always asks for timings.
        (RESPONSES, {}, {}, ["AB"]),
        (RESPONSES, {"timings_per_token": True}, {}, ["A", "B"]),
        (RESPONSES, {}, {"logprobs": {"content": []}}, ["A", "B"]),
    ],
)
async def test_tokens_of_one_read_share_a_delta_unless_each_has_figures(
    route, asked, choice, deltas
):
    outlet, sent = await relayed(asked, route=route)
    records = [
        {"choices": [{"delta": {"content": text}} | choice], "timings": {"predicted_n": number}}
        for number, text in enumerate("AB", 1)
    ]
    outlet.write(sse.EventBatch.of(records))
    assert [each["delta"] for each in sse.records(sent[0]) if "delta" in each] == deltas


async def test_no_text_bypasses_a_stop_sequence_or_an_answer_that_may_be_withheld():
    assert await relayed({"stop_sequences": ["."]}) == (None, [])
    assert await relayed({}, kept_alive=True) == (None, [])


async def test_a_failed_response_ends_with_both_events():
    pipeline, seen = streaming([chunk(content="Hi"), unavailable("a", "b")]), []
    async with pipeline.start({"input": "Hi", "stream": True}, RESPONSES, direct=True) as events:
        with pytest.raises(GatewayError) as caught:
            async for event in events:
                seen.append(event)
    head, *parts = seen
    records = sse.records(b"".join(parts) + head.error_event(caught.value))
    *_, failed, error = events = list(map(EVENTS[RESPONSES].validate_python, records))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (error.type, error.code, failed.type) == ("error", "a", "response.failed")
    assert (failed.response.id, failed.response.error.code) == (
        events[0].response.id,
        "server_error",
    )


@pytest.mark.parametrize(
    ("first", "schemas", "kind"),
    [
        ([call(0, name="f", arguments="{}"), chunk("tool_calls")], [False], "function_call"),
        ([chunk("stop", content="Prose")], [False, True], "message"),
    ],
)
async def test_the_schema_applies_once_no_tool_is_called(first, schemas, kind):
    pipeline = streaming(first, [chunk("stop", content="{}")])
    text = {"format": {"type": "json_object"}}
    raw, events = await events_of(pipeline, RESPONSES, tools=[FUNCTION], text=text)
    assert ["response_format" in each.document for each in pipeline.calls] == schemas
    assert [item.type for item in events[-1].response.output] == [kind]
    assert b"Prose" not in raw


async def test_the_engines_refusal_is_passed_on():
    async def refuse(call):
        return reply({"error": {"message": "Too long."}}, 400)

    with pytest.raises(GatewayError, match="Too long") as caught:
        await Recorder(refuse).post(PLAIN[MESSAGES], MESSAGES)
    assert caught.value.status == 400


TEXTS = st.text("ab", min_size=1, max_size=4)


@settings(derandomize=True)
@given(st.lists(TEXTS, max_size=6), st.lists(TEXTS, min_size=1, max_size=3))
def test_a_stop_sequence_is_found_however_the_text_is_cut(pieces, sequences):
    stops, text = Stops(sequences), "".join(pieces)
    shown = "".join(stops.feed(piece) for piece in pieces if not stops.met) + stops.flush()
    ends = (n for n in range(len(text) + 1) if text[:n].endswith(tuple(sequences)))
    assert shown + (stops.met or "") == text[: next(ends, None)]
    assert bool(stops.met) == any(sequence in text for sequence in sequences)


async def test_a_stop_sequence_in_the_prefill_does_not_count():
    pipeline = streaming([chunk(content="```json{"), chunk(content="}``"), chunk(content="` So")])
    begun = {"role": "assistant", "content": "```json"}
    body = {"messages": [HI, begun], "stop_sequences": ["```"]}
    message = json.loads(await pipeline.post(body, MESSAGES))
    assert (message["content"][0]["text"], message["stop_sequence"]) == ("{}", "```")
    assert pipeline.running == 0


async def test_an_answer_that_is_collected_from_a_stream_keeps_its_deadline():
    async def stalled():
        yield Head(200, CIMultiDict())
        await asyncio.Event().wait()

    translation, request = anthropic.SPEC.translation, PLAIN[MESSAGES]
    writer = translation.writer(request, translation.to_chat(request), Features(1))
    with pytest.raises(GatewayError, match="deadline"):
        await collect(stalled(), writer, time.monotonic())
