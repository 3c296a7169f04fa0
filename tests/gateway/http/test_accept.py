"""The order in which a burst of connections is taken in."""

import asyncio
import errno
import socket
from contextlib import ExitStack

import pytest

from llama_gateway.http import accept
from llama_gateway.http.accept import Acceptor, Pacer


class Recorder(asyncio.Protocol):
    def __init__(self, received):
        self.received = received

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.received.put_nowait(data)
        self.transport.close()


class Roomy:
    room = 1000

    def __init__(self, received):
        self.received = received

    def __call__(self):
        return Recorder(self.received)


class ShortOfDescriptors(socket.socket):
    failures = 2

    def accept(self):
        if self.failures:
            self.failures -= 1
            raise OSError(errno.EMFILE, "Too many open files")
        return super().accept()


async def order_of(lines, listener):
    """All of them have been sent before the first is accepted."""
    received = asyncio.Queue()
    with ExitStack() as stack:
        for line in lines:
            stack.enter_context(socket.create_connection(listener.getsockname())).sendall(line)
        stack.callback(Acceptor([listener], Roomy(received)).close)
        return [await asyncio.wait_for(received.get(), 30) for _ in lines]


@pytest.mark.parametrize("check", [b"GET /ping HTTP/1.1", b"POST /ping ", b"GET /health "])
async def test_a_health_check_passes_a_burst_and_nobody_is_lost(check):
    burst = [b"POST /invocations?%d" % number for number in range(60)]
    order = await order_of([*burst, check], socket.create_server(("127.0.0.1", 0)))
    assert order.index(check) < 5
    assert sorted(order) == sorted([*burst, check])


async def test_a_connection_outlasts_a_lack_of_descriptors(monkeypatch, caplog):
    monkeypatch.setattr(accept, "_RETRY_SECONDS", 0)
    listener = ShortOfDescriptors(fileno=socket.create_server(("127.0.0.1", 0)).detach())
    assert await order_of([b"GET /"], listener) == [b"GET /"]
    assert "Too many open files. Raise `ulimit -n`." in caplog.text


async def test_a_line_keeps_its_order_and_lets_others_run_between():
    line, done, sizes = Pacer(), [], set()
    for number in range(20):
        line.add(lambda number=number: done.append(number))
    while len(done) < 20:
        sizes.add(len(done))
        await asyncio.sleep(0)
    assert done == list(range(20))
    assert sizes == set(range(20))
