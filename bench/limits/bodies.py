"""Bodies at the limits and just past them."""

import base64
import gzip
import io
from random import Random

import orjson
from PIL import Image

from llama_gateway import limits
from llama_gateway.tools.load.prompts import Body, chat, user, words

_ROOM = limits.BODY_BYTES - 1024  # leaves space for the request around a filling


def padded(value: bytes) -> bytes:
    """A small chat request that carries `value` in a field which the engine ignores."""
    return orjson.dumps(chat([user("Hello")], 1) | {"padding": orjson.Fragment(value)})


def _filled(unit: bytes) -> bytes:
    return unit * (_ROOM // len(unit))


def oversized() -> bytes:
    return padded(b'"%s"' % (b"a" * limits.BODY_BYTES))


def largest(unit: str = "a") -> bytes:
    return padded(b'"%s"' % _filled(unit.encode()))


def most_values() -> bytes:
    count = limits.JSON_VALUES - 100
    value = b'"%s"' % (b"a" * (_ROOM // count - 3))
    return padded(b"[%s]" % b",".join([value] * count))


def longest_prompt() -> bytes:
    return orjson.dumps(chat([user(_filled(b"river stone ").decode())], 1))


def gzip_bomb() -> bytes:
    """4 GiB once inflated."""
    return gzip.compress(b" " * 128 * limits.MIB) * 32


def nested(depth: int = _ROOM // 2) -> bytes:
    return padded(b"[" * depth + b"]" * depth)


def too_many_values() -> bytes:
    return padded(b"[%s0]" % _filled(b"[],"))


def too_many_records() -> bytes:
    return b'{"prompt":"a"}\n' * (limits.RECORDS + 1)


def records(count: int) -> bytes:
    rng = Random(count)
    return b"".join(orjson.dumps({"input": words(rng, 6)}) + b"\n" for _ in range(count))


def _image(side: int, mode: str, kind: str) -> str:
    file = io.BytesIO()
    Image.new(mode, (side, side), "white").save(file, kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def too_many_images() -> bytes:
    return orjson.dumps({"images": [_image(8, "1", "png")] * (limits.MEDIA_ITEMS + 1)})


def picture(side: int, mode: str, kind: str) -> bytes:
    part: Body = {"type": "image_url", "image_url": {"url": _image(side, mode, kind)}}
    return orjson.dumps(chat([{"role": "user", "content": [part]}], 1))
