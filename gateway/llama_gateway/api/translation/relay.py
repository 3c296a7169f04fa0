"""Give the events of a chat call as those of the API that was called."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial

import orjson

from llama_gateway.api.answers import engine_errors
from llama_gateway.api.translation.writer import Writer
from llama_gateway.errors import deadline_exceeded
from llama_gateway.wire import sse
from llama_gateway.wire.dialect import Document
from llama_gateway.wire.types import Events, Head, KeepAlive, Outlet, Reply, json_reply

_QUIET_SECONDS = 15.0


async def relay(events: Events, writer: Writer, answered: Callable[[], None]) -> Events:
    """`answered` is called where a stop sequence ends the answer before the backend does."""
    has_head, written = False, time.monotonic()

    def translate(records: list[Document], *, is_comment: bool = False) -> bytes:
        nonlocal written
        output = [each for record in records for each in writer.read_event(record)]
        # Omitted thinking and a custom tool's input give no output, perhaps for minutes.
        if not output and (is_comment or time.monotonic() - written > _QUIET_SECONDS):
            writer.keep_alive()
            output = writer.take()
        if output:
            written = time.monotonic()
        return _written(output)

    def translating(bypass: Callable[[Outlet], None], outlet: Outlet) -> None:
        def write(text: bytes) -> None:
            records = text.records if isinstance(text, sse.EventBatch) else sse.records(text)
            if output := translate(_joined(records, writer.request)):
                outlet.write(output)

        bypass(Outlet(outlet.is_free, write))

    async with aclosing(events):
        async for event in events:
            if isinstance(event, Reply):
                yield _translate_whole(event, writer)
                return
            if isinstance(event, Head | KeepAlive) and not has_head:
                has_head, head = True, event if isinstance(event, Head) else event.head
                own = replace(head, error_event=writer.error_event)
                # Text may be withheld after a keep-alive, and only this loop can stop an answer.
                if head is event and head.bypass and not writer.stops.sequences:
                    own.bypass = partial(translating, head.bypass)
                yield own
            if isinstance(event, Head):
                continue
            records = event.records if isinstance(event, sse.EventBatch) else []
            is_comment = isinstance(event, KeepAlive) or not (records or sse.has_data(event))
            if output := translate(records, is_comment=is_comment):
                yield output
            if writer.stops.met:
                answered()
                break
    # The slot is free by now, so a caller who leaves at the last event has cancelled nothing.
    yield _written(writer.read_end())


async def collect(translated: Events, writer: Writer, deadline: float | None) -> Reply:
    """Give the whole answer from a stream that the caller did not ask for."""
    try:
        async with asyncio.timeout(None) as timer, aclosing(translated):
            async for event in translated:
                if isinstance(event, Reply):
                    return event
                if isinstance(event, Head) and deadline:  # Until now, the model has held it.
                    timer.reschedule(
                        asyncio.get_running_loop().time() + deadline - time.monotonic()
                    )
    except TimeoutError:
        raise deadline_exceeded() from None
    return json_reply(orjson.dumps(writer.answer()))


def _joined(records: list[Document], request: Document) -> list[Document]:
    """Plain text that arrived together is translated once, unless its tokens have own figures."""
    choices = [each["choices"][0] for each in records]
    has_figures = request.get("timings_per_token") or any("logprobs" in each for each in choices)
    if len(records) < 2 or has_figures:
        return records
    [member] = delta = choices[-1]["delta"]  # The last event has the latest count.
    delta[member] = "".join([each["delta"][member] for each in choices])
    return records[-1:]


def _translate_whole(reply: Reply, writer: Writer) -> Reply:
    if reply.status != 200:
        raise engine_errors.as_error(reply)
    return replace(reply, body=orjson.dumps(writer.read_whole(orjson.loads(reply.body))))


def _written(events: list[Document]) -> bytes:
    return b"".join([sse.write_event(event, event["type"]) for event in events])
