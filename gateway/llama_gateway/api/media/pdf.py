"""Read PDFs in child processes, a page at a time.

A child only ever sees one file. Files take turns page by page, so a long one holds up no other:
when too many are open, the child that has been idle longest is ended, and started again on demand.
"""

import asyncio
import os
import signal
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from dataclasses import dataclass, field
from functools import lru_cache

import orjson

from llama_gateway import limits
from llama_gateway.api.body.text import slices
from llama_gateway.errors import GatewayError, unavailable
from llama_supervisor.process.lifetime import signal_group, start_process

# The working directory may be a model folder, and -P keeps its code from being imported.
_COMMAND = (sys.executable, "-P", "-m", "llama_gateway.api.media.pdf_worker")
_INHERITED = ("PYTHON", "LD_LIBRARY_PATH", "HOME")  # The child has no use for keys or tokens.


@dataclass(slots=True)
class _Children:
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(limits.PDF_READERS))
    idle: dict["Pdf", Process] = field(default_factory=dict)  # The longest idle comes first.
    busy: int = 0


@lru_cache(maxsize=1)
def _children_of(loop: asyncio.AbstractEventLoop) -> _Children:
    return _Children()


class Pdf:
    """One file, whose pages count from 1. Call `close` to end its child."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._children = _children_of(asyncio.get_running_loop())
        self._lock = asyncio.Lock()
        self._fault: str | None = None  # A file that has broken one child gets no other.

    async def count(self) -> int:
        return int(await self._ask(ask="count"))

    async def picture(self, number: int, dpi: int | None) -> bytes:
        return await self._ask(ask="picture", number=number, dpi=dpi or 0)

    async def text(self, number: int) -> str:
        return (await self._ask(ask="text", number=number)).decode()

    async def close(self) -> None:
        await _end(self._children.idle.pop(self, None))

    async def _ask(self, **question: str | int) -> bytes:
        async with self._lock:
            if self._fault is None:
                try:
                    return await self._take_turn(orjson.dumps(question) + b"\n")
                except TimeoutError:
                    self._fault = f"took more than {limits.PDF_SECONDS} s over one page"
                except (EOFError, ConnectionError):
                    self._fault = f"crashed, or needed over {limits.PDF_MEMORY // limits.MIB} MiB"
        raise _unreadable(
            f"This PDF is damaged or too complex: its reader {self._fault}. "
            "Print it to a new PDF, or send its pages as images."
        )

    async def _take_turn(self, question: bytes) -> bytes:
        children = self._children
        async with children.turns:
            children.busy += 1
            child = children.idle.pop(self, None)
            try:
                if children.busy + len(children.idle) > limits.PDF_READERS:
                    await next(iter(children.idle)).close()
                async with asyncio.timeout(limits.PDF_SECONDS):
                    if child is None:
                        child = await _start()
                        await _send(child, b"%d\n" % len(self._data))
                        await _send(child, self._data)
                    await _send(child, question)
                    is_ok, answer = await _receive(child)
                children.idle[self], child = child, None
            finally:
                children.busy -= 1
                await _end(child)
        if not is_ok:
            raise _unreadable(answer.decode())
        return answer


async def _start() -> Process:
    env = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
    try:
        return await start_process(*_COMMAND, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=env)
    except OSError as error:
        message = f"The PDF reader could not be started: {error.strerror}. Retry later."
        raise unavailable("pdf_reader_failed", message) from None


async def _send(child: Process, data: bytes) -> None:
    assert child.stdin
    for piece in slices(data):  # In one write, the whole file would be copied into a buffer.
        if child.stdin.is_closing():
            raise EOFError
        child.stdin.write(piece)
        await child.stdin.drain()


async def _receive(child: Process) -> tuple[bool, bytes]:
    assert child.stdout
    status, length = (await child.stdout.readuntil()).split()
    return status == b"ok", await child.stdout.readexactly(int(length))


async def _end(child: Process | None) -> None:
    if child is None:
        return
    if child.returncode is None:
        signal_group(child.pid, signal.SIGKILL)
    assert child.stdin and child.stdout
    child.stdin.close()
    await child.stdout.read()  # The pipe closes only once it is empty.
    await child.wait()


def _unreadable(message: str) -> GatewayError:
    return GatewayError(400, "unsupported_image", message)
