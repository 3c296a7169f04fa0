"""One try at a call: send it, and read until there is something to give the caller."""

import errno
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from urllib.parse import quote

import orjson
from multidict import CIMultiDict

from llama_gateway.errors import BackendError, GatewayError
from llama_gateway.limits import BODY_BYTES
from llama_gateway.proxy import sse
from llama_gateway.proxy.admission.ticket import Ticket
from llama_gateway.proxy.backend import Backend
from llama_gateway.proxy.clients.types import Body, Response, StalledError, UnreachableError
from llama_gateway.proxy.headers import end_to_end, media_type_of
from llama_gateway.proxy.reassembly import STREAMING, Assembly
from llama_gateway.proxy.relay import json_reply
from llama_gateway.proxy.routes import EXTENSIBLE
from llama_gateway.proxy.types import Call, Reply
from llama_gateway.proxy.usage import Tally, Usage, total

KeepAlive = Callable[[Reply, bytes], Awaitable[None]]

_OVERFLOW = "Context size has been exceeded"
_UNSTREAMABLE = "Invalid diff"  # its parser changed its mind about text already sent
_LONG_PROMPT = 128  # tokens
_EXIT_NOTICE_SECONDS = 2
_DOZE_AFTER = 4  # tokens; a doze costs as much as waking for a few
_DOZE_SECONDS = 0.2


class RetryableError(Exception):
    """The attempt failed with nothing given to the caller. `reason` is a metric label."""

    def __init__(self, reason: str, error: GatewayError) -> None:
        self.reason = reason  # unsent, crash, broken, overflow or inexact
        self.error = error  # for the caller, if there is no further attempt


