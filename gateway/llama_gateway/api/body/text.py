"""From the bytes of a body to UTF-8: compression, byte-order marks and character sets.

Long inputs are handled in slices, because one call into C holds the GIL, and with it the event
loop, even from another thread.
"""

import codecs
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import AnyStr

from llama_gateway import limits
from llama_gateway.errors import GatewayError

SLICE = 256 * 1024
GZIP_MAGIC = b"\x1f\x8b"

_MOST_MEMBERS = 10_000
# Only these codecs are allowed. Python has others that are not charsets, some of them very slow.
_CHARSETS = ("iso8859", "cp", "mac-", "koi8", "shift_jis", "euc", "gb", "big5")
_CHARSET = re.compile(r"charset\s*=\s*\"?([\w.:-]+)", re.IGNORECASE)
_CONTENT = re.compile(rb"[^ \t\r\n]")


def slices(data: AnyStr) -> Iterator[AnyStr]:
    return (data[start : start + SLICE] for start in range(0, len(data), SLICE))


def skip_space(text: bytes, position: int = 0) -> int:
    """The position of the next byte that is not white space, or the length of `text`."""
    for start in range(position, len(text), SLICE):
        if found := _CONTENT.search(text, start, start + SLICE):
            return found.start()
    return len(text)


def first_byte(text: bytes) -> bytes:
    start = skip_space(text, 3 if text.startswith(codecs.BOM_UTF8) else 0)
    return text[start : start + 1]


def inflate(body: bytes, content_encoding: str) -> bytes:
    """Undo Content-Encoding. SageMaker drops that header, so gzip is also known by its magic."""
    coding = content_encoding.strip().lower()
    if body.startswith(GZIP_MAGIC):
        window = 16 + zlib.MAX_WBITS
    elif coding == "deflate":  # Clients send it both with and without a zlib header.
        has_zlib_header = body.startswith(b"x") and int.from_bytes(body[:2]) % 31 == 0
        window = zlib.MAX_WBITS if has_zlib_header else -zlib.MAX_WBITS
    elif coding in ("gzip", "x-gzip"):
        raise _damaged("it does not begin as gzip does")
    elif coding in ("", "identity", "utf-8", "utf8"):  # Callers often put a charset here.
        return body
    else:
        message = f"Content-Encoding {coding[:40]!r} is not supported. Send gzip, deflate or none."
        raise GatewayError(415, "unsupported_encoding", message)
    try:
        return _join_within_limit(_inflated(body, window), "decompressed")
    except zlib.error as error:
        raise _damaged(str(error)) from None


def _inflated(body: bytes, window: int) -> Iterator[bytes]:
    stream, members = zlib.decompressobj(window), 1
    for start in range(0, len(body), 16 * 1024):
        data = body[start : start + 16 * 1024]  # This inflates to at most 16 MiB.
        while data:
            if stream.eof:  # The output of `cat a.gz b.gz` is valid gzip.
                stream, members = zlib.decompressobj(window), members + 1
            if members > _MOST_MEMBERS:
                raise _damaged(f"it joins more than {_MOST_MEMBERS:,} files")
            if piece := stream.decompress(data):
                yield piece
            data = stream.unused_data
    if not stream.eof:
        raise _damaged("it is cut short")


def _damaged(reason: str) -> GatewayError:
    message = f"The compressed body cannot be read: {reason}. Compress and send it again."
    return GatewayError(400, "invalid_encoding", message)


def to_utf8(body: bytes, content_type: str) -> bytes:
    """Convert a body to UTF-8 without a byte-order mark. The parser finds any invalid UTF-8."""
    charset: str = json.detect_encoding(body)
    if charset == "utf-8" and (declared := _CHARSET.search(content_type)) and not body.isascii():
        charset = _codec(declared[1])
    if charset == "utf-8":
        return body
    pieces = codecs.iterdecode(slices(body), charset)
    try:
        return _join_within_limit(codecs.iterencode(pieces, "utf-8"), "decoded")
    except UnicodeError:
        message = f"The body is not valid {charset}. Send it as UTF-8."
        raise GatewayError(400, "invalid_encoding", message) from None


def _codec(label: str) -> str:
    with suppress(LookupError):
        name = codecs.lookup(label).name
        if name.startswith(("ascii", "utf")):  # Real UTF-16 or UTF-32 would have been detected.
            return "utf-8"
        if name.startswith(_CHARSETS):
            return "cp1252" if name == "iso8859-1" else name  # Browsers do the same.
    message = f"The body cannot be read in the charset {label[:40]!r}. Send UTF-8."
    raise GatewayError(415, "unsupported_encoding", message)


def is_utf8(body: bytes) -> bool:
    try:
        for _ in codecs.iterdecode(slices(body), "utf-8"):
            pass
    except UnicodeError:
        return False
    return True


def _join_within_limit(pieces: Iterator[bytes], how: str) -> bytes:
    kept, size = [], 0
    for piece in pieces:
        size += len(piece)
        if size > limits.BODY_BYTES:
            most = limits.BODY_BYTES // limits.MIB
            message = f"Once {how}, the body is over {most} MiB. Split it into smaller requests."
            raise GatewayError(413, "body_too_large", message)
        kept.append(piece)
    return b"".join(kept)
