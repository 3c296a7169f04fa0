"""What is tried, and which endings are right."""

import asyncio
import math
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random

import orjson

from bench.limits import bodies, documents
from bench.servers import Server
from llama_gateway import limits
from llama_gateway.tools.load.client import Client, closed_loop
from llama_gateway.tools.load.prompts import question
from llama_gateway.tools.load.result import DROPPED, GAVE_UP, Result
from tests.support.real_models import chat_model, embedding_model, vision_folder

CLIENT_TIMEOUT = 3  # LLAMA_GATEWAY_CLIENT_TIMEOUT, so that a stall need not last a minute
_PATIENCE = 120
_LINES = {"Content-Type": "application/jsonlines"}
_SIDE = math.isqrt(limits.IMAGE_PIXELS)
_WEBP_SIDE = math.isqrt(limits.IMAGE_PIXELS // 2)

Action = Callable[[Server, Client], Awaitable[list[Result]]]


@dataclass(frozen=True)
class Attempt:
    label: str
    action: Action
    expected: Collection[int | str]  # statuses, or DROPPED
    model: Callable[[], Path] = chat_model


async def _pieces(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), limits.MIB):
        yield body[start : start + limits.MIB]


def _post(
    make: Callable[[], bytes],
    headers: Mapping[str, str] | None = None,
    *,
    times: int = 1,
    chunked: bool = False,
) -> Action:
    async def action(_: Server, client: Client) -> list[Result]:
        body = make()
        sent = {**(headers or {}), **({} if chunked else {"Content-Length": str(len(body))})}
        posts = (client.post(_pieces(body), False, _PATIENCE, sent) for _ in range(times))
        return await asyncio.gather(*posts)

    return action


async def _distinct_prompts(count: int, _: Server, client: Client) -> list[Result]:
    """The engine's default prompt cache would keep over 3 MB for each of these."""
    rng = Random(1)
    return await closed_loop(client.send, (question(rng, 120, 4) for _ in range(count)), 4)


async def _records(count: int, _: Server, client: Client) -> list[Result]:
    result = await client.post(bodies.records(count), True, 5 * _PATIENCE, _LINES)
    if result.records != count:
        result.fail(f"{result.records} lines")
    return [result]


def _head(length: int) -> bytes:
    return (
        "POST /invocations HTTP/1.1\r\nHost: localhost\r\nX-Request-Id: stalled\r\n"
        f"Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n"
    ).encode()


async def _stall_sending(sent: bytes, server: Server, _: Client) -> list[Result]:
    result = Result()
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(sent)
    try:
        if line := await asyncio.wait_for(reader.readline(), 5 * CLIENT_TIMEOUT):
            result.status = int(line.split()[1])
        else:
            result.fail(DROPPED)
    except OSError as error:
        result.fail(GAVE_UP if isinstance(error, TimeoutError) else DROPPED)
    writer.close()
    return [result.end()]


async def _stall_reading(server: Server, _: Client) -> list[Result]:
    """Log-probabilities make the stream larger than any socket buffer. None of it is read."""
    request = question(Random(1), 8, 1500, stream=True) | {"logprobs": True, "top_logprobs": 500}
    body = orjson.dumps(request)
    result = Result()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(_head(len(body)) + body)
        while result.end().seconds < _PATIENCE and result.ok:
            await asyncio.sleep(0.1)
            for line in server.logged_requests():
                if line["id"] == "stalled":
                    result.code = line["outcome"]
                    result.fail(DROPPED)
    result.fail(GAVE_UP)
    return [result]


def attempts(scale: float) -> dict[str, Attempt]:
    thousand = max(1, round(1000 * scale))
    gzip = {"Content-Encoding": "gzip"}

    def lines(count: int) -> Attempt:
        return Attempt(f"{count:,} records", partial(_records, count), [200], embedding_model)

    def picture(label: str, side: int, mode: str, kind: str, status: int) -> Attempt:
        action = _post(partial(bodies.picture, side, mode, kind))
        return Attempt(f"{label}, {side:,} pixels square", action, [status], vision_folder)

    return {
        "oversized": Attempt("Body too large", _post(bodies.oversized), [413]),
        "chunked": Attempt("The same, chunked", _post(bodies.oversized, chunked=True), [413]),
        "gzip-bomb": Attempt("4 GiB in gzip", _post(bodies.gzip_bomb, gzip), [413]),
        "largest": Attempt("Largest body, ASCII", _post(bodies.largest), [200]),
        "largest-utf8": Attempt(
            "Largest body, mixed scripts", _post(partial(bodies.largest, "ab\\né漢😀")), [200]
        ),
        "most-values": Attempt("Largest body, most values", _post(bodies.most_values), [200]),
        "longest-prompt": Attempt(
            "Largest body, all prompt", _post(bodies.longest_prompt), [400, 413]
        ),
        "many-bodies": Attempt(
            "32 largest bodies at once", _post(bodies.largest, times=32), [200, 429, 503]
        ),
        "deep": Attempt(
            "JSON too deep", _post(partial(bodies.nested, limits.JSON_DEPTH + 1)), [400]
        ),
        "deepest": Attempt("Largest body, all nesting", _post(bodies.nested), [400, 413]),
        "values": Attempt("Too many values", _post(bodies.too_many_values), [413]),
        "records": Attempt("Too many records", _post(bodies.too_many_records, _LINES), [413]),
        "images": Attempt("Too many images", _post(bodies.too_many_images), [413], vision_folder),
        "pixel-bomb": picture("Pixel bomb", 2 * _SIDE, "1", "png", 400),
        "largest-png": picture("Largest PNG", _SIDE, "RGB", "png", 200),
        "largest-webp": picture("Largest WebP", _WEBP_SIDE, "RGB", "webp", 200),
        "pdf": Attempt(
            "OCR of 10 pages, then of 100", documents.ten_and_a_hundred_pages, [200], vision_folder
        ),
        "stalled-head": Attempt(
            "Sender stalls in the headers", partial(_stall_sending, _head(9)[:40]), [408, DROPPED]
        ),
        "stalled-body": Attempt(
            "Sender stalls in the body", partial(_stall_sending, _head(9) + b"{"), [408]
        ),
        "stalled-reader": Attempt("Reader stalls", _stall_reading, [DROPPED]),
        "few-lines": lines(thousand),
        "many-lines": lines(10 * thousand),
        "kserve": Attempt(
            f"{thousand:,} distinct prompts", partial(_distinct_prompts, thousand), [200]
        ),
    }
