"""A stand-in for SageMaker Runtime's two invoke calls, in front of any container."""

import asyncio
import io
import json
import logging
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from llama_gateway.tools.sagemaker import eventstream

logger = logging.getLogger(__name__)

_AMZN = "X-Amzn-SageMaker-"
_ATTRIBUTES = _AMZN + "Custom-Attributes"
# SageMaker drops every other header, Authorization and Retry-After among them.
_TO_CONTAINER = ("Content-Type", _ATTRIBUTES, _AMZN + "Inference-Id", _AMZN + "Session-Id")
_TO_CONTAINER_PLAIN = (*_TO_CONTAINER, "Accept", _AMZN + "Target-Model")
_TO_CONTAINER_STREAM = (*_TO_CONTAINER, _AMZN + "Accept")
_TO_CALLER = ("Content-Type", _ATTRIBUTES, _AMZN + "New-Session-Id", _AMZN + "Closed-Session-Id")
_VARIANT = {"x-Amzn-Invoked-Production-Variant": "AllTraffic"}
_HEADER_CHARACTERS = 1024
_MESSAGE_CHARACTERS = 2048


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 6 * 1024 * 1024
    invoke_seconds: float = 60
    stream_seconds: float = 480


def _aws_error(status: type[web.HTTPError], kind: str, message: str, **fields: object) -> Exception:
    body = json.dumps({"Message": message, **fields})
    return status(text=body, content_type="application/json", headers={"x-amzn-ErrorType": kind})


def _invalid(message: str) -> Exception:
    return _aws_error(web.HTTPBadRequest, "ValidationError", message)


def _model_error(status: int, text: str) -> Exception:
    """`status` is the container's, or 0 if it gave no usable answer."""
    side = "client" if 400 <= status < 500 else "server"
    text = text[:_MESSAGE_CHARACTERS]
    message = f'Received {side} error ({status}) from primary with message "{text}".'
    original = {"OriginalStatusCode": status, "OriginalMessage": text}
    return _aws_error(web.HTTPFailedDependency, "ModelError", message, **original)


def runtime_app(
    target: str, *, scramble_seed: int | None = None, limits: Limits | None = None
) -> web.Application:
    """Every endpoint name leads to `target`. Signatures are not checked."""
    runtime = _Runtime(target.rstrip("/") + "/invocations", scramble_seed, limits or Limits())
    app = web.Application(client_max_size=0)
    app.cleanup_ctx.append(runtime.connect)
    app.on_response_prepare.append(_identify)
    app.router.add_post("/endpoints/{name}/invocations", runtime.invoke)
    app.router.add_post("/endpoints/{name}/invocations-response-stream", runtime.stream)
    app.router.add_route("*", "/{path:(?s:.*)}", _unknown_operation)
    return app


async def _unknown_operation(_: web.Request) -> web.Response:
    message = "Only InvokeEndpoint and InvokeEndpointWithResponseStream are served here."
    raise _aws_error(web.HTTPNotFound, "UnknownOperationException", message)


