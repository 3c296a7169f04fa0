"""The record of one request, which is written once, whichever way the request ends."""

import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Literal
from urllib.parse import quote

import orjson

from llama_gateway.config import quota

CLIENT_LEFT = 499  # nginx uses this status, so dashboards know it.
NO_BACKEND = "none"
_LONGEST_PATH = 200
_ON_TERMINAL = sys.stderr.isatty()

Phase = Literal["load", "queue", "prefill", "decode"]
Result = Literal["ok", "cancelled", "invalid", "refused", "failed"]


@dataclass(slots=True)
class RequestRecord:
    id: str
    method: str
    route: str = "other"
    path: str = ""  # This is the caller's text, still percent-encoded and without its query.
    backend: str = NO_BACKEND
    adapter: str = ""
    model: str = ""  # This is the name that the caller sent.
    target_model: str = ""  # This is the caller's text too, on a multi-model endpoint.
    key: str = ""  # This is the id of the caller's key, which is never shown.
    key_name: str = ""  # The operator gave the caller's key this name.
    status: int = 0
    outcome: str = ""  # This is "ok", or the code of what went wrong.
    seconds: float = 0
    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    crashes: int = 0
    records: int | None = None  # Only a batch has these. They are counted as they end.
    records_failed: int = 0
    is_counted: bool = True  # It counts as one request in the metrics.
    ended: float = 0  # This, and the start and end of each phase, are on the monotonic clock.
    phases: list[tuple[Phase, float, float]] = field(default_factory=list)
    trace_id: str | None = None
    number: int = field(default_factory=count(1).__next__)  # Callers may repeat an id, not this.
    chosen: str = ""  # This is the model that it asked for, which it may never reach.
    reason: str = ""  # This is its error's message, without the caller's text.

    @property
    def meant_for(self) -> str:
        return self.chosen if self.backend == NO_BACKEND else self.backend

    @property
    def result(self) -> Result:
        """The outcome in broad terms. A stream that fails has already sent status 200."""
        if self.outcome == "ok":
            return "ok"
        if self.outcome in ("cancelled", "reader_stalled"):
            return "cancelled"
        if self.outcome in quota.CODES:  # One key's limit says nothing of the server's load.
            return "invalid"
        if self.status == 429 or self.outcome in ("loading", "shutting_down"):
            return "refused"
        # With 501, the caller asked for something that this model cannot do.
        return "invalid" if 400 <= self.status < 500 or self.status == 501 else "failed"


def log_request(record: RequestRecord) -> None:
    fields = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "id": record.id,
        "method": record.method,
        "route": record.route,
        "backend": record.backend,
        "status": record.status,
        "outcome": record.outcome,
        "duration_ms": _milliseconds(record.seconds),
        "queue_ms": _milliseconds(record.queue_seconds),
        "first_token_ms": _milliseconds(record.first_token_seconds),
        "prompt_tokens": record.prompt_tokens,
        "cached_tokens": record.cached_tokens,
        "generated_tokens": record.generated_tokens,
        "crashes": record.crashes,
    }
    if record.key_name:
        fields["key"] = record.key_name
    if record.route == "other":
        fields["path"] = escaped(record.path)
    if record.model:
        fields["model"] = escaped(record.model)
    if record.target_model:
        fields["target_model"] = escaped(record.target_model)
    if record.trace_id:
        fields["trace_id"] = record.trace_id
    if record.adapter:
        fields["adapter"] = record.adapter
    if record.records is not None:
        fields |= {"records": record.records, "records_failed": record.records_failed}
    if _ON_TERMINAL:
        line = " ".join(f"{name}={value}" for name, value in fields.items() if value).encode()
    else:
        line = orjson.dumps(fields)
    with suppress(OSError):
        sys.stderr.buffer.write(line + b"\n")
        sys.stderr.buffer.flush()


def escaped(path: str) -> str:
    return quote(path, safe="/%:", errors="replace")[:_LONGEST_PATH]


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 1)
