"""Recognise the files that stb_image, the engine's decoder, is known to read as a viewer does.

It refuses some valid files, and misreads others without an error. So only the plainest PNG and
JPEG are trusted. GIF and BMP have too many variants, and lose nothing as PNG.
"""

import re
import struct

_PNG_CRITICAL = (b"IHDR", b"PLTE", b"IDAT")
_FRAMES = (0xC0, 0xC1, 0xC2)  # These are the Huffman-coded kinds: not arithmetic, nor lossless.
_HUFFMAN, _END, _SCAN = 0xC4, 0xD9, 0xDA
# Restart markers are not among these: after a misplaced one, the rest is silently left undecoded.
_SEGMENTS = {*_FRAMES, _HUFFMAN, _SCAN, 0xDB, 0xFE, *range(0xE0, 0xF0)}
_AFTER_SCAN = re.compile(rb"\xff[^\x00]")


def reads(data: bytes, name: str) -> bool:
    try:
        return (name == "PNG" and _is_plain_png(data)) or (name == "JPEG" and _is_plain_jpeg(data))
    except (struct.error, IndexError):  # The file ends early.
        return False


def _is_plain_png(data: bytes) -> bool:
    if data[12:16] != b"IHDR" or data[24] > 8:  # Deeper samples may not fill their range.
        return False
    position = 8
    while True:
        length, kind = struct.unpack_from(">I4s", data, position)
        if kind == b"IEND":
            return True
        if kind == b"tRNS" or not (kind in _PNG_CRITICAL or kind[:1].islower()):
            return False
        position += length + 12


def _is_plain_jpeg(data: bytes) -> bool:
    position, has_tables = 2, False
    while data[position] == 0xFF and (marker := data[position + 1]) in _SEGMENTS:
        start = position + 4
        position += 2 + struct.unpack_from(">H", data, position + 2)[0]
        has_tables |= marker == _HUFFMAN  # Frames from webcams leave the standard tables out.
        if marker in _FRAMES and not _is_plain_frame(data[start:position]):
            return False
        if marker == _SCAN:
            if not has_tables or not (following := _AFTER_SCAN.search(data, position)):
                return False
            position = following.start()
    return data[position] == 0xFF and data[position + 1] == _END


def _is_plain_frame(header: bytes) -> bool:
    """It is grey or YCbCr in 8 bits, and its colours are sampled in one of the usual ways."""
    depth, names, sampling = header[0], header[6::3], header[7::3]
    is_usual = sampling[:1] in b"\x11\x12\x21\x22" and sampling[1:] in (b"", b"\x11\x11")
    return depth == 8 and is_usual and names != b"RGB"