class Attempt:
    def __init__(
        self,
        backend: Backend,
        call: Call,
        ticket: Ticket,
        on_gap: Callable[[float], None],
        keep_alive: KeepAlive | None,
    ) -> None:
        """Without `keep_alive`, a stream's comments are dropped."""
        self.complete = False
        self.delivered = False
        self._backend = backend
        self._call = call
        self._ticket = ticket
        self._on_gap = on_gap
        self._keep_alive = keep_alive
        self._run = backend.supervisor.restarts if backend.supervisor else 0
        self._response: Response | None = None
        self._assembly: Assembly | None = None
        self._tally = Tally()
        self._framer = sse.Framer()
        self._error: BackendError | None = None
        self._hides_progress = False

    async def start(self, *, reassemble: bool) -> Reply:
        """Raises RetryableError, or GatewayError for what another try would not mend."""
        ticket = self._ticket
        ticket.usage, ticket.may_linger = Usage(), not (reassemble or ticket.streaming)
        response = await self._send(self._body(reassemble))
        ticket.may_linger = False
        headers = end_to_end(response.headers)
        try:
            if media_type_of(headers) != "text/event-stream" or response.status != 200:
                reply = await self._plain(response, headers)
            elif reassemble:
                reply = await self._reassembled(headers)
            else:
                reply = await self._streamed(headers)
        except BackendError as error:
            self._check_retryable(error)
            if not reassemble:
                raise
            reply = json_reply(error.as_json(), error.status)
        self.delivered = True
        return reply

    def close(self) -> None:
        ticket = self._ticket
        self._backend.in_flight.discard(ticket)
        if parts := self._assembly.usages() if self._assembly else self._tally.usages():
            ticket.usage = total(parts, ticket.demand.choices)
        if self._response:
            self._response.close()

    def _body(self, reassemble: bool) -> Body:
        """The caller's, with our members added. Of a repeated name the engine takes the last."""
        call, ticket = self._call, self._ticket
        members = dict(STREAMING) if reassemble else {}
        if ticket.placed and ticket.slot:
            members["id_slot"] = ticket.slot.number
        streams = reassemble or (ticket.streaming and call.route.api in EXTENSIBLE)
        if streams and ticket.demand.prompt > _LONG_PROMPT and call.document:
            # An event after each batch lets the engine notice that the caller has left.
            members["return_progress"] = True
            self._hides_progress = reassemble or not call.document.get("return_progress")
        if not (members and call.document):
            return [call.body]
        return [memoryview(call.body)[: call.body.rindex(b"}")], b"," + orjson.dumps(members)[1:]]

    async def _send(self, body: Body) -> Response:
        call = self._call
        target = quote(call.route.path) + (f"?{call.query}" if call.query else "")
        # Another program's long poll, or a tool that the engine runs, may rightly stay silent.
        is_metadata = self._backend.engine is not None and call.route.replayable
        self._ticket.on_backend = call.route.queued or is_metadata
        self._backend.in_flight.add(self._ticket)
        try:
            self._response = await self._backend.upstream.send(
                call.method, target, call.headers, body
            )
        except UnreachableError as error:
            self._backend.in_flight.discard(self._ticket)
            if error.errno in (errno.ECONNREFUSED, errno.ENOENT):
                await self._replace_if_deaf()
            message = (
                f"Backend '{self._backend.name}' accepts no connection. Check that it is "
                "running at its configured address, then send the request again."
            )
            raise RetryableError("unsent", GatewayError(502, "unreachable", message)) from None
        except OSError as error:
            raise await self._broken(error) from None
        return self._response

    async def _read(self) -> bytes:
        assert self._response is not None
        self._ticket.on_backend = self._call.route.queued
        try:
            data = await self._response.read()
        except OSError as error:
            raise await self._broken(error) from None
        self._ticket.on_backend = False
        return data

    async def _replace_if_deaf(self) -> None:
        supervisor = self._backend.supervisor
        if supervisor and not await supervisor.has_ended(self._run, _EXIT_NOTICE_SECONDS):
            supervisor.replace("stopped listening, and was killed.")
            await supervisor.has_ended(self._run, _EXIT_NOTICE_SECONDS)

    async def _broken(self, cause: Exception) -> Exception:
        name, supervisor = self._backend.name, self._backend.supervisor
        if isinstance(cause, StalledError):
            message = (
                f"Backend '{name}' has stopped answering. Check that server; if it is only slow, "
                "raise LLAMA_GATEWAY_STALL_TIMEOUT."
            )
            return GatewayError(504, "backend_stalled", message)
        if supervisor and await supervisor.has_ended(self._run, _EXIT_NOTICE_SECONDS):
            reason, code = "crash", "engine_crashed"
            what = "crashed while it ran this request, and is being restarted"
        else:
            reason, code, what = "broken", "connection_lost", "dropped the connection"
        message = (
            f"Backend '{name}' {what}. Send the request again; if that fails too, try a "
            "smaller one and read the server's log."
        )
        error = GatewayError(502, code, message)
        return error if self.delivered else RetryableError(reason, error)

    def _check_retryable(self, error: BackendError) -> None:
        if self._backend.engine and error.message.startswith(_OVERFLOW):
            raise RetryableError("overflow", error)
        if self._assembly and error.message.startswith(_UNSTREAMABLE):
            raise RetryableError("inexact", error)

    async def _plain(self, response: Response, headers: CIMultiDict[str]) -> Reply:
        """Text is held until it is whole, so that a crash can be hidden. Media streams through."""
        hold = self._backend.engine is not None or media_type_of(headers) == "application/json"
        declared = response.headers.get("Content-Length")
        chunks, size = [], 0
        while chunk := await self._read():
            chunks.append(chunk)
            size += len(chunk)
            if not hold or size > BODY_BYTES:
                if declared:
                    headers["Content-Length"] = declared
                return Reply(response.status, headers, chunks=self._bytes(b"".join(chunks)))
        body = b"".join(chunks)
        if self._call.method == "HEAD" and declared:
            headers["Content-Length"] = declared
        if self._call.route.queued:
            if response.status == 500 and _OVERFLOW.encode() in body:
                self._check_retryable(BackendError({"code": 500, "message": _OVERFLOW}))
            if response.status == 200:  # an error may come from a thread that is not stuck
                self.complete = True
                self._backend.watchdog.progressed()
                self._ticket.usage.read_body(body)
        elif not self._backend.queue.running:  # else it says nothing of inference
            self._backend.watchdog.progressed()
        return Reply(response.status, headers, body)

    async def _bytes(self, chunk: bytes) -> AsyncIterator[bytes]:
        while chunk:
            if self._call.route.queued:
                self._backend.watchdog.progressed()
            yield chunk
            chunk = await self._read()
        self.complete = True

    async def _reassembled(self, headers: CIMultiDict[str]) -> Reply:
        assembly = self._assembly = Assembly(self._call.route.api, self._call.document or {})
        while events := await self._events():
            for record in sse.records(events):
                assembly.add(record)
            if self._response and self._ticket.usage.generated >= _DOZE_AFTER:
                await self._response.doze(_DOZE_SECONDS)
        if not assembly.is_exact() and self._has_time_to_repeat():
            message = "The engine's stream ended early. Send the request again."
            raise RetryableError("inexact", GatewayError(502, "bad_backend_answer", message))
        self.complete = True
        headers["Content-Type"] = "application/json; charset=utf-8"
        headers.popall("X-Accel-Buffering", None)
        return Reply(200, headers, assembly.answer())

    def _has_time_to_repeat(self) -> bool:
        ticket, now = self._ticket, time.monotonic()
        return ticket.deadline is None or ticket.deadline - now > now - (ticket.started or now)

    async def _streamed(self, headers: CIMultiDict[str]) -> Reply:
        reply = Reply(200, headers)
        while (first := await self._events()) and not sse.has_data(first):
            if self._keep_alive:
                await self._keep_alive(reply, first)
        reply.chunks = self._stream(first)
        return reply

    async def _stream(self, events: bytes) -> AsyncIterator[bytes]:
        while events:
            several = self._ticket.demand.slots > 1
            if several or b'"timings"' in events or b'"usage"' in events:
                for record in sse.records(events):
                    self._tally.read(record)
            if self._keep_alive or (events := sse.without_comments(events)):
                yield events
            events = await self._events()
        self.complete = True

    async def _events(self) -> bytes:
        """The next whole events, or nothing at the end. Raises where the stream has an error."""
        events = b""
        while not events:
            if self._error:
                raise self._error
            if data := await self._read():
                events = self._framer.feed(data)
            elif self._framer.pending.strip():  # a last event without its blank line
                events = self._framer.feed(b"\n\n")
            else:
                return b""
            events, error = sse.find_error(events)
            self._error = BackendError(error) if error is not None else None
            if (output := sse.without_progress(events)) is not events:
                self._backend.watchdog.progressed()
            if sse.has_data(output):
                self._note_token(output)
            if self._hides_progress:
                events = output
        return events

    def _note_token(self, events: bytes) -> None:
        now, ticket = time.monotonic(), self._ticket
        self._backend.watchdog.progressed()
        if ticket.first_token is None:
            ticket.first_token = now
            ticket.usage.generated = 1
        elif tokens := sse.count_tokens(events):
            for _ in range(tokens):  # those that arrive together share the time
                self._on_gap((now - ticket.last_token) / tokens)
            ticket.usage.generated += tokens  # an estimate, until the engine gives its own count
        ticket.last_token = now
