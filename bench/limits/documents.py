"""OCR of a short PDF and then of a long one, which must take no more memory."""

import asyncio
from contextlib import suppress
from random import Random

import orjson
import psutil

from bench.servers import MB, Server, peak_mb
from llama_gateway.tools.load.client import Client
from llama_gateway.tools.load.prompts import words
from llama_gateway.tools.load.result import Result
from tests.support import pdfs
from tests.support.pictures import b64

_SECONDS_A_PAGE = 60
_MOST_GROWTH = 8 * MB  # Ninety more pages, if they were kept, would take over five times this.


def _report(pages: int) -> str:
    """Letter pages full of text. They are alike, so that the engine answers from its cache."""
    rng = Random(0)
    box, _ = pdfs.page(width=612, height=792)
    lines = b" ".join(b"(%s) '" % words(rng, 14).encode() for _ in range(55))
    return str(b64(pdfs.build(*[(box, b"BT /F 10 Tf 12 TL 50 740 Td %s ET" % lines)] * pages)))


def _reader_mb(gateway: psutil.Process) -> float:
    for child in gateway.children():
        with suppress(psutil.Error, OSError, IndexError):  # It may end while we look.
            if "pdf_worker" in child.cmdline()[-1]:
                return peak_mb(child)
    return 0


async def _read(pages: int, server: Server) -> tuple[Result, float]:
    """The result, and the peak bytes of the gateway and its PDF reader together."""
    request = {"image": _report(pages), "max_tokens": 1}
    result, patience = Result(), pages * _SECONDS_A_PAGE
    reading = asyncio.create_task(asyncio.to_thread(server.call, "/invocations", request, patience))
    reader = 0.0
    while not (await asyncio.wait([reading], timeout=0.1))[0]:
        reader = max(reader, _reader_mb(server.process))
    result.status, body = reading.result()
    (answer,) = orjson.loads(body)["results"] if result.status == 200 else [{}]
    if "text" not in answer or len(answer["pages"]) != pages:
        result.fail("pages are missing")
    gateway = peak_mb(server.process)
    result.code = f"{pages} pages: gateway {gateway:.0f} MB, reader {reader:.0f} MB"
    return result.end(), (gateway + reader) * MB


async def ten_and_a_hundred_pages(server: Server, _: Client) -> list[Result]:
    short, before = await _read(10, server)
    long, after = await _read(100, server)
    if after > before + _MOST_GROWTH:
        long.fail("memory grew")
    return [short, long]
