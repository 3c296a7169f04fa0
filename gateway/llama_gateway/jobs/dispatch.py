"""Decide which job a request is, and run it."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from multidict import CIMultiDict

from llama_gateway import limits
from llama_gateway.errors import GatewayError
from llama_gateway.jobs import shapes
from llama_gateway.jobs.batch import answer_records
from llama_gateway.jobs.forward import with_blame
from llama_gateway.jobs.job import Job, with_body
from llama_gateway.jobs.workers import offload
from llama_gateway.payloads import blobs, images, lines, multipart, text
from llama_gateway.payloads.documents import EXAMPLE
from llama_gateway.proxy.buffers import weight
from llama_gateway.proxy.headers import media_type_of
from llama_gateway.proxy.routes import Api, Encoding, Route
from llama_gateway.proxy.types import Pipeline, Reply
from llama_gateway.settings import Settings

Opening = AbstractAsyncContextManager[Reply]


@dataclass(slots=True)
class Incoming:
    """A POST to /invocations or to a route of the table, read but not yet understood."""

    route: Route | None  # None on /invocations without `route=`
    body: bytes  # as sent: Content-Encoding still applies
    headers: CIMultiDict[str]  # end-to-end fields only; the job's to change
    query: str
    invocation: bool  # came through /invocations


@asynccontextmanager
async def dispatch(
    incoming: Incoming, pipeline: Pipeline, settings: Settings
) -> AsyncIterator[Reply]:
    job = Job(pipeline, settings, incoming.headers, incoming.query, len(incoming.body))
    async with await _choose(job, incoming) as reply:
        if not (incoming.invocation and _needs_newline(reply)):
            yield reply
        elif reply.chunks is None:
            yield with_body(reply, reply.body + b"\n")
        else:
            reply.headers.popall("Content-Length", None)
            async with aclosing(_end_with_newline(reply.chunks)) as chunks:
                yield replace(reply, chunks=chunks)


async def _choose(job: Job, incoming: Incoming) -> Opening:
    route, body = incoming.route, incoming.body
    if route is not None and route.encoding is Encoding.RAW:
        return _pass_on(job, route, body)
    coding = job.headers.popall("Content-Encoding", [""])[-1]
    if coding or body.startswith(text.GZIP_MAGIC):
        body = await offload(limits.BODY_BYTES, text.inflate, body, coding)
        job.reserve(weight(len(body)))
    content_type = job.headers.get("Content-Type", "")
    media_type = media_type_of(job.headers)

    # Labels are often wrong, and the engine may read one differently. What looks like JSON is
    # therefore always checked as JSON.
    looks_like_json = body.startswith(b"{") or (
        await offload(len(body), text.first_byte, body) in (b"{", b"[")
    )
    if not looks_like_json and (opening := _choose_for_file(job, route, body, media_type)):
        return opening
    decoded = await offload(len(body), text.to_utf8, body, content_type)
    if decoded is not body:
        job.reserve(len(decoded))
    if incoming.invocation:
        return await _choose_for_invocation(job, route, decoded, media_type)
    return await _choose_for_json(job, incoming.route, await job.parse(decoded), decoded)


def _choose_for_file(job: Job, route: Route | None, body: bytes, media_type: str) -> Opening | None:
    if media_type.startswith("multipart/"):
        if route is None:
            message = (
                "A multipart body needs a route. Name it in the custom attributes, "
                "as in route=/v1/audio/transcriptions."
            )
            raise GatewayError(400, "route_required", message)
        return _pass_on(job, route, body)
    kind = blobs.sniff(body)
    real_type = kind.media_type if kind else media_type
    if route is None and kind and kind.name == "PDF":
        raise images.unreadable(kind)
    if route is None and "image/" in (real_type[:6], media_type[:6]):
        is_base64 = kind is None and body.isascii()
        return shapes.run(job, None, {"image": body.decode() if is_base64 else body}, None)
    if route is not None and route.api is Api.TRANSCRIPTION and real_type.startswith("audio/"):
        form, job.headers["Content-Type"] = multipart.build([multipart.file_part("file", body)])
        job.reserve(len(form))
        return _pass_on(job, route, form)
    return None


async def _choose_for_invocation(
    job: Job, route: Route | None, body: bytes, media_type: str
) -> Opening:
    is_lines = media_type != "application/json" and lines.is_declared(media_type)
    if not is_lines or body.startswith(b"["):
        try:
            value = await job.parse(body)
        except GatewayError as error:
            if error.status >= 429:
                raise
            if not (is_lines or await offload(len(body), lines.holds_records, body)):
                raise
        else:
            if lines.is_batch_record(value):
                return answer_records(job, route, [value])
            if _is_array_of_records(value):
                return answer_records(job, route, value, as_array=not is_lines)
            return await _choose_for_json(job, route, value, body)
    await offload(len(body), lines.check_count, body)
    return answer_records(job, route, lines.split(body))


def _is_array_of_records(value: Any) -> bool:
    """A bare list of messages is not one: its sender needs a hint, not an error for each."""
    return type(value) is list and bool(value) and type(value[0]) is dict and "role" not in value[0]


async def _choose_for_json(job: Job, route: Route | None, value: Any, body: bytes) -> Opening:
    if type(value) is str and value[:64].lstrip().startswith("{"):  # json.dumps, then a serializer
        body = value.encode()
        value = await job.parse(body)
    if type(value) is dict:
        return shapes.run(job, route, value, body)
    if route is not None and route.encoding is Encoding.JSON and route.api is Api.OTHER:
        return job.open(route, body)
    raise GatewayError(400, "invalid_json", f"The body must be a JSON object such as {EXAMPLE}.")


@asynccontextmanager
async def _pass_on(job: Job, route: Route, body: bytes) -> AsyncIterator[Reply]:
    async with job.open(route, body, content_type=None) as reply:
        yield with_blame(reply, job.pipeline.features(route))


def _needs_newline(reply: Reply) -> bool:
    """Some clients wait for ever for the end of the last line. Whole events end in one already."""
    media_type = reply.headers.get("Content-Type", "")
    is_text = "json" in media_type or media_type.startswith("text/")
    if not is_text or "Content-Encoding" in reply.headers:
        return False
    if reply.chunks is None:
        return bool(reply.body) and not reply.body.endswith(b"\n")
    return not media_type.startswith("text/event-stream")


async def _end_with_newline(chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    last = b""
    async for chunk in chunks:
        last = chunk or last
        yield chunk
    if not last.endswith(b"\n"):
        yield b"\n"
