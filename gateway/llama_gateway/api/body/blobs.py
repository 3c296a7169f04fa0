"""Files inside JSON: base64 as scripts really write it, and what kind of file the bytes are."""

import binascii
import re
from typing import NamedTuple

from llama_gateway.api.body.text import slices, to_utf8
from llama_gateway.errors import GatewayError


class Kind(NamedTuple):
    name: str
    media_type: str
    suffix: str


_SIGNATURES = (
    (rb"\x89PNG\r\n", Kind("PNG", "image/png", "png")),
    (rb"\xff\xd8\xff", Kind("JPEG", "image/jpeg", "jpg")),
    (rb"GIF8[79]a", Kind("GIF", "image/gif", "gif")),
    (rb"BM....(\0\0\0\0|.{8}[\x0c\x28\x6c\x7c]\0\0\0)", Kind("BMP", "image/bmp", "bmp")),
    (rb"RIFF....WEBP", Kind("WebP", "image/webp", "webp")),
    (rb"II[*+]\0|MM\0[*+]", Kind("TIFF", "image/tiff", "tif")),
    (rb"....ftypavi[fs]", Kind("AVIF", "image/avif", "avif")),
    (rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)", Kind("HEIC", "image/heic", "heic")),
    (rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", Kind("JPEG 2000", "image/jp2", "jp2")),
    (rb"\0\0\0\x0cJXL |\xff\x0a", Kind("JPEG XL", "image/jxl", "jxl")),
    (rb"P[1-6]\s+[#\d]", Kind("PNM", "image/x-portable-anymap", "pnm")),
    (rb"8BPS", Kind("Photoshop", "image/vnd.adobe.photoshop", "psd")),
    (rb"\s*(<\?xml.*)?<svg", Kind("SVG", "image/svg+xml", "svg")),
    (rb"(?i)\s*<(!doctype html|html)", Kind("HTML", "text/html", "html")),
    (rb"(\xef\xbb\xbf)?\s*%PDF", Kind("PDF", "application/pdf", "pdf")),
    (rb"PK\x03\x04", Kind("ZIP or Office", "application/zip", "zip")),
    (rb"RIFF....WAVE", Kind("WAV", "audio/wav", "wav")),
    (rb"ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", Kind("MP3", "audio/mpeg", "mp3")),
    (rb"fLaC", Kind("FLAC", "audio/flac", "flac")),
    (rb"OggS", Kind("Ogg", "audio/ogg", "ogg")),
    (rb"....ftypM4A", Kind("M4A", "audio/mp4", "m4a")),
    (rb"....ftyp", Kind("MP4", "video/mp4", "mp4")),
    (rb"\x1a\x45\xdf\xa3", Kind("WebM", "video/webm", "webm")),
)

# Scripts wrap base64 in Python's b'...' and in data URI headers, repeated and in any order.
_WRAPPERS = re.compile(r"""(?:\s|b?['"]|data:[^,]*,)*""", re.IGNORECASE)
_DATA_URI = re.compile(r"\s*data:([\w.+-]+/[\w.+-]+)?[^,]{0,200};base64,", re.IGNORECASE)
_ESCAPES = (("\\n", ""), ("\\r", ""), ("%2B", "+"), ("%2F", "/"), ("%3D", ""), ("%0A", ""))
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def sniff(data: bytes) -> Kind | None:
    head = data[:512]
    return next((kind for mark, kind in _SIGNATURES if re.match(mark, head, re.DOTALL)), None)


def is_picture(kind: Kind | None) -> bool:
    """Say whether a file is for a vision model to look at."""
    return kind is not None and (kind.name == "PDF" or kind.media_type.startswith("image/"))


def as_text(data: bytes, source: str = "") -> str | None:
    """A text file's content, or None for a picture. `source` may be a data URI with a charset."""
    kind = sniff(data)
    if kind and kind.name not in ("HTML", "SVG"):
        if is_picture(kind):
            return None
        message = f"{kind.name} files cannot be read. Send text, a PDF or images."
        raise GatewayError(400, "unsupported_value", message)
    try:
        return to_utf8(data, source[:200].partition(",")[0]).decode()
    except UnicodeDecodeError:
        message = "This file is not UTF-8 text. Save it as that."
        raise GatewayError(400, "invalid_value", message) from None


def declared_type(text: str) -> str | None:
    """The type in a base64 data URI, which may be empty, or None for any other text."""
    header = _DATA_URI.match(text[:512])
    return header and (header[1] or "")


def decode(text: str) -> bytes:
    """The bytes of base64 or a data URI: wrapped, quoted, URL-safe or without padding."""
    wrappers = _WRAPPERS.match(text[:1024])
    text = text[wrappers.end() if wrappers else 0 :]
    if "\\" in text or "%" in text:
        for escape, meaning in _ESCAPES:
            text = text.replace(escape, meaning)
    pieces, spare = [], b""
    try:
        for piece in slices(text):
            digits = spare + piece.encode("ascii").translate(_URL_SAFE, b" \t\r\n='\"")
            whole = len(digits) - len(digits) % 4
            pieces.append(binascii.a2b_base64(digits[:whole], strict_mode=True))
            spare = digits[whole:]
        pieces.append(binascii.a2b_base64(spare + b"=" * (-len(spare) % 4), strict_mode=True))
    except ValueError:
        message = "This is not valid base64. Send the file's content in base64, not its name."
        raise GatewayError(400, "invalid_base64", message) from None
    return b"".join(pieces)


def encode(data: bytes, header: str = "") -> str:
    step = 3 * 64 * 1024  # A multiple of three needs no padding.
    pieces = (data[start : start + step] for start in range(0, len(data), step))
    return "".join([header, *(binascii.b2a_base64(p, newline=False).decode() for p in pieces)])


def data_uri(data: bytes, fallback_type: str = "application/octet-stream") -> str:
    kind = sniff(data)
    return encode(data, f"data:{kind.media_type if kind else fallback_type};base64,")
