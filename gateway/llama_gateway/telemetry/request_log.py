"""The record of one request, which is written once, whichever way the request ends."""

import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import orjson

CLIENT_LEFT = 499  # nginx uses this status, so dashboards know it.
NO_BACKEND = "none"
_ON_TERMINAL = sys.stderr.isatty()


@dataclass(slots=True)
class RequestRecord:
    id: str
    method: str
    route: str = "other"
    backend: str = NO_BACKEND
    status: int = 0
    outcome: str = ""  # This is "ok", or the code of what went wrong.
    seconds: float = 0
    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    crashes: int = 0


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
    if _ON_TERMINAL:
        line = " ".join(f"{name}={value}" for name, value in fields.items() if value).encode()
    else:
        line = orjson.dumps(fields)
    with suppress(OSError):
        sys.stderr.buffer.write(line + b"\n")
        sys.stderr.buffer.flush()


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 1)
