"""Shape an answer for SageMaker's clients, which are less forgiving than OpenAI's."""

from contextlib import aclosing
from dataclasses import replace

from llama_gateway import sse
from llama_gateway.headers import media_type_of
from llama_gateway.serving.types import Events, Head, Reply


async def for_sagemaker(events: Events) -> Events:
    """Drop comments, send events singly, and end text with a newline.

    Some clients parse every line as JSON, some read only the first event of a payload part, and
    some wait for ever for the end of the last line.
    """
    is_events = needs_newline = False
    last = b""
    async with aclosing(events):
        async for event in events:
            if isinstance(event, bytes) and is_events:
                event = sse.without_comments(event)
                for single in sse.split(event) if event.count(b"\n\n") > 1 else (event,):
                    yield single
            elif isinstance(event, bytes):
                last = event or last
                yield event
            elif isinstance(event, Head):
                is_events = media_type_of(event.headers) == sse.MEDIA_TYPE
                if needs_newline := _is_text(event) and not is_events:
                    event.headers.popall("Content-Length", None)
                yield event
            elif isinstance(event, Reply):
                is_open = _is_text(event) and event.body and not event.body.endswith(b"\n")
                yield replace(event, body=event.body + b"\n") if is_open else event
    if needs_newline and not last.endswith(b"\n"):
        yield b"\n"


def _is_text(answer: Head | Reply) -> bool:
    media_type = media_type_of(answer.headers)
    is_text = "json" in media_type or media_type.startswith("text/")
    return is_text and "Content-Encoding" not in answer.headers
