"""Plain text goes from the engine's socket to an outlet, and all else through `read`."""

import asyncio
import socket
from unittest.mock import AsyncMock, Mock

import pytest

from llama_gateway.api.openai import chat
from llama_gateway.calls.stream import EventReader
from llama_gateway.replicas.attempt import AttemptError
from llama_gateway.replicas.clients.engine import _EngineResponse
from llama_gateway.replicas.clients.ticks import Ticks
from llama_gateway.replicas.crashes import Failure
from llama_gateway.wire import sse
from llama_gateway.wire.types import Call, Outlet

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
REQUEST = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}


def token(number, *, timed=True):
    choice = {"finish_reason": None, "index": 0, "delta": {"content": str(number)}}
    timings = {"cache_n": 0, "prompt_n": 5, "predicted_n": number, "predicted_ms": 1}
    return sse.write_event({"choices": [choice]} | ({"timings": timings} if timed else {}))


def sent(*numbers):
    return b"".join(token(number, timed=False) for number in numbers)


class Stream:
    def __init__(self, ours, engine):
        self.engine, self.response = engine, _EngineResponse(ours, Ticks(), has_body=True)
        self.transcript, self.is_free = chat.SPEC.transcribe(REQUEST), True
        self.admission = Mock(**{"on_first_token.return_value": False})
        call = Call(Mock(), chat.SPEC, b"", {}, REQUEST)
        attempt = Mock(call=call, read=self.response.read, began=0)
        self.reader = EventReader(attempt, Mock(), self.admission, self.transcript, None, Mock())
        self.bypassed = asyncio.Queue()
        self.reader.outlet = Outlet(lambda: self.is_free, self.bypassed.put_nowait)

    def write(self, data):
        self.engine.sendall(b"%x\r\n%b\r\n" % (len(data), data))

    async def read(self, data):
        self.write(data)
        return await self.reader.read()


@pytest.fixture
async def stream():
    ours, engine = socket.socketpair()
    ours.setblocking(False)
    with ours, engine:
        stream = Stream(ours, engine)
        engine.sendall(HEAD)
        await stream.response.ask([])
        assert await stream.read(token(1)) == sent(1)
        yield stream
        stream.response.close()


async def test_bypassed_text_is_counted_and_can_be_continued(stream):
    read = asyncio.create_task(stream.read(token(2) + token(3)))
    assert await stream.bypassed.get() == sent(2, 3)
    assert not read.done()
    stream.is_free = False
    stream.write(token(4))
    assert await read == sent(4)
    assert stream.reader.usage.generated == 4
    assert stream.transcript.resume(None, can_continue=True)["messages"][-1]["content"] == "1234"


def reading(request, *reads):
    attempt = Mock(call=Call(Mock(), chat.SPEC, b"", {}, request), began=0)
    attempt.read = AsyncMock(side_effect=reads)
    admission = Mock(**{"on_first_token.return_value": False})
    transcript = chat.SPEC.transcribe(request)
    return attempt, EventReader(attempt, Mock(), admission, transcript, None, Mock())


async def test_the_first_text_never_waits_for_a_tick():
    role = sse.write_event({"choices": [{"finish_reason": None, "delta": {"role": "assistant"}}]})
    attempt, reader = reading(REQUEST, role, token(2))
    await reader.read()
    attempt.allow_ticks.assert_not_called()
    await reader.read()
    attempt.allow_ticks.assert_called_with(streamed=True)


async def test_skimmed_events_are_counted_in_tokens():
    """The engine joins the tokens of one character into one event."""
    _, reader = reading(REQUEST | {"timings_per_token": True}, token(1), token(4))
    assert [await reader.read(), await reader.read()] == [token(1), token(4)]
    assert (reader.usage.prompt, reader.usage.generated) == (5, 4)


async def test_nothing_bypasses_the_rest_of_an_event(stream):
    stream.is_free = False
    assert await stream.read(token(2) + token(3)[:9]) == sent(2)
    stream.is_free = True
    assert await stream.read(token(3)[9:] + token(4)) == sent(3, 4)
    assert stream.bypassed.empty()


@pytest.mark.parametrize("is_free", [True, False])
async def test_text_that_the_transcript_has_is_sent_before_a_pause(stream, is_free):
    stream.is_free, stream.admission.on_tokens.return_value = is_free, False
    stream.write(token(2))
    if not is_free:
        assert await stream.reader.read() == sent(2)
    with pytest.raises(AttemptError) as caught:
        await stream.reader.read()
    assert (caught.value.failure, stream.transcript.tokens) == (Failure.PAUSED, 2)
    if is_free:
        assert stream.bypassed.get_nowait() == sent(2)
