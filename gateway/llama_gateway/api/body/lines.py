"""Find the records in a body of JSON Lines."""

import codecs
from collections.abc import Iterator
from itertools import islice

from llama_gateway import limits
from llama_gateway.api.body.documents import parse
from llama_gateway.api.body.text import skip_space
from llama_gateway.errors import GatewayError

MEDIA_TYPE = "application/jsonlines"

_SUBTYPES = ("jsonl", "json-lines", "ndjson", "ldjson")
_LINES_READ = 20
_REQUEST_KEYS = {"messages", "image", "images", "prompt", "input", "inputs", "query", "custom_id"}


def is_declared(media_type: str) -> bool:
    return any(subtype in media_type for subtype in _SUBTYPES)


def split(text: bytes) -> Iterator[bytes]:
    """Yield the records one at a time, and skip blank lines."""
    start = skip_space(text)
    if text.startswith((b"{\n ", b"{\n\t", b"{\r\n ", b"{\r\n\t"), start):
        ending = b"\n}"  # The records are indented, as jq prints them.
    else:
        ending = b"\n" if b"\n" in text else b"\r"
    while start < len(text):
        found = text.find(ending, start)
        end = len(text) if found < 0 else found + len(ending)
        # Files that were joined keep their byte-order marks, and Windows' `copy` adds a Ctrl-Z.
        if record := text[start:end].removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n\x1a"):
            yield record
        start = skip_space(text, end)


def holds_records(text: bytes) -> bool:
    """Say whether text that is not one JSON document is JSON Lines with a wrong content type."""
    head = list(islice(split(text), _LINES_READ))
    # One request among comments, prose or a Markdown fence is a mistake, and not a batch.
    records = [line for line in head if line.startswith((b"{", b"[", b'"'))]
    return len(records) > 1 and any(map(_is_request, records[:3]))


def _is_request(line: bytes) -> bool:
    try:
        value, _ = parse(line)
    except GatewayError:
        return False
    return isinstance(value, dict) and not _REQUEST_KEYS.isdisjoint(value)


def check_count(text: bytes) -> int:
    count = sum(1 for _ in islice(split(text), limits.RECORDS + 1))
    if count == 0:
        raise GatewayError(400, "invalid_json", "The body is empty. Send one JSON record a line.")
    if count > limits.RECORDS:
        message = f"The body has more than {limits.RECORDS:,} records. Split it into smaller files."
        raise GatewayError(413, "too_many_records", message)
    return count
