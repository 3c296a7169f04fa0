"""Copy a child's output to our log, in whole lines, so that they never land inside one of ours."""

import asyncio
import os
import sys
from collections import deque
from contextlib import suppress

from llama_supervisor.printable import printable
from llama_supervisor.process.redact import Redactor

_CHUNK = 64 * 1024
# The engine writes ten lines for each request. Waking up for each cost a tenth of our CPU time.
_GATHER_SECONDS = 0.05
_FLOOD = _CHUNK // 2  # After so much at once, a pause might fill the pipe and block the child.
_FLOOD_SECONDS = 5
_LAST_CHUNKS = 16  # No pipe holds more, but a descendant that left the group may write for ever.


class Output:
    quiet = False  # On a terminal, children's lines are shown only on request or after a failure.

    def __init__(self, pipe: int, label: bytes, *, is_verbose: bool) -> None:
        """It reads the descriptor `pipe`, and closes it."""
        self.is_heard = is_verbose or not Output.quiet  # The lines go to the log as they come.
        self._redactor = None if is_verbose else Redactor()
        self._label = label
        self._tail: deque[bytes] = deque(maxlen=20)
        self._partial = b""
        self._floods_until = 0.0
        self._loop = asyncio.get_running_loop()
        self._pipe = os.fdopen(pipe, "rb", buffering=0)
        os.set_blocking(pipe, False)
        self._listen()

    @property
    def last_lines(self) -> str:
        return "\n".join("  " + line.decode(errors="replace") for line in self._tail)

    def close(self) -> None:
        """Copy what is left in the pipe. Call this once the child has exited."""
        if self._pipe.closed:
            return
        self._loop.remove_reader(self._pipe.fileno())
        with self._pipe:
            for _ in range(_LAST_CHUNKS):
                self._feed(self._pipe.read(_CHUNK) or b"")
        self._emit([self._partial] if self._partial else [])

    def _listen(self) -> None:
        if not self._pipe.closed:
            self._loop.add_reader(self._pipe.fileno(), self._read)

    def _read(self) -> None:
        if (chunk := self._pipe.read(_CHUNK)) == b"":
            self.close()
        elif chunk:
            self._feed(chunk)
            if len(chunk) >= _FLOOD:
                self._floods_until = self._loop.time() + _FLOOD_SECONDS
            elif self._loop.time() >= self._floods_until:
                self._loop.remove_reader(self._pipe.fileno())
                self._loop.call_later(_GATHER_SECONDS, self._listen)

    def _feed(self, chunk: bytes) -> None:
        *lines, self._partial = (self._partial + chunk).split(b"\n")
        if len(self._partial) > _CHUNK:
            lines, self._partial = [*lines, self._partial], b""
        self._emit(lines)

    def _emit(self, lines: list[bytes]) -> None:
        # An engine quotes parts of a request that it refuses.
        texts = [printable(line.decode(errors="replace").rstrip("\r")) for line in lines]
        kept = map(self._redactor.line, texts) if self._redactor else texts
        lines = [text.encode() for text in kept if text is not None]
        self._tail.extend([line[:500] for line in lines if line.strip()])
        if lines and self.is_heard:
            with suppress(OSError):  # A closed log must not stop the reading, or the child blocks.
                sys.stderr.buffer.write(b"".join([self._label + line + b"\n" for line in lines]))
                sys.stderr.buffer.flush()
