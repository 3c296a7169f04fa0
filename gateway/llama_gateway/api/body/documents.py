"""Parse JSON within limits, and say what is wrong with text that is not JSON."""

import re
import sys
from collections.abc import Iterator
from typing import Any

import orjson

from llama_gateway import limits
from llama_gateway.api.body import blobs
from llama_gateway.api.body.text import SLICE, first_byte, is_utf8, skip_space, slices
from llama_gateway.errors import GatewayError

EXAMPLE = '{"messages": [{"role": "user", "content": "Hello"}]}'

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[{,:'))

# Each pattern matches the text where parsing failed, and gives the usual remedy.
_HINTS = (
    (r"b?'", "Strings need double quotes. In Python send json.dumps(payload), not str(payload)."),
    (r"True|False|None", "Write true, false and null. In Python send json.dumps(payload)."),
    (r"NaN|-?Infinity", "JSON has no NaN or Infinity. Send a number or null."),
    (r"[\u201c\u201d\u201e\u2018\u2019]", "Replace the typographic quotes with plain ones."),
    (r"[\xa0\u200b\ufeff]", "Remove the invisible character, such as a no-break space."),
    (r"```", "Remove the Markdown code fence around the JSON."),
    (r"//|/\*|#", "JSON has no comments. Remove them."),
    (r",\s*[]}]|[]}]", "Remove the comma before the closing bracket, or mend the brackets."),
    (r"[\r\n\t]", "Inside a string, write a line break as \\n and a tab as \\t."),
    (r"\\u[dD]", "The text was cut in the middle of a character. Cut it between characters."),
    (r"\\", "Inside a string, write a backslash as \\\\."),
    (r"\w+\s*:", "Names need double quotes. If a shell removed them, send the body from a file."),
    (r"\Z", "The text ends early. Check that it was sent whole and that its brackets close."),
)


def parse(text: bytes) -> tuple[Any, int]:
    """The value of UTF-8 `text`, and roughly its bytes in memory (0 when too few to matter)."""
    if len(text) > limits.JSON_VALUES:
        _count_values(text)
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise _explain(text, error) from None
    if len(text) < SLICE and len(text.translate(None, _NOT_PUNCTUATION)) <= limits.JSON_DEPTH:
        return value, 0
    return value, _size_in_memory(value)


def is_json(text: str) -> bool:
    """A text that is past a limit raises, as it does in `parse`."""
    try:
        parse(text.encode())
    except GatewayError as error:
        if error.code != "invalid_json":
            raise
        return False
    return True


def _punctuation(text: bytes) -> Iterator[bytes]:
    """The opening brackets, commas and colons that stand outside strings."""
    escape, inside = b"", 0
    for piece in slices(text):
        piece = (escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.translate(None, _NOT_PUNCTUATION).split(b'"')
        yield b"".join(parts[inside::2])
        inside = (inside + len(parts) - 1) % 2


def _count_values(text: bytes) -> None:
    """Refuse before parsing: the three bytes of `[],` would take 64 bytes in memory."""
    count = 0
    for marks in _punctuation(text):
        count += len(marks) - marks.count(b":")
        if count > limits.JSON_VALUES:
            message = (
                f"The JSON holds more than {limits.JSON_VALUES:,} values. "
                "Split it into smaller requests, or send records as JSON Lines."
            )
            raise GatewayError(413, "too_many_values", message)


def _size_in_memory(value: Any) -> int:
    size, level = 0, [value]
    for _ in range(limits.JSON_DEPTH + 1):
        below: list[Any] = []
        for each in level:
            size += sys.getsizeof(each)
            if type(each) is dict:
                below += each.values()
            elif type(each) is list:
                below += each
        if not below:
            return size
        level = below
    raise _too_deep()


def _too_deep() -> GatewayError:
    message = f"The JSON is nested more than {limits.JSON_DEPTH} levels deep. Flatten it."
    return GatewayError(400, "json_too_deep", message)


def may_hide_url(text: bytes, value: Any) -> bool:
    """Say whether a key is repeated. A backend might fetch a URL in the copy that we dropped."""
    if b"http" not in text and b"\\u00" not in text:
        return False
    return _count_keys(text) != _count_keys(orjson.dumps(value))


def _count_keys(text: bytes) -> int:
    return sum(marks.count(b":") for marks in _punctuation(text))


def _explain(text: bytes, error: orjson.JSONDecodeError) -> GatewayError:
    if "depth" in error.msg or "recursion" in error.msg:
        return _too_deep()
    if skip_space(text) == len(text):
        message = f"The body is empty. Send JSON such as {EXAMPLE}."
    elif not is_utf8(text) or text.startswith(b"%PDF"):
        message = _explain_bytes(text)
    elif first_byte(text) not in b"{[\"'/#`" and not text.startswith(b"b'"):
        message = f"This is plain text, not JSON. Send JSON such as {EXAMPLE}."
    else:
        ahead = error.doc[error.pos : error.pos + 80]
        hints = (hint for pattern, hint in _HINTS if re.match(pattern, ahead))
        line = f"line {error.lineno}, " if b"\n" in text else ""  # A record has only one line.
        where = f"{line}column {error.colno}"
        message = f"Invalid JSON at {where}: {error.msg}. {next(hints, 'Mend it there.')}"
    return GatewayError(400, "invalid_json", message)


def _explain_bytes(text: bytes) -> str:
    if kind := blobs.sniff(text):
        return f"The body is a file ({kind.name}), not JSON. Send JSON such as {EXAMPLE}."
    return (
        "The text is not valid UTF-8. Save it as UTF-8, or name its encoding, as in "
        "Content-Type: application/json; charset=windows-1252."
    )
