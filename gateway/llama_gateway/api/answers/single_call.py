"""Honour `parallel_tool_calls: false`. On some templates the engine's grammar allows more calls."""

import orjson

from llama_gateway.api.answers.observers import Observer, Output, records_of, unchanged
from llama_gateway.wire import sse
from llama_gateway.wire.dialect import Document
from llama_gateway.wire.types import Reply

_CALLS = b'"tool_calls":['  # Inside generated text, these quotes would be escaped.


def single_call(request: Document) -> Observer | None:
    is_asked = request.get("parallel_tool_calls") is False and request.get("tools")
    return Observer(_keep_first_call, unchanged) if is_asked else None


async def _keep_first_call(output: Output) -> Output:
    if _CALLS not in (output.body if isinstance(output, Reply) else output):
        return output
    records = await records_of(output)
    choices = (choice for record in records for choice in record.get("choices", ()))
    if not sum(_drop_later_calls(each.get("delta") or each.get("message")) for each in choices):
        return output
    if isinstance(output, Reply):
        output.body = orjson.dumps(records[0])
        return output
    return sse.EventBatch.of(records, sse.DONE if output.endswith(sse.DONE) else b"")


def _drop_later_calls(message: Document | None) -> int:
    if not (message and (calls := message.pop("tool_calls", None))):
        return 0
    if first := [call for place, call in enumerate(calls) if call.get("index", place) == 0]:
        message["tool_calls"] = first
    return len(calls) - len(first)
