"""Show grey samples of more than 8 bits, which Pillow would only clip."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_BITS, _PHOTOMETRIC, _MOST, _FORMAT = 258, 262, 281, 339  # These are TIFF tags.
_WHITE_IS_ZERO, _UNSIGNED = 0, (1,)
_SENSOR_BITS = (8, 10, 12, 14, 16)
_STRIP_PIXELS = 1 << 20  # A whole scan as floats would take several times its own memory.


def to_eight_bits(image: Image.Image) -> Image.Image:
    tags = dict(getattr(image, "tag_v2", {}))
    is_unsigned = image.mode != "F" and tags.get(_FORMAT, _UNSIGNED) == _UNSIGNED
    low, high = np.inf, -np.inf
    for _, strip in _strips(image, is_unsigned):
        finite = strip[np.isfinite(strip)]
        low, high = finite.min(initial=low), finite.max(initial=high)
    if is_unsigned:
        black, white = 0.0, _unsigned_white(tags, low, high)
    else:
        black, white = _signed_range(low, high)
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        black, white = white, black
    result = Image.new("L", image.size)
    for top, strip in _strips(image, is_unsigned):
        shades = np.nan_to_num((strip - black) * (255 / (white - black)), nan=255)
        result.paste(Image.fromarray(shades.clip(0, 255).round().astype(np.uint8)), (0, top))
    return result


def _strips(image: Image.Image, is_unsigned: bool) -> Iterator[tuple[int, NDArray[np.float64]]]:
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = np.asarray(image.crop((0, top, image.width, min(top + rows, image.height))))
        if is_unsigned and image.mode == "I":  # Pillow holds these as signed numbers.
            strip = strip.view(np.uint32)
        yield top, strip.astype(np.float64)


def _unsigned_white(tags: dict[int, Any], low: float, high: float) -> float:
    """Scanners and cameras often store 10 or 12 bits in 16 without saying so."""
    full = float(2 ** tags.get(_BITS, (16,))[0] - 1)
    if 0 < high <= (declared := tags.get(_MOST, (full,))[0]) < full:
        return float(declared)
    if low == high:
        return full
    if high < 128:  # These are labels or a mask.
        return high
    return min(full, next((2.0**bits - 1 for bits in _SENSOR_BITS if high < 2**bits), high))


def _signed_range(low: float, high: float) -> tuple[float, float]:
    """Floats run from 0 to 1 or to 255 by custom. Any other range is stretched."""
    for white in (1, 255):
        # Sharpening and resizing overshoot a little.
        if low >= -white / 4 and white / 2 <= high <= white * 1.25:
            return 0, white
    return (low, high) if low < high else (0, 1)
