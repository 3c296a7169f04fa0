"""TIFF's pages, and the deep grey layouts that Pillow can unpack but does not list."""

from contextlib import suppress
from functools import cache
from itertools import count

from PIL import Image, TiffImagePlugin
from PIL.TiffImagePlugin import II, MM

from llama_gateway.api.media.attachments import check_count

_SUBFILE_TYPE = 254
_THUMBNAIL_OR_MASK = 0b101
_NATIVE = {
    "I;16BS": "I;16NS",
    "I;32B": "I;32N",
    "I;32BS": "I;32NS",
    "F;32BF": "F;32NF",
    "F;64BF": "F;64NF",
}


@cache
def register_layouts() -> None:
    """A key is the byte order, polarity, sample format, bit order, depth and extra samples."""
    layouts = TiffImagePlugin.OPEN_INFO
    layouts.setdefault((MM, 1, (1,), 1, (12,), ()), ("I;16", "I;12"))
    layouts.setdefault((MM, 1, (1,), 1, (32,), ()), ("I", "I;32B"))
    layouts.setdefault((II, 1, (3,), 1, (64,), ()), ("F", "F;64F"))
    layouts.setdefault((MM, 1, (3,), 1, (64,), ()), ("F", "F;64BF"))
    for key, modes in list(layouts.items()):
        if key[1] == 1 and modes[0][0] in "IF":  # depth.py inverts these if white is zero.
            layouts.setdefault((key[0], 0, *key[2:]), modes)


def page_frames(image: Image.Image) -> list[int]:
    """The frames that are pages. Scanners store thumbnails and masks as frames too."""
    frames = []
    with suppress(EOFError):
        for frame in count():
            image.seek(frame)
            check_count(frame + 1)
            if not image.getexif().get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK:
                frames.append(frame)
    return frames or [0]


def mend_byte_order(image: Image.Image) -> None:
    """libtiff gives samples in this machine's byte order, and Pillow would swap them again."""
    assert isinstance(image, TiffImagePlugin.TiffImageFile)
    match image.tile:
        case [("libtiff", _, _, (str(layout), *rest)) as tile] if layout in _NATIVE:
            image.tile = [tile._replace(args=(_NATIVE[layout], *rest))]
