"""A client for the engine alone: one request on a new Unix connection, parsed by llhttp.

The engine drops a connection after a stream, and nearly every answer is one. Setting up aiohttp's
client for each took a quarter of the gateway's time. This one needs no pool, TLS or timeouts, and
relies on the engine to read a whole request before it answers at length.
"""

import asyncio
import errno
import socket
from collections.abc import Mapping

import httptools
from multidict import CIMultiDict

from llama_gateway.replicas.clients.ticks import Tick, Ticks
from llama_gateway.wire import sse
from llama_gateway.wire.client import Body, Response, Taker, UnreachableError
from llama_gateway.wire.headers import media_type_of

_PIECE = 64 * 1024
_MOST_UNREAD = 256 * 1024  # Beyond this, the rest waits in the engine for a slow caller.


class EngineClient:
    def __init__(self, path: str) -> None:
        self._path = path
        self._ticks = Ticks()

    async def send(
        self, method: str, target: str, headers: Mapping[str, str], body: Body
    ) -> Response:
        size = sum(map(len, body))
        parts = [request_head(method, target, headers, size), *body]
        response = _EngineResponse(_connect(self._path), self._ticks, has_body=method != "HEAD")
        try:
            await response.ask([b"".join(parts)] if size <= _PIECE else parts)
        except BaseException:
            response.close()
            raise
        return response

    async def close(self) -> None:
        """No connection outlasts its response."""


def request_head(method: str, target: str, headers: Mapping[str, str], size: int) -> bytes:
    lines = [f"{method} {target} HTTP/1.1", "Host: localhost", "Connection: close"]
    lines += map(": ".join, headers.items())
    if size or method not in ("GET", "HEAD", "OPTIONS"):
        lines.append(f"Content-Length: {size}")
    head = "\r\n".join(lines) + "\r\n\r\n"
    if not head.count("\r") == head.count("\n") == len(lines) + 1:
        raise ValueError("A header or the target holds a line break.")
    return head.encode(errors="surrogateescape")


def refuses(path: str) -> bool:
    """Say whether the socket's file is there, but nothing listens on it any more."""
    try:
        _connect(path).close()
    except UnreachableError as error:
        return error.errno == errno.ECONNREFUSED
    return False


def _connect(path: str) -> socket.socket:
    """A Unix connection is made or refused at once, so there is nothing to wait for."""
    connection = None
    try:
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        connection.connect(path)
    except OSError as error:
        if connection:
            connection.close()
        raise UnreachableError(error.errno, "cannot connect") from error
    return connection


class _EngineResponse:
    """The methods named on_* are called by the parser."""

    def __init__(self, connection: socket.socket, ticks: Ticks, *, has_body: bool) -> None:
        self.status = 0
        self.headers: CIMultiDict[str] = CIMultiDict()
        self._connection = connection
        self._has_body = has_body
        self._loop = asyncio.get_running_loop()
        self._unread: list[bytes] = []
        self._unread_size = 0
        self._reading = self._whole = self._is_events = False
        self._ticks = ticks
        self._tick: Tick | None = None
        self._streamed: bool | None = None  # To the caller. It is set once ticks are allowed.
        self._waiter: asyncio.Future[None] | None = None
        self._take: Taker | None = None
        self.on_body = self._unread.append
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    async def ask(self, parts: Body) -> None:
        """Send the request, and wait for the response's headers."""
        try:
            for part in parts:
                await self._loop.sock_sendall(self._connection, part)
        except ConnectionError:
            pass  # The engine may have sent an error before it hung up.
        while not self.status:
            await self._arrival()

    async def read(self, take: Taker | None = None) -> bytes:
        self._take = take
        try:
            # When the connection ends inside a body, the parser reports an empty part of it.
            while not (any(self._unread) or self._whole):
                await self._arrival()
        finally:
            self._take = None
        data = b"".join(self._unread)
        self._unread.clear()
        self._unread_size = 0
        return data

    def allow_ticks(self, *, streamed: bool) -> None:
        if self._parser and self._streamed is None:
            self._streamed = streamed
            self._ticks.answers += 1
            if self._reading and self._is_events and not self._whole:
                self._pace(0)

    def close(self) -> None:
        self._pause()
        if self._parser and self._streamed is not None:
            self._ticks.answers -= 1
        self._parser = None  # This also breaks the reference cycle through the parser.
        self._connection.close()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.add(name.decode(), value.decode(errors="surrogateescape"))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        self.status = self._parser.get_status_code()
        self._whole = not self._has_body
        self._is_events = media_type_of(self.headers) == sse.MEDIA_TYPE

    def on_message_complete(self) -> None:
        self._whole = True

    def _arrival(self) -> asyncio.Future[None]:
        if self._parser is None:
            raise ConnectionResetError("The engine's response broke off.")
        if not self._reading:
            self._watch(None)
        self._waiter = self._loop.create_future()
        return self._waiter

    def _receive(self) -> None:
        # Read all there is, because after a reset uvloop calls this only once. Only an unread
        # request causes a reset, so a stream is spared the further call that would find nothing.
        while self._parser and self._reading:
            try:
                data = self._connection.recv(_PIECE)
                self._parser.feed_data(data)
            except BlockingIOError:
                break
            except (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade):
                data = b""
            self._unread_size += (size := len(data))
            if not size:
                self.close()
            elif self._whole:
                break
            elif self._unread_size > _MOST_UNREAD:
                self._pause()
            elif self._is_events and size < _PIECE:
                self._pace(size)
                break
        if self._waiter and not self._waiter.done():
            self._deliver(self._waiter)

    def _deliver(self, waiter: asyncio.Future[None]) -> None:
        """Waking the reader's task costs more than all else that is done with a token."""
        goes_on = self._reading and not self._whole
        try:
            if goes_on and self._take and self._take(b"".join(self._unread)):
                self._unread.clear()
                self._unread_size = 0
            else:
                waiter.set_result(None)
        except Exception as error:
            waiter.set_exception(error)

    def _pace(self, size: int) -> None:
        """After a read of `size` bytes, join a tick or leave it, as the engine's load suggests."""
        if self._streamed is not None:
            tick = self._ticks.choose(size, streamed=self._streamed)
            if tick is not self._tick:
                self._watch(tick)

    def _watch(self, tick: Tick | None) -> None:
        self._pause()
        descriptor, self._reading = self._connection.fileno(), True
        if tick and tick.add(descriptor, self._receive):
            self._tick = tick
        else:
            self._loop.add_reader(descriptor, self._receive)

    def _pause(self) -> None:
        if self._tick:
            self._tick.remove(self._connection.fileno())
        elif self._reading:
            self._loop.remove_reader(self._connection.fileno())
        self._reading, self._tick = False, None