async def _identify(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["x-amzn-RequestId"] = str(uuid.uuid4())
    logger.info("%s %r %d", request.method, request.path, response.status)


@dataclass
class _Runtime:
    url: str
    scramble_seed: int | None
    limits: Limits

    async def connect(self, _: web.Application) -> AsyncIterator[None]:
        # llama-server drops a connection after a stream and POSTs are not retried, so reuse none.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )
        async with self._session:
            yield

    async def invoke(self, request: web.Request) -> web.Response:
        body = await self._accept(request, _TO_CONTAINER_PLAIN)
        try:
            async with (
                asyncio.timeout(self.limits.invoke_seconds),
                await self._send(body, _only(request.headers, _TO_CONTAINER_PLAIN)) as answer,
            ):
                content = await _read(answer.content, self.limits.body_bytes)
        except (TimeoutError, aiohttp.ClientError) as error:
            raise self._no_answer(error, self.limits.invoke_seconds) from None
        if len(content) > self.limits.body_bytes:
            raise _model_error(0, f"The answer is over {self.limits.body_bytes} bytes.")
        return web.Response(body=content, headers=_only(answer.headers, _TO_CALLER) | _VARIANT)

    async def stream(self, request: web.Request) -> web.StreamResponse:
        body = await self._accept(request, _TO_CONTAINER_STREAM)
        deadline = asyncio.get_running_loop().time() + self.limits.stream_seconds
        try:
            async with asyncio.timeout_at(deadline):
                answer = await self._send(body, _only(request.headers, _TO_CONTAINER_STREAM))
        except (TimeoutError, aiohttp.ClientError) as error:
            raise self._no_answer(error, self.limits.stream_seconds) from None
        response = web.StreamResponse(headers=_only(answer.headers, (_ATTRIBUTES,)) | _VARIANT)
        response.content_type = eventstream.CONTENT_TYPE
        if content_type := answer.headers.get("Content-Type"):
            response.headers[_AMZN + "Content-Type"] = content_type
        async with answer:
            with suppress(ConnectionError):  # The caller has left.
                await response.prepare(request)
                async for frames in self._frames(answer.content, deadline):
                    await response.write(frames)
        return response

    async def _frames(self, content: aiohttp.StreamReader, deadline: float) -> AsyncIterator[bytes]:
        seed = self.scramble_seed
        scrambler = None if seed is None else eventstream.Scrambler(seed)
        ending = b""
        try:
            while data := await _read_some(content, deadline):
                parts = scrambler.feed(data) if scrambler else [data]
                yield b"".join(map(eventstream.payload_frame, parts))
        except TimeoutError:
            reason = f"The stream took over {self.limits.stream_seconds:g} s."
            ending = eventstream.error_frame("ModelInvocationTimeExceeded", reason)
        except aiohttp.ClientError:
            reason = "The container closed the connection before the stream's end."
            ending = eventstream.error_frame("StreamBroken", reason)
        rest = scrambler.finish() if scrambler else []
        yield b"".join(map(eventstream.payload_frame, rest)) + ending

    async def _accept(self, request: web.Request, names: tuple[str, ...]) -> bytes:
        """The body of a request that is within SageMaker's limits, which boto3 does not check."""
        for name, value in _only(request.headers, names).items():
            if len(value) > _HEADER_CHARACTERS or not value.isascii():
                raise _invalid(f"{name} takes at most {_HEADER_CHARACTERS} ASCII characters.")
        body = await _read(request.content, self.limits.body_bytes)
        if len(body) > self.limits.body_bytes:
            while await request.content.readany():  # boto3 sends it all before it reads a reply.
                pass
            raise _invalid(f"The body is over SageMaker's {self.limits.body_bytes} bytes.")
        return body

    async def _send(self, body: bytes, headers: dict[str, str]) -> aiohttp.ClientResponse:
        payload = aiohttp.BytesIOPayload(io.BytesIO(body), disposition=None)
        answer = await self._session.post(
            self.url, data=payload, headers=headers, allow_redirects=False
        )
        if answer.status < 300:
            return answer
        async with answer:
            text = await _read(answer.content, 4 * _MESSAGE_CHARACTERS)
        raise _model_error(answer.status, text.decode(errors="replace"))

    def _no_answer(self, error: Exception, seconds: float) -> Exception:
        if isinstance(error, aiohttp.ClientConnectorError):
            return _model_error(0, f"Nothing answers at {self.url}. Start it, or change --target.")
        if isinstance(error, TimeoutError):
            return _model_error(0, f"The invocation timed out after {seconds:g} s.")
        return _model_error(0, "The container closed the connection without a whole answer.")


def _only(headers: Mapping[str, str], names: tuple[str, ...]) -> dict[str, str]:
    return {name: headers[name] for name in names if name in headers}


async def _read(content: aiohttp.StreamReader, limit: int) -> bytes:
    """The whole body, or its start once that is longer than `limit`."""
    body = bytearray()
    while len(body) <= limit and (data := await content.readany()):
        body += data
    return bytes(body)


async def _read_some(content: aiohttp.StreamReader, deadline: float) -> bytes:
    async with asyncio.timeout_at(deadline):
        return await content.readany()
