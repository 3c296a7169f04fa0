"""Read a request's body, within limits of size, memory and time."""

import asyncio
import io
import time

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from llama_gateway.errors import GatewayError
from llama_gateway.limits import BODY_BYTES, MIB
from llama_gateway.planning.budget import Lease, body_cost

_SLOWEST_BYTES_PER_SECOND = 8 * 1024


async def read_body(request: web.BaseRequest, memory: Lease, timeout: float) -> bytes:
    """Read all of it before queueing, since an unread body would hide a disconnect."""
    if not request.body_exists:
        return b""
    content, began = request.content, time.monotonic()
    if not content.is_eof():
        _invite(request, memory)
    body, size = io.BytesIO(), 0  # Unlike joining chunks, this never holds a second copy.
    try:
        while not content.at_eof():
            if not (chunk := content.read_nowait()):
                earned = size / _SLOWEST_BYTES_PER_SECOND - (time.monotonic() - began)
                async with asyncio.timeout(timeout + min(0, earned)):
                    chunk = await content.readany()
            before, size = size, size + len(chunk)
            _check_size(size)
            # Memory is reserved as bytes arrive, so that a false Content-Length takes none.
            memory.reserve(body_cost(size) - body_cost(before))
            body.write(chunk)
    except TimeoutError:
        message = (
            f"The body stopped or trickled after {size} bytes. Send all that Content-Length "
            f"promises, without pausing for {timeout:g} s."
        )
        raise GatewayError(408, "upload_stalled", message) from None
    except (web.RequestPayloadError, HttpProcessingError):
        message = "The body's chunked framing is broken. Check the client's HTTP library."
        raise GatewayError(400, "invalid_framing", message) from None
    return body.getvalue()


def _invite(request: web.BaseRequest, memory: Lease) -> None:
    """Refuse a body that is too large before it is sent, or else tell the caller to send it."""
    declared = request.content_length or 0
    _check_size(declared)
    memory.check(body_cost(declared))
    expects = request.headers.get("Expect", "").lower() == "100-continue"
    transport = request.transport
    if expects and request.version >= HttpVersion11 and transport and not transport.is_closing():
        transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


def _check_size(size: int) -> None:
    if size > BODY_BYTES:
        message = f"The body is over {BODY_BYTES // MIB} MiB. Split it into smaller requests."
        raise GatewayError(413, "body_too_large", message)
