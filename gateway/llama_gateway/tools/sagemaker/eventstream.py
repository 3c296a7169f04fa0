"""AWS's event-stream framing, in which SageMaker Runtime carries a streamed answer."""

import random
import struct
from zlib import crc32

import orjson

CONTENT_TYPE = "application/vnd.amazon.eventstream"
_STRING = 7  # This is the type code of a header whose value is text.


def payload_frame(part: bytes) -> bytes:
    headers = {
        ":message-type": "event",
        ":event-type": "PayloadPart",
        ":content-type": "application/octet-stream",
    }
    return _frame(headers, part)


def error_frame(code: str, message: str) -> bytes:
    headers = {
        ":message-type": "exception",
        ":exception-type": "ModelStreamError",
        ":content-type": "application/json",
    }
    # boto3 drops ErrorCode, so the message repeats it.
    return _frame(headers, orjson.dumps({"ErrorCode": code, "Message": f"{code}: {message}"}))


def _frame(headers: dict[str, str], payload: bytes) -> bytes:
    block = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", _STRING, len(text)) + text.encode()
        for name, text in headers.items()
    )
    prelude = struct.pack(">II", 16 + len(block) + len(payload), len(block))
    return _with_checksum(_with_checksum(prelude) + block + payload)


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack(">I", crc32(data))


class Scrambler:
    """Splits a stream at random, so that parts end inside JSON or UTF-8, or hold several events.

    The same seed and the same bytes give the same cuts, however the bytes arrived.
    """

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._held = b""
        self._size = 1

    def feed(self, data: bytes) -> list[bytes]:
        held, start, parts = self._held + data, 0, []
        while (end := start + self._size) <= len(held):
            # Few random cuts would hit a multi-byte character, so aim for the first.
            end = next((at + 1 for at in range(start, end) if held[at] >= 0xC0), end)
            parts.append(held[start:end])
            start = end
            self._size = self._random.randint(1, self._random.choice((8, 64, 1024)))
        self._held = held[start:]
        return parts

    def finish(self) -> list[bytes]:
        return [self._held] if self._held else []
