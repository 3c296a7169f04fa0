"""The one reader of server-sent events. Events stay bytes, since most are only passed on."""

import re
from operator import add
from typing import Any, Self

import orjson

from llama_gateway.errors import GatewayError
from llama_gateway.limits import BODY_BYTES

MEDIA_TYPE = "text/event-stream"
DONE = b"data: [DONE]\n\n"

_BLANK_LINE = re.compile(rb"(\n\r?\n)")
_COMMENT_LINE = re.compile(rb"^:.*\n", re.MULTILINE)
_FIELDS = (b"data:", b"event:", b"id:", b"retry:", b":")


class EventBatch(bytes):
    """The whole events of one read. They are parsed only if someone asks, and then only once."""

    _records: list[dict[str, Any]] | None = None

    @property
    def records(self) -> list[dict[str, Any]]:
        if self._records is None:  # `cached_property` would take a lock.
            self._records = records(self)
        return self._records

    @classmethod
    def of(cls, records: list[dict[str, Any]], end: bytes = b"") -> Self:
        batch = cls(b"".join(map(write_event, records)) + end)
        batch._records = records
        return batch


class Framer:
    """Takes bytes as they arrive, and gives back only whole events."""

    def __init__(self) -> None:
        self.pending = bytearray()

    def feed(self, data: bytes) -> bytes:
        if not self.pending and data.endswith(b"\n\n"):
            return data
        start = max(0, len(self.pending) - 2)
        self.pending += data
        end = max((m.end() for m in _BLANK_LINE.finditer(self.pending, start)), default=0)
        whole = bytes(self.pending[:end])
        del self.pending[:end]
        if len(self.pending) > BODY_BYTES:
            raise GatewayError(502, "bad_backend_answer", "The backend sent an endless event.")
        return whole


def split(events: bytes) -> list[bytes]:
    parts = _BLANK_LINE.split(events)
    whole = list(map(add, parts[::2], parts[1::2]))
    return [*whole, parts[-1]] if parts[-1] else whole


def without_comments(events: bytes) -> bytes:
    if not events.startswith(b":") and b"\n:" not in events:
        return events
    kept = (_COMMENT_LINE.sub(b"", event) for event in split(events))
    return b"".join(event for event in kept if event.strip())


def has_data(events: bytes) -> bool:
    return events.startswith(b"data:") or b"\ndata:" in events


def is_whole(event: bytes | bytearray) -> bool:
    """Say whether an event that lacks its blank line was at least not cut inside its JSON."""
    line = bytes(event).rstrip().rpartition(b"\n")[2]
    return not (data_of(line) or b"").startswith(b"{") or record_of(line) is not None


def is_event_line(line: bytes) -> bool:
    return line.startswith(_FIELDS)


def data_of(line: bytes) -> bytes | None:
    """The value of a data line, or None for any other line."""
    return line[5:].strip() if line.startswith(b"data:") else None


def records(events: bytes) -> list[dict[str, Any]]:
    """The JSON objects in the data lines. Anything else, such as [DONE], is skipped."""
    parsed = map(record_of, filter(None, events.split(b"\n")))
    return [record for record in parsed if record is not None]


def record_of(line: bytes) -> dict[str, Any] | None:
    if not line.startswith(b"data:") or line == b"data: [DONE]":  # A failed parse is slow.
        return None
    try:
        record = orjson.loads(line[5:])
    except orjson.JSONDecodeError:
        return None
    return record if isinstance(record, dict) else None


def find_error(events: bytes) -> tuple[bytes, dict[str, Any] | None]:
    """The events before the first error event, and that error."""
    # Quotes inside JSON strings are escaped, so generated text rarely gets past this quick test.
    if b'"error"' not in events and b"event: error" not in events:
        return events, None
    before = b""
    for event in split(events):
        for record in records(event):
            if isinstance(error := record.get("error"), dict):
                return before, error
            if event.startswith(b"event: error"):
                return before, record
        before += event
    return events, None


def write_event(record: object, name: str = "") -> bytes:
    event = b"data: " + orjson.dumps(record) + b"\n\n"
    return f"event: {name}\n".encode() + event if name else event
