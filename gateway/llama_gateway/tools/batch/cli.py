"""Run a JSON Lines file of requests, or read a folder of images and PDFs with OCR.

Each record or page gets one line in the output. After any interruption, run the same command
again, and it sends only what is missing or has failed.
"""

import argparse
import asyncio
import logging
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import orjson
import uvloop

from llama_gateway.tools import remote
from llama_gateway.tools.batch.report import Tally
from llama_gateway.tools.batch.requests import Requests
from llama_gateway.tools.batch.results import Results, open_results
from llama_gateway.tools.batch.scans import Scans, is_scan
from llama_gateway.tools.batch.sender import Sender
from llama_gateway.tools.batch.source import Record, Source
from llama_gateway.tools.load.output import count, positive
from llama_supervisor.errors import StartupError

log = logging.getLogger(__name__)

_USUAL_SLOTS = 4
_FIRST_CALL_SECONDS = 30
_OCR_OPTIONS = ("prompt", "max_tokens", "dpi")


def main(argv: Sequence[str]) -> int:
    options = _parse(argv)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with ExitStack() as stack:
        source = _open_source(options, stack)
        records = _not_empty(source, options.input)
        results = stack.enter_context(open_results(options.output))
        results.match(records)
        if isinstance(source, Scans) and source.skipped:
            log.info("Files that are neither images nor PDFs are left out: %d.", source.skipped)
        if results.stale:
            log.warning(
                "The input has changed. Results whose records are gone were moved to %s: %d.",
                *(results.stale_path, results.stale),
            )
        tally = Tally(results, source.unit)
        if results.kept == results.total:
            print(*tally.summary(0), sep="\n")
        else:
            uvloop.run(_run(options, source, results, tally))
            results.put_in_order()
    return 1 if tally.failed else 0


async def _run(options: argparse.Namespace, source: Source, results: Results, tally: Tally) -> None:
    waiting = results.waiting()

    async def work() -> None:
        for number, (digest, data) in waiting:
            line = source.label(data) | await sender.send(data)
            results.add(number, digest, line)
            tally.count(number, line)

    async with remote.connect(options) as server:
        slots = await _count_slots(server, options.patience)
        # One request more than there are slots waits in the gateway, ready for the next free one.
        at_once = min(options.concurrency or slots + 1, results.total - results.kept)
        sender = Sender(server, source, at_once, options.patience)
        left = f"{results.total - results.kept:,} {source.unit}"
        log.info("Sending %s to %s, %d at a time.", left, server.name, at_once)
        workers = [asyncio.create_task(work()) for _ in range(at_once)]
        tasks = [*workers, asyncio.create_task(tally.show_progress(sender))]
        try:
            await asyncio.gather(*workers)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            print(*tally.summary(sender.retries), sep="\n", flush=True)


async def _count_slots(server: remote.Remote, patience: float) -> int:
    """This is the first call, so a wrong address fails at once. A loading gateway is awaited."""
    for second in range(int(patience) + 1):
        try:
            async with asyncio.timeout(_FIRST_CALL_SECONDS):
                answer = await server.get("/execution-parameters")
        except TimeoutError:
            break
        if answer.status != 503:
            with suppress(ValueError, KeyError, TypeError):
                return max(1, int(orjson.loads(answer.body)["MaxConcurrentTransforms"]))
            break
        if not second:
            log.info("Waiting for %s, which is not ready yet.", server.name)
        await asyncio.sleep(1)
    return _USUAL_SLOTS


def _open_source(options: argparse.Namespace, stack: ExitStack) -> Source:
    path = Path("/dev/stdin") if str(options.input) == "-" else options.input
    named = {name: getattr(options, name) for name in ("model", *_OCR_OPTIONS)}
    fields = dict(options.field) | {name: v for name, v in named.items() if v is not None}
    try:
        if path.is_dir() or is_scan(file := stack.enter_context(path.open("rb"))):
            if "pages" in fields:
                raise StartupError("--field cannot set pages: every page of each file is read.")
            return Scans(path, fields)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    for name in _OCR_OPTIONS:
        if named[name] is not None:
            raise StartupError(
                f"--{name.replace('_', '-')} is for images and PDFs. To add a field to each "
                f"request in {path}, write --field {name}=VALUE."
            )
    return Requests(path, file, fields)


def _not_empty(source: Source, path: Path) -> Iterator[Record]:
    records = source.records()
    if first := next(records, None):
        return chain([first], records)
    wanted = (
        "image or PDF" if isinstance(source, Scans) else "request. Write one JSON object a line"
    )
    raise StartupError(f"{path} holds no {wanted}.")


def _field(text: str) -> tuple[str, Any]:
    name, equals, value = _text(text).partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError("write it as NAME=VALUE, such as temperature=0")
    try:
        return name, orjson.loads(value)
    except orjson.JSONDecodeError as error:
        if value.startswith(("{", "[")):
            raise argparse.ArgumentTypeError(f"{name} is not valid JSON: {error}") from None
        return name, value


def _text(text: str) -> str:
    try:
        return text.encode().decode()
    except UnicodeError:
        raise argparse.ArgumentTypeError("it is not valid UTF-8") from None


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="llama-gateway batch",
        usage="%(prog)s INPUT (--url URL | --endpoint NAME) --output FILE [options]",
        description=__doc__,
        epilog="example: llama-gateway batch scans --url http://127.0.0.1:8080 -o text.jsonl",
    )
    add = parser.add_argument
    add("input", type=Path, metavar="INPUT", help="a file or a folder; - reads standard input")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="results, as JSON Lines")
    add("--model", type=_text, metavar="NAME", help="the model for requests that name none")
    about = "a field for requests that lack it, such as temperature=0; may be repeated"
    add("--field", type=_field, action="append", default=[], metavar="NAME=VALUE", help=about)
    add("--concurrency", type=count, metavar="N", help="requests at a time (default: slots + 1)")
    about = "how long to wait for a server that is busy or down (default: 300)"
    add("--patience", type=positive, default=300, metavar="SECONDS", help=about)
    add = parser.add_argument_group("images and PDFs").add_argument
    add("--prompt", type=_text, metavar="TEXT", help="default: Extract all text from this image")
    add("--max-tokens", type=count, metavar="N", help="for each page (default: 512)")
    add("--dpi", type=count, metavar="N", help="how finely a PDF is drawn (default: 150)")
    remote.add_arguments(parser)
    return parser.parse_args(argv)
