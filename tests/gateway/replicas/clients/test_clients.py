"""Both clients against one scripted backend, so that aiohttp's is the reference for ours."""

import asyncio
import errno
import gc
import socket
import sys
import tempfile
from contextlib import closing
from functools import partial
from random import Random
from types import SimpleNamespace

import psutil
import pytest
from multidict import CIMultiDict

from llama_gateway.limits import MIB
from llama_gateway.replicas.clients import ticks
from llama_gateway.replicas.clients.engine import EngineClient, request_head
from llama_gateway.replicas.clients.general import GeneralClient
from llama_gateway.wire import cork
from llama_gateway.wire.client import UnreachableError

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
TOKEN, END = b"1\r\nx\r\n", b"0\r\n\r\n"
CLIENTS = {"engine": EngineClient, "general": lambda path: GeneralClient(path, None)}
ours_only = pytest.mark.parametrize("client", ["engine"], indirect=True)


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        yield f"{folder}/engine.sock"


@pytest.fixture(params=CLIENTS)
async def client(request, path):
    client = CLIENTS[request.param](path)
    yield client
    await client.close()


@pytest.fixture
async def ask(client, path):
    """Send a request. Returns the task that waits for the response, and the backend's end."""
    connections, writers = asyncio.Queue(), []

    async def ask(method="GET", headers=(), body=()):
        sending = asyncio.create_task(client.send(method, "/a%20b?c", CIMultiDict(headers), body))
        reader, writer = await connections.get()
        writers.append(writer)
        writer.head, writer.reader = await reader.readuntil(b"\r\n\r\n"), reader
        return sending, writer

    server = await asyncio.start_unix_server(lambda *ends: connections.put_nowait(ends), path)
    yield ask
    for each in (*writers, server):
        each.close()


async def whole(response):
    with closing(response):
        parts = []
        while part := await response.read():
            parts.append(part)
        return b"".join(parts)


async def rounds(count):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.mark.parametrize("size", [0, 10, 3 * MIB])
async def test_a_request_arrives_as_it_was_given(ask, size):
    body = Random(size).randbytes(size)
    fields = [("x-a", "1"), ("X-A", "é")]
    sending, backend = await ask("POST", fields, [memoryview(body)[:5], body[5:]])
    first, *lines = backend.head.decode().lower().strip().split("\r\n")
    assert first == "post /a%20b?c http/1.1"
    own = ["host: localhost", "connection: close", f"content-length: {size}"]
    assert sorted(lines) == sorted([*own, "x-a: 1", "x-a: é"])
    assert await backend.reader.readexactly(size) == body
    backend.write(b"HTTP/1.1 204 No Content\r\n\r\n")
    assert await whole(await sending) == b""


@pytest.mark.parametrize("seed", range(20))
async def test_a_response_is_the_same_however_it_is_cut(ask, seed):
    rng = Random(seed)
    parts = [rng.randbytes(rng.randint(1, 40)) for _ in range(rng.randint(0, 5))]
    wire = b"HTTP/1.1 207 Some\r\nSet-Cookie: a\r\nset-cookie: \xc3\xa9\r\n"
    if seed % 2:
        wire += b"Content-Length: %d\r\n\r\n%b" % (sum(map(len, parts)), b"".join(parts))
    else:
        chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in parts)
        wire += b"Transfer-Encoding: chunked\r\n\r\n" + chunks + END
    sending, backend = await ask()
    while wire:
        backend.write(wire[: (cut := rng.randint(1, 30))])
        wire = wire[cut:]
        await rounds(3)
    response = await sending
    assert (response.status, response.headers.getall("Set-Cookie")) == (207, ["a", "é"])
    assert await whole(response) == b"".join(parts)


async def test_the_response_to_head_ends_with_its_headers(ask):
    sending, backend = await ask("HEAD")
    backend.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n")
    assert await whole(await sending) == b""


@pytest.mark.parametrize(
    "wire",
    [
        b"",
        b"junk\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Le",
        b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nshort",
        CHUNKED + TOKEN,
    ],
)
async def test_a_response_that_breaks_off_never_looks_whole(ask, wire):
    sending, backend = await ask("POST")
    backend.write(wire)
    backend.close()
    with pytest.raises(OSError) as failure:
        await whole(await sending)
    assert not isinstance(failure.value, UnreachableError)


@pytest.mark.parametrize(
    "head", [CHUNKED + b"9\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n"]
)
async def test_a_body_that_breaks_off_after_it_was_read_never_looks_whole(ask, head):
    sending, backend = await ask("POST")
    backend.write(head + b"short")
    with closing(await sending) as response:
        assert await response.read() == b"short"
        backend.close()
        with pytest.raises(OSError):
            await response.read()


async def test_a_missing_socket_is_unreachable(client):
    with pytest.raises(UnreachableError) as failure:
        await client.send("GET", "/", {}, [])
    assert failure.value.errno == errno.ENOENT


@pytest.mark.parametrize("size", [0, 30 * MIB])
async def test_cancelling_hangs_up(ask, size):
    sending, backend = await ask("POST", body=[bytes(size)])
    sending.cancel()
    assert len(await backend.reader.read()) < max(size, 1)


