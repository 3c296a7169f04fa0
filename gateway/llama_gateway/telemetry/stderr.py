"""Standard error, written by a thread, so that a full pipe or a slow disk holds nobody up."""

import io
import os
import select
import threading
import time
from typing import Any

_BACKLOG_BYTES = 4 * 1024 * 1024
_GATHER_SECONDS = 0.05  # Under load, this pause lets one wake-up carry many lines.
_EXIT_SECONDS = 1  # A whole stop must stay within the 30 s that SageMaker allows.


class BackgroundWriter(io.BufferedIOBase):
    """`write` never blocks. What does not fit in the backlog is dropped whole, and counted."""

    def __init__(self, descriptor: int, backlog: int = _BACKLOG_BYTES) -> None:
        self.dropped = 0  # This counts lines.
        self._descriptor = descriptor
        self._backlog = backlog
        self._parts: list[bytes] = []
        self._unwritten = 0  # These bytes include those that the thread is writing.
        self._unreported = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        data = bytes(data)
        with self._changed:
            if self._unwritten + len(data) > self._backlog:
                self.dropped += data.count(b"\n")
                self._unreported += data.count(b"\n")
            elif data:
                self._append(data)
        return len(data)

    def drain(self, seconds: float = _EXIT_SECONDS) -> None:
        """Wait until all is written, but not for a reader that may never come."""
        with self._changed:
            self._changed.wait_for(lambda: not self._unwritten, seconds)

    def _append(self, data: bytes) -> None:
        self._parts.append(data)
        self._unwritten += len(data)
        self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._parts)
                data, self._parts = b"".join(self._parts), []
            lost = self._send(data)
            with self._changed:
                self._unwritten -= len(data)
                self.dropped += lost
                self._unreported += lost
                if self._unreported and not lost:
                    self._append(_notice(self._unreported))
                    self._unreported = 0
                self._changed.notify_all()
            time.sleep(_GATHER_SECONDS)

    def _send(self, data: bytes) -> int:
        """Return the number of lines that were lost, as to a closed pipe or a full disk."""
        sent = 0
        while sent < len(data):
            try:
                sent += os.write(self._descriptor, memoryview(data)[sent:])
            except BlockingIOError:  # Whoever started us made the pipe non-blocking.
                select.select([], [self._descriptor], [])
            except OSError:
                return data.count(b"\n", sent)
        return 0


def _notice(lines: int) -> bytes:
    message = f"{lines} lines of the log were dropped, because standard error did not take them."
    return f"{time.strftime('%H:%M:%S')} WARNING {message}\n".encode()
