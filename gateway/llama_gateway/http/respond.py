"""Write an answer to the caller: whole, as a stream, or as an error at any point of either."""

import asyncio
from collections.abc import Awaitable
from contextlib import aclosing

from aiohttp import web

from llama_gateway.api.answers import engine_errors
from llama_gateway.api.answers.endings import ends_stream
from llama_gateway.errors import GatewayError
from llama_gateway.wire import cork, sse
from llama_gateway.wire.types import Answer, Head, KeepAlive, Outlet, Reply, json_reply

_PIECE = 64 * 1024
_CHUNK = b"%x\r\n%b\r\n"
_LONGEST_LAST_EVENT = 1024 * 1024  # Searching a larger part would hold up the event loop.


class ReaderStalledError(Exception):
    """The caller has stopped reading, so there is nobody to send an error to."""


class Responder:
    def __init__(self, request: web.BaseRequest, timeout: float, *, last: bool) -> None:
        """The connection is closed after the `last` response."""
        self.response: web.StreamResponse | None = None  # This is set once the status is sent.
        self.error: GatewayError | None = None  # This is what the caller was told, if it failed.
        self._request = request
        self._timeout = timeout
        self._last = last
        self._headers: dict[str, str] = {}
        self._origin: str | None = None
        self._head: Head | None = None
        self._outlet: Outlet | None = None  # It is set if the body is chunked.
        self._latest = b""
        self._written = 0

    @property
    def status(self) -> int | None:
        return None if self.response is None else self.response.status

    @property
    def has_sent_all(self) -> bool:
        """Whether the caller has the whole answer, though the transfer may not have ended."""
        if self.response is None:
            return False
        if self.response.content_length is not None:
            return self._written >= self.response.content_length
        return len(self._latest) < _LONGEST_LAST_EVENT and ends_stream(self._latest)

    def add_header(self, name: str, value: str) -> None:
        self._headers[name] = value

    def allow_origin(self, origin: str) -> None:
        self._origin = origin

    async def send(self, answer: Answer) -> None:
        if isinstance(answer, Reply):
            await self._send_whole(answer)
            return
        async with aclosing(answer):
            async for event in answer:
                if isinstance(event, bytes):
                    if not self._write_at_once(event):
                        await self._write(event)
                elif isinstance(event, Reply):
                    await self._send_whole(event)
                else:
                    # After a keep-alive comment, the head of a replay has been sent already.
                    if self._head is None:
                        self._head = event.head if isinstance(event, KeepAlive) else event
                        await self._begin(web.StreamResponse(), self._head)
                    if isinstance(event, KeepAlive):
                        await self._write(event.comment)
                    elif event.bypass and self._outlet:
                        event.bypass(self._outlet)
        if self._head:
            await self._finish(0)

    async def fail(self, error: GatewayError, body: bytes) -> None:
        """`body` is the error in the shape of the API that was called."""
        self.error = error.copy()
        if self.response is None:
            reply = json_reply(body + b"\n", error.status)
            if error.retry_after:
                reply.headers["Retry-After"] = str(error.retry_after)
            if error.status == 401:
                reply.headers["WWW-Authenticate"] = "Bearer"
            await self._send_whole(reply)
            return
        if self._head and self._head.error_event:
            await self._write(self._head.error_event(error))
        elif self.response.content_length is None and "json" in self.response.content_type:
            await self._write(body + b"\n")
        # The last chunk is withheld, so that no client takes what it has for a whole answer.
        if transport := self._request.transport:
            transport.close()

    def abort(self) -> None:
        if transport := self._request.transport:
            transport.abort()

    async def _send_whole(self, reply: Reply) -> None:
        if self._head:  # A keep-alive comment opened a stream, and then the replay was refused.
            raise engine_errors.as_error(reply)
        if reply.status >= 400 and self.error is None:
            self.error = engine_errors.as_error(reply)
        if len(reply.body) <= _PIECE:
            await self._begin(web.Response(body=reply.body), reply)
        else:
            reply.headers["Content-Length"] = str(len(reply.body))
            await self._begin(web.StreamResponse(), reply)
            await self._write(reply.body)
        await self._finish(len(reply.body))

    async def _begin(self, response: web.StreamResponse, head: Head | Reply) -> None:
        response.set_status(head.status)
        response.headers.extend(head.headers)
        response.headers.update(self._headers)
        if self._origin:
            response.headers.setdefault("Access-Control-Allow-Origin", self._origin)
        if self._last or not self._request.content.is_eof():
            response.force_close()
        self.response = response
        await response.prepare(self._request)
        is_chunked = "Transfer-Encoding" in response.headers and self._request.method != "HEAD"
        if is_chunked and isinstance(head, Head) and (transport := self._request.transport):
            self._outlet = _outlet_to(transport, chunk_per_event=head.chunk_per_event)

    def _write_at_once(self, data: bytes) -> bool:
        """This skips aiohttp's layers, and makes one send."""
        if not (self._outlet and 0 < len(data) < _PIECE and self._outlet.is_free()):
            return False
        self._outlet.write(data)
        self._latest = data
        return True

    async def _write(self, data: bytes) -> None:
        assert self.response is not None
        for part in sse.split(data) if self._head and self._head.chunk_per_event else [data]:
            for start in range(0, len(part), _PIECE):
                await self._in_time(self.response.write(memoryview(part)[start : start + _PIECE]))
        self._latest = data or self._latest
        self._written += len(data)

    async def _finish(self, unsent: int) -> None:
        assert self.response is not None
        ending = self.response.write_eof()
        await (ending if self._cannot_block(unsent) else self._in_time(ending))

    async def _in_time(self, writing: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await writing
        except TimeoutError:
            raise ReaderStalledError from None

    def _cannot_block(self, size: int) -> bool:
        """Most writes are too small to block, and so need no timer."""
        transport = self._request.transport
        return transport is not None and transport.get_write_buffer_size() + size < _PIECE // 2


def _outlet_to(transport: asyncio.Transport, *, chunk_per_event: bool) -> Outlet:
    def is_free() -> bool:
        return not (transport.is_closing() or transport.get_write_buffer_size())

    def write_chunk(data: bytes) -> None:
        cork.write(transport, _CHUNK % (len(data), data))

    def write_events(events: bytes) -> None:
        cork.write(transport, b"".join([_CHUNK % (len(each), each) for each in sse.split(events)]))

    return Outlet(is_free, write_events if chunk_per_event else write_chunk)