@ours_only
async def test_a_refusal_during_the_upload_is_heard(ask):
    sending, backend = await ask("POST", body=[bytes(30 * MIB)])
    backend.write(b"HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno")
    backend.close()
    response = await sending
    assert (response.status, await whole(response)) == (413, b"no")


@ours_only
async def test_all_that_came_before_a_reset_is_read(client, path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        sending = asyncio.create_task(client.send("POST", "/", {}, [b"never read"]))
        await rounds(3)
        with listener.accept()[0] as backend:
            backend.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 70000\r\n\r\n" + bytes(70_000))
    assert await asyncio.wait_for(whole(await sending), 30) == bytes(70_000)


@ours_only
async def test_a_slow_reader_holds_the_engine_back(ask):
    sending, backend = await ask()
    backend.write(CHUNKED + b"%x\r\n%b\r\n" % (8 * MIB, bytes(8 * MIB)) + END)
    response = await sending
    await rounds(500)
    first = await response.read()
    assert len(first) < MIB
    assert len(first + await whole(response)) == 8 * MIB


@ours_only
async def test_a_closed_response_leaves_no_descriptor_and_no_garbage(ask):
    before = psutil.Process().num_fds()
    sending, backend = await ask()
    backend.write(CHUNKED + TOKEN)
    response = await sending
    response.close()
    assert await backend.reader.read() == b""
    assert psutil.Process().num_fds() <= before + 1  # the backend's end
    assert not [each for each in gc.get_referrers(response) if hasattr(each, "__self__")]


needs_epoll = pytest.mark.skipif(sys.platform != "linux", reason="ticks need epoll")


async def begin(ask, *, streamed):
    """Start an answer that may be read on a tick."""
    sending, backend = await ask()
    backend.write(CHUNKED.replace(b"\r\n", b"\r\nContent-Type: text/event-stream\r\n", 1))
    response = await sending
    backend.write(TOKEN)
    assert await response.read() == b"x"
    response.allow_ticks(streamed=streamed)
    return response, backend


async def arrives_at_once(response, backend):
    backend.write(TOKEN)
    await rounds(5)
    return bool(response._unread) and await response.read() == b"x"


@ours_only
@needs_epoll
async def test_between_ticks_tokens_wake_nobody_but_the_end_does(ask, client):
    client._ticks._slow._seconds = 3600
    before = psutil.Process().num_fds()
    response, backend = await begin(ask, streamed=False)
    assert not any([await arrives_at_once(response, backend) for _ in range(20)])
    backend.write(END)
    backend.close()
    assert await whole(response) == b"x" * 20
    await rounds(3)
    assert psutil.Process().num_fds() <= before


async def test_a_tick_reads_what_has_collected(ask):
    response, backend = await begin(ask, streamed=False)
    with closing(response):
        backend.write(TOKEN)
        assert await response.read() == b"x"


@ours_only
@needs_epoll
@pytest.mark.parametrize(("streams", "size"), [(7, 1 << 40), (8, 0), (8, 1 << 40)])
async def test_streams_wait_for_a_tick_only_under_load(ask, client, streams, size):
    client._ticks._quick._seconds = 3600
    answers = [await begin(ask, streamed=True) for _ in range(streams)]
    client._ticks._since -= 1
    client._ticks._bytes += size
    assert await arrives_at_once(*answers[0])
    assert await arrives_at_once(*answers[0]) == (streams < 8 or not size)
    for response, _ in answers:
        response.close()
    assert client._ticks.answers == 0


def test_a_burst_counts_as_load_before_its_window_ends_and_a_lull_ends_that(monkeypatch):
    now = 0
    monkeypatch.setattr(ticks, "time", SimpleNamespace(monotonic=lambda: now))
    load = ticks.Ticks()
    load.answers = 8
    now = 0.01
    assert load.choose(100_000, streamed=True) is None
    assert load.choose(100_000, streamed=True) is not None
    now = 0.3
    assert load.choose(100_000, streamed=True) is None


@needs_epoll
async def test_a_tick_reads_every_stream_before_it_writes_to_any():
    tick, order = ticks.Tick(0), []
    caller = SimpleNamespace(write=order.append)

    def read(ours):
        order.append("read")
        cork.write(caller, ours.recv(9))

    pairs = [socket.socketpair() for _ in range(2)]
    for ours, engine in pairs:
        engine.send(b"x")
        assert tick.add(ours.fileno(), partial(read, ours))
    while not order:
        await rounds(1)
    cork.write(caller, b"at once")
    for ours, engine in pairs:
        tick.remove(ours.fileno())
        ours.close()
        engine.close()
    assert order == ["read", "read", b"x", b"x", b"at once"]


@pytest.mark.parametrize("text", ["a\r\nX: y", "a\nb", "a\rb"])
def test_no_text_can_start_a_line_of_its_own(text):
    for target, headers in ((f"/{text}", {}), ("/", {"X": text}), ("/", {text: "x"})):
        with pytest.raises(ValueError, match="line break"):
            request_head("GET", target, headers, 0)
