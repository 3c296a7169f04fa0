"""Show whether a gateway is healthy, how loaded it is, and where its requests' time went."""

import argparse
import asyncio
import sys
from typing import Any
from urllib.parse import quote

import orjson
from rich.console import Console

from llama_gateway.tools import remote
from llama_gateway.tools.status.view import render
from llama_supervisor.errors import StartupError

_TIMEOUT_SECONDS = 30
_SERVING = ("healthy", "degraded", "overloaded")  # In these states /ping answers 200.


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    status = asyncio.run(_fetch(options))
    if options.json:
        sys.stdout.buffer.write(orjson.dumps(status, option=orjson.OPT_APPEND_NEWLINE))
    else:
        # In a pipe nothing is wrapped, so that each request stays on one line.
        console = Console(highlight=False, width=None if sys.stdout.isatty() else 200)
        for part in render(status, options.list, console.width):
            console.print(part)
    return 0 if status["state"] in _SERVING else 1


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="llama-gateway status",
        description=__doc__,
        epilog="The exit status is 0 if the gateway is serving, and 1 if it is not.",
    )
    remote.add_arguments(parser, "url")
    which = parser.add_mutually_exclusive_group().add_argument
    for name in ("slowest", "failed"):
        about = f"list the {name} requests instead of the latest"
        which(f"--{name}", dest="list", action="store_const", const=name, help=about)
    which("--request", metavar="ID", help="explain the request with this id or trace id")
    parser.add_argument("--json", action="store_true", help="print /status.json as it is")
    options = parser.parse_args(arguments)
    options.request = (options.request or "").strip()
    options.list = "found" if options.request else options.list or "latest"
    return options


async def _fetch(options: argparse.Namespace) -> dict[str, Any]:
    query = f"?request={quote(options.request, errors='replace')}" if options.request else ""
    async with remote.connect(options) as server:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                answer = await server.get(f"/status.json{query}")
        except TimeoutError:
            raise StartupError(f"No answer came from {server.name} in time.") from None
    if answer.status == 503:
        raise StartupError(f"The gateway is not serving. {answer.problem}")
    try:
        status = orjson.loads(answer.body)
    except orjson.JSONDecodeError:
        status = None
    if not (isinstance(status, dict) and {"state", "models", "requests"} <= status.keys()):
        raise StartupError(
            f"There is no status at {server.name}, which answered {answer.status}. "
            "It is not a llama-gateway, or it is a release without /status.json."
        )
    return status
