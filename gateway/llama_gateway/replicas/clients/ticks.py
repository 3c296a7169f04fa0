"""Read many streams together on a tick, yet hear of each one's end at once.

Waking up costs more than a token does, and it interrupts one of the engine's threads, for which
all its others wait. So an answer that its caller gets whole is read only a few times a second.
A stream is read as each token arrives, unless the engine writes very many.
"""

import asyncio
import select
import sys
import time
from collections.abc import Callable

from llama_gateway.wire.cork import corked

_STREAM_SECONDS = 0.024
_WHOLE_SECONDS = 0.2
# An engine is loaded once it writes these bytes within these seconds, which is about 1,000 tokens a
# second, in at least this many answers.
_WINDOW_BYTES = 128 * 1024
_WINDOW_SECONDS = 0.25
_LOADED_ANSWERS = 8


class Tick:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._readers: dict[int, Callable[[], None]] = {}  # By descriptor.
        self._arrivals = select.poll()

    def add(self, descriptor: int, read: Callable[[], None]) -> bool:
        """False means that the caller must watch the socket itself."""
        if not self._readers and not self._start():
            return False
        self._readers[descriptor] = read
        self._arrivals.register(descriptor, select.POLLIN)
        self._hang_ups.register(descriptor, select.EPOLLRDHUP)  # The engine hangs up at the end.
        return True

    def remove(self, descriptor: int) -> None:
        del self._readers[descriptor]
        self._arrivals.unregister(descriptor)
        self._hang_ups.unregister(descriptor)
        if not self._readers:
            self._timer.cancel()
            self._loop.remove_reader(self._hang_ups.fileno())
            self._hang_ups.close()

    def _start(self) -> bool:
        if sys.platform != "linux":  # Only epoll tells a hang-up from data.
            return False
        try:
            self._hang_ups = select.epoll()
        except OSError:  # No descriptor is free.
            return False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._hang_ups.fileno(), self._read, self._hang_ups)
        self._timer = self._loop.call_later(self._seconds, self._tick)
        return True

    def _tick(self) -> None:
        self._timer = self._loop.call_later(self._seconds, self._tick)
        with corked():
            self._read(self._arrivals)

    def _read(self, ready: "select.poll | select.epoll") -> None:
        for descriptor, _ in ready.poll(0):
            self._readers[descriptor]()


class Ticks:
    """One engine's two ticks, and the measure of its load that chooses between them."""

    def __init__(self) -> None:
        self.answers = 0  # Those that may be read on a tick.
        self._quick, self._slow = Tick(_STREAM_SECONDS), Tick(_WHOLE_SECONDS)
        self._since, self._bytes = time.monotonic(), 0
        self._is_fast = False

    def choose(self, size: int, *, streamed: bool) -> Tick | None:
        """Note a read of `size` bytes, and say when its answer is to be read next."""
        self._bytes += size
        seconds = time.monotonic() - self._since
        if seconds > _WINDOW_SECONDS or self._bytes > _WINDOW_BYTES:
            self._is_fast = self._bytes / _WINDOW_BYTES > seconds / _WINDOW_SECONDS
            self._since, self._bytes = self._since + seconds, 0
        if streamed:
            return self._quick if self._is_fast and self.answers >= _LOADED_ANSWERS else None
        return self._quick if self._is_fast else self._slow  # A full socket would hide the end.
