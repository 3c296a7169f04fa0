"""One unit of work: a caller's request, or one record or image of it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llama_gateway.serving.budget import Lease
from llama_gateway.serving.usage import Usage
from llama_gateway.telemetry.request_log import NO_BACKEND, RequestRecord


class Request:
    """The only writer of its record, which becomes its log line and its part of the metrics."""

    __slots__ = ("_on_end", "_parent", "authorized", "began", "deadline", "memory", "record")

    def __init__(self, record: RequestRecord, memory: Lease, parent: "Request | None" = None):
        self.record = record
        self.memory = memory
        self.began: float = parent.began if parent else time.monotonic()
        self.deadline: float | None = parent.deadline if parent else None
        self.authorized: bool = parent.authorized if parent else False
        self._parent = parent
        self._on_end: list[Callable[[Request], None]] = []

    def on_end(self, callback: Callable[["Request"], None]) -> None:
        self._on_end.append(callback)

    def arrive(self, route: str, *, authorized: bool) -> None:
        """`route` becomes a metric label, so it must not be a caller's text."""
        self.record.route, self.authorized = route, authorized

    def allow(self, seconds: float | None) -> None:
        self.deadline = seconds and self.began + seconds

    def routed(self, backend: str, path: str) -> None:
        """Note the first model called. A request to /invocations counts under that call's route."""
        if self.record.backend == NO_BACKEND:
            self.record.backend = backend
            if self.record.route == "/invocations":
                self.record.route = path
        if self._parent:
            self._parent.routed(backend, path)

    def waited(self, seconds: float) -> None:
        self.record.queue_seconds = (self.record.queue_seconds or 0) + seconds

    def crashed(self) -> None:
        self.record.crashes += 1

    def used(self, usage: Usage, first_token: float | None) -> None:
        record = self.record
        record.prompt_tokens += usage.prompt
        record.cached_tokens += usage.cached
        record.generated_tokens += usage.generated
        if first_token and record.first_token_seconds is None:
            record.first_token_seconds = first_token - self.began

    def finish(self, status: int, outcome: str) -> RequestRecord:
        self._end()
        record = self.record
        record.status, record.outcome = status, outcome
        record.seconds = time.monotonic() - self.began
        return record

    @contextmanager
    def item(self) -> Iterator["Request"]:
        """One item of this request. Its memory is released, and its counts added, when it ends."""
        own = self.record
        item = Request(RequestRecord(own.id, own.method, "/invocations"), Lease(self.memory), self)
        try:
            yield item
        finally:
            item._end()
            self._add(item.record)

    def _end(self) -> None:
        self.memory.release()
        for callback in self._on_end:
            callback(self)

    def _add(self, item: RequestRecord) -> None:
        first = item.first_token_seconds
        usage = Usage(item.prompt_tokens, item.cached_tokens, item.generated_tokens)
        self.used(usage, first and self.began + first)
        self.record.crashes += item.crashes
        if item.queue_seconds is not None:  # Items wait side by side, so the longest wait counts.
            self.record.queue_seconds = max(self.record.queue_seconds or 0, item.queue_seconds)
