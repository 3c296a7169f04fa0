"""Read a GGUF file's header in milliseconds, by stepping over the vocabulary.

The gguf package decodes every token, which takes seconds, and importing it loads NumPy.
"""

import math
import mmap
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

MAGIC = b"GGUF"

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LONGEST_KEPT_ARRAY = 1024  # enough for one value per layer
# For each ggml type, the weights in a block and the block's bytes.
BLOCKS = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34),
    9: (32, 40), 10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210),
    15: (256, 292), 16: (256, 66), 17: (256, 74), 18: (256, 98), 19: (256, 50), 20: (32, 18),
    21: (256, 110), 22: (256, 82), 23: (256, 136), 24: (1, 1), 25: (1, 2), 26: (1, 4),
    27: (1, 8), 28: (1, 8), 29: (256, 56), 30: (1, 2), 34: (256, 54), 35: (256, 66),
    39: (32, 17), 40: (64, 36), 41: (128, 18), 42: (64, 18)
}  # fmt: skip


class HeaderError(Exception):
    """The message follows the file's name, as in "m.gguf has a damaged header"."""


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]  # of each tensor, with the columns first
    expected_size: int  # where the last tensor ends

    @property
    def tensors(self) -> frozenset[str]:
        return frozenset(self.shapes)


def parse_header(data: bytes | mmap.mmap) -> Header:
    """Read a file that begins with MAGIC."""
    cursor, metadata = _Cursor(data), dict[str, Any]()
    try:
        tensor_count = _read_values(cursor, metadata)
        tensors = [_tensor(cursor) for _ in range(tensor_count)]
    except (struct.error, OverflowError):
        raise HeaderError(f"ends inside its header, after {len(data):,} bytes") from None
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise HeaderError("has a damaged header")
    padding = -cursor.position % alignment if tensors else 0
    size = cursor.position + padding + max((end for _, _, end in tensors), default=0)
    return Header(metadata, {name: shape for name, shape, _ in tensors}, size)


def leading_metadata(start: bytes) -> dict[str, Any]:
    """Read the values in a file's first bytes, which include its architecture and type."""
    metadata: dict[str, Any] = {}
    with suppress(struct.error, OverflowError, HeaderError):
        _read_values(_Cursor(start), metadata)
    return metadata


@dataclass
class _Cursor:
    data: bytes | mmap.mmap
    position: int = len(MAGIC)

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        start = self.skip(count * struct.calcsize(code))
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def number(self, code: str) -> Any:
        return self.numbers(code)[0]

    def text(self) -> str:
        start = self.skip(self.number("Q"))
        return self.data[start : self.position].decode(errors="replace")

    def skip(self, size: int) -> int:
        """Advance by `size` bytes, and return the previous position."""
        if self.position + size > len(self.data):
            raise struct.error
        self.position += size
        return self.position - size

    def skip_texts(self, count: int) -> None:
        # This runs once for each token and merge, so it uses local variables for speed.
        data, position, length_at = self.data, self.position, struct.Struct("<Q").unpack_from
        for _ in range(count):
            position += 8 + length_at(data, position)[0]
        self.skip(position - self.position)


def _read_values(cursor: _Cursor, metadata: dict[str, Any]) -> int:
    """Fill `metadata` as far as the data goes, and return how many tensors follow."""
    version = cursor.number("I")
    if version not in (2, 3):
        big_endian = version in (2 << 24, 3 << 24)
        form = "big-endian GGUF" if big_endian else f"GGUF version {version}"
        raise HeaderError(f"is {form}, which llama.cpp cannot load here")
    tensor_count, count = cursor.numbers("Q", 2)
    vocabulary = None
    for _ in range(count):
        key, kind = _name(cursor), cursor.number("I")
        if kind == _STRING:
            metadata[key] = cursor.text()
        elif kind != _ARRAY:
            metadata[key] = cursor.number(_code(kind))
        else:
            kind, length = cursor.number("I"), cursor.number("Q")
            if key == "tokenizer.ggml.tokens":
                vocabulary = length
            if kind == _STRING:
                cursor.skip_texts(length)
            elif length <= _LONGEST_KEPT_ARRAY:
                metadata[key] = list(cursor.numbers(_code(kind), length))
            else:
                cursor.skip(length * struct.calcsize(_code(kind)))
    if vocabulary is not None:
        metadata.setdefault(f"{metadata.get('general.architecture')}.vocab_size", vocabulary)
    return int(tensor_count)


def _tensor(cursor: _Cursor) -> tuple[str, tuple[int, ...], int]:
    """Read a tensor's name and shape, and where it ends."""
    name, dimensions = _name(cursor), cursor.number("I")
    if dimensions > 4:
        raise HeaderError("has a damaged header")
    shape = cursor.numbers("Q", dimensions)
    # A type newer than our table counts as empty: whether it loads is for the engine to say.
    block_weights, block_bytes = BLOCKS.get(cursor.number("I"), (1, 0))
    return name, shape, cursor.number("Q") + math.prod(shape) // block_weights * block_bytes


def _name(cursor: _Cursor) -> str:
    if not (name := cursor.text()):  # an unfinished, preallocated download is all zeros here
        raise HeaderError("has a damaged header")
    return name


def _code(kind: int) -> str:
    if kind not in _SCALARS:
        raise HeaderError("has a damaged header")
    return _SCALARS[kind]
