"""Convert an image where the engine's small decoder would not show it as a viewer does."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from llama_gateway import limits
from llama_gateway.api.body import blobs
from llama_gateway.api.media import engine_decoder
from llama_gateway.errors import GatewayError

if TYPE_CHECKING:
    from PIL.Image import Image

# These map our names to Pillow's. Its other decoders are never tried, since one runs Ghostscript.
_DECODERS = {
    "PNG": "PNG",
    "JPEG": "JPEG",
    "GIF": "GIF",
    "BMP": "BMP",
    "WebP": "WEBP",
    "TIFF": "TIFF",
    "HEIC": "HEIF",
    "AVIF": "AVIF",
    "JPEG 2000": "JPEG2000",
    "PNM": "PPM",
    "Photoshop": "PSD",
}
_PHOTOGRAPHS = ("JPEG", "HEIC", "AVIF")  # As PNG these would be ten times the size.
_COSTLY = ("WebP", "AVIF", "JPEG 2000")  # Decoding these takes twice the memory.
_ORIENTATION, _X_RESOLUTION, _Y_RESOLUTION = 274, 282, 283  # These are TIFF and Exif tags.
_JPEG_SCAN, _JPEG_END = b"\xff\xda", b"\xff\xd9"


def frames(data: bytes) -> list[int]:
    """The frames that are pages. Only a TIFF has more than one."""
    name = _format_of(data)
    if name != "TIFF":
        return [0]
    from llama_gateway.api.media import tiff

    tiff.register_layouts()
    with _opened(data, name) as image:
        return tiff.page_frames(image)


def page(data: bytes, frame: int) -> bytes:
    """One of the `frames` as PNG or JPEG. A file that needs no change is not copied.

    The file is opened afresh for each page, so that no pixels are held between two of them.
    """
    name = _format_of(data)
    if name == "JPEG" and data.rfind(_JPEG_END) < data.rfind(_JPEG_SCAN):
        data = _with_end_marker(data)
    with _opened(data, name, frame) as image:
        if name == "TIFF":
            from llama_gateway.api.media import tiff

            tiff.mend_byte_order(image)
        if engine_decoder.reads(data, name) and _needs_no_change(image):
            return data
        return _encoded(_as_seen(image), name)


def _format_of(data: bytes) -> str:
    kind = blobs.sniff(data)
    if kind is None or kind.name not in _DECODERS:
        found = f"{kind.name} cannot be read as" if kind else "This is not"
        message = f"{found} an image. Send one of: {', '.join(_DECODERS)}, PDF."
        raise GatewayError(400, "unsupported_image", message)
    return kind.name


@contextmanager
def _opened(data: bytes, name: str, frame: int = 0) -> Iterator["Image"]:
    from PIL import Image, UnidentifiedImageError

    if name == "HEIC":
        import pi_heif

        pi_heif.register_heif_opener(thumbnails=False)
    try:
        with closing(Image.open(io.BytesIO(data), formats=[_DECODERS[name]])) as image:
            if frame:
                image.seek(frame)
            if image.width * image.height > _most_pixels(name):
                raise _too_large(name, f"{image.width} x {image.height} pixels")
            yield image
    except GatewayError:
        raise
    except Image.DecompressionBombError:
        raise _too_large(name, "far too many pixels") from None
    except Exception as error:  # Pillow raises a dozen types for a damaged file.
        reason = "bad header" if isinstance(error, UnidentifiedImageError) else error
        raise _damaged(name, str(reason)) from None


def _damaged(name: str, reason: str) -> GatewayError:
    message = f"This {name} image is damaged or cut short ({reason}). Send the whole file."
    return GatewayError(400, "invalid_image", message)


def _most_pixels(name: str) -> int:
    return limits.IMAGE_PIXELS // (2 if name in _COSTLY else 1)


def _too_large(name: str, size: str) -> GatewayError:
    message = (
        f"The image has {size}; the limit for {name} is {_most_pixels(name):,}. Scale it down."
    )
    return GatewayError(400, "image_too_large", message)


def _with_end_marker(data: bytes) -> bytes:
    """Mend a JPEG that lacks only its last marker.

    With the marker, a JPEG that was cut anywhere decodes without an error. But it is whole only
    if the picture stays the same whatever bytes are put before the marker.
    """
    data, pictures = data.removesuffix(b"\xff"), set()
    for filler in (b"", bytes(range(1, 255))):
        with _opened(data + filler + _JPEG_END, "JPEG") as image:
            image.draft(None, (max(1, image.width // 4), max(1, image.height // 4)))
            pictures.add(hashlib.sha256(image.tobytes()).digest())
    if len(pictures) > 1:
        raise _damaged("JPEG", "its end is missing")
    return data + _JPEG_END


def _needs_no_change(image: "Image") -> bool:
    """The engine ignores rotation and pixel shape, and shows what is under transparent pixels."""
    if image.getexif().get(_ORIENTATION, 1) in range(2, 9) or _pixel_height(image) != 1:
        return False
    image.draft(None, (1, 1))  # This checks all of a JPEG in a 64th of the memory.
    image.load()
    return not _is_transparent(image)


def _pixel_height(image: "Image") -> float:
    """How tall a pixel is for its width, once upright. In a fax it is about 2."""
    tags, info = image.getexif(), image.info
    across, down = tags.get(_X_RESOLUTION), tags.get(_Y_RESOLUTION)
    if image.format != "TIFF":
        stated = info.get("jfif_density") or info.get("aspect") or info.get("dpi")
        across, down = stated or (across, down)
    try:
        height = float(across) / float(down)  # type: ignore[arg-type]
    except (TypeError, ValueError, ZeroDivisionError):
        return 1
    if not 1 / 5 < height < 5 or 0.95 < height < 1.05:  # It is nonsense, or too slight to see.
        return 1
    return 1 / height if tags.get(_ORIENTATION) in range(5, 9) else height


def _is_transparent(image: "Image") -> bool:
    if not image.has_transparency_data:
        return False
    alpha = (image if image.mode in ("RGBA", "LA") else image.convert("RGBA")).getchannel("A")
    return alpha.getextrema()[0] != 255


def _as_seen(image: "Image") -> "Image":
    from PIL import ImageOps

    pixel_height = _pixel_height(image)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "La":
        image = image.convert("LA")
    if image.mode[0] in "IF":
        from llama_gateway.api.media import depth

        image = depth.to_eight_bits(image)
    elif _is_transparent(image):
        image = _on_background(image)
    elif image.mode not in ("1", "L", "RGB"):
        image = image.convert("RGB")
    return image if pixel_height == 1 else _with_square_pixels(image, pixel_height)


def _with_square_pixels(image: "Image", pixel_height: float) -> "Image":
    """Stretch the coarser direction, so that no detail is lost, as far as the limit allows."""
    width = image.width * max(1, 1 / pixel_height)
    height = image.height * max(1, pixel_height)
    scale = min(1, (limits.IMAGE_PIXELS / (width * height)) ** 0.5)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return (image.convert("L") if image.mode == "1" else image).resize(size)


def _encoded(image: "Image", name: str) -> bytes:
    image.info = {}  # Pillow would write a transparent colour or a profile that no longer applies.
    output = io.BytesIO()
    if name in _PHOTOGRAPHS:
        image.save(output, "JPEG", quality=95)
    else:
        image.save(output, "PNG", compress_level=1)
    return output.getvalue()


def _on_background(image: "Image") -> "Image":
    """Lay the image on white, or on black if all that is visible in it is nearly white."""
    from PIL import Image, ImageStat

    ink = image if image.mode == "RGBA" else image.convert("RGBA")
    darkest, _ = ImageStat.Stat(ink.convert("L"), ink.getchannel("A")).extrema[0]
    paper = Image.new("RGB", ink.size, "black" if darkest > 200 else "white")
    paper.paste(ink, mask=ink)
    return paper
