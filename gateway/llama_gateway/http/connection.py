"""aiohttp's low-level server, set up for a proxy.

It has no router, so one handler sees every path, and sends no 100 Continue before the key check.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from llama_gateway.http.accept import Pacer

_IDLE_SECONDS = 3630  # This is above any load balancer's timeout, so that it closes first.
_LEAST_IDLE_SECONDS = 1  # A connection that is idle for less may be about to send its request.

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class HttpServer(web.Server):
    def __init__(self, handler: Handler, header_timeout: float, most_connections: int) -> None:
        super().__init__(self._handle, handler_cancellation=True)
        self.room = most_connections
        self._handler = handler
        self._header_timeout = header_timeout
        self._departures = Pacer()
        self._idle_since: dict[web.RequestHandler, float] = {}  # The oldest comes first.

    def __call__(self) -> web.RequestHandler:
        return _Connection(self, self._header_timeout, self._departures)

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self.room -= 1
        self._idle_since[handler] = time.monotonic()

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        super().connection_lost(handler, exc)
        self.room += 1
        self._idle_since.pop(handler, None)

    def close_idlest(self) -> bool:
        connection = next(iter(self._idle_since), None)
        if not connection or time.monotonic() - self._idle_since[connection] < _LEAST_IDLE_SECONDS:
            return False
        del self._idle_since[connection]
        connection.force_close()
        return True

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = request.protocol
        assert isinstance(connection, _Connection)
        connection.serving = True
        connection.stop_header_timer()
        self._idle_since.pop(connection, None)
        try:
            return await self._handler(request)
        finally:
            connection.serving = False
            if connection.transport:
                self._idle_since[connection] = time.monotonic()


class _Connection(web.RequestHandler):
    """Closes when a request's headers begin and never end, for which aiohttp has no limit."""

    def __init__(self, server: web.Server, header_timeout: float, departures: Pacer) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=_IDLE_SECONDS,
            auto_decompress=False,  # The API layer inflates bodies, within limits.
            access_log=None,  # type: ignore[arg-type]
        )
        self.serving = False
        self._header_timeout = header_timeout
        self._departures = departures
        self._header_timer: asyncio.TimerHandle | None = None

    def data_received(self, data: bytes) -> None:
        if data and not self.serving and self._header_timer is None:
            loop = asyncio.get_running_loop()
            self._header_timer = loop.call_later(self._header_timeout, self.force_close)
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        self.stop_header_timer()
        if self.serving:  # A burst of callers also times out in a burst, so pace the clean-up.
            self._departures.add(partial(super().connection_lost, exc))
        else:
            super().connection_lost(exc)

    def stop_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None
