"""Convert an image where the engine's small decoder would not show it as a viewer does."""

import io
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count
from typing import TYPE_CHECKING

from llama_gateway import limits
from llama_gateway.api.body import blobs
from llama_gateway.api.media import attachments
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
_ENGINE_READS = ("PNG", "JPEG", "GIF", "BMP")
_PHOTOGRAPHS = ("JPEG", "HEIC", "AVIF")  # As PNG these would be ten times the size.
_COSTLY = ("WebP", "AVIF", "JPEG 2000")  # Decoding these takes twice the memory.
_SUBFILE_TYPE, _ORIENTATION = 254, 274  # These are TIFF and Exif tags.


def pages(data: bytes) -> Iterator[bytes]:
    """Each page of a TIFF, or any other file's picture. One that needs no change is not copied.

    The file is opened afresh for each page, so that no pixels are held between two of them.
    """
    kind = blobs.sniff(data)
    if kind is None or kind.name not in _DECODERS:
        raise unreadable(kind)
    name = kind.name
    for frame in _tiff_pages(data) if name == "TIFF" else [0]:
        yield _page(data, name, frame)


def _page(data: bytes, name: str, frame: int) -> bytes:
    with _opened(data, name) as image:
        if frame:
            image.seek(frame)
        if image.width * image.height > _most_pixels(name):
            raise _too_large(name, f"{image.width} x {image.height} pixels")
        return data if _engine_reads(image, name) else _converted(image, name)


@contextmanager
def _opened(data: bytes, name: str) -> Iterator["Image"]:
    from PIL import Image, UnidentifiedImageError

    if name == "HEIC":
        import pi_heif

        pi_heif.register_heif_opener(thumbnails=False)
    try:
        with closing(Image.open(io.BytesIO(data), formats=[_DECODERS[name]])) as image:
            yield image
    except GatewayError:
        raise
    except Image.DecompressionBombError:
        raise _too_large(name, "far too many pixels") from None
    except Exception as error:  # Pillow raises a dozen types for a damaged file.
        reason = "bad header" if isinstance(error, UnidentifiedImageError) else error
        message = f"This {name} image is damaged or cut short ({reason}). Send the whole file."
        raise GatewayError(400, "invalid_image", message) from None


def unreadable(kind: blobs.Kind | None) -> GatewayError:
    if kind and kind.name == "PDF":
        message = "PDF cannot be read. Render its pages as images first, with pdftoppm for example."
    else:
        found = f"{kind.name} cannot be read as" if kind else "This is not"
        message = f"{found} an image. Send one of: {', '.join(_DECODERS)}."
    return GatewayError(400, "unsupported_image", message)


def _most_pixels(name: str) -> int:
    return limits.IMAGE_PIXELS // (2 if name in _COSTLY else 1)


def _too_large(name: str, size: str) -> GatewayError:
    message = (
        f"The image has {size}; the limit for {name} is {_most_pixels(name):,}. Scale it down."
    )
    return GatewayError(400, "image_too_large", message)


def _tiff_pages(data: bytes) -> list[int]:
    """The frames that are pages. Scanners store thumbnails as frames too."""
    frames = [0]
    with _opened(data, "TIFF") as image, suppress(EOFError):
        for frame in count(1):
            image.seek(frame)
            attachments.check_count(frame + 1)
            if not image.getexif().get(_SUBFILE_TYPE, 0) & 1:
                frames.append(frame)
    return frames


def _engine_reads(image: "Image", name: str) -> bool:
    """The engine ignores Exif rotation, and shows the black beneath transparent pixels."""
    if name not in _ENGINE_READS or image.getexif().get(_ORIENTATION, 1) in range(2, 9):
        return False
    if name == "BMP" and image.info.get("compression") in (1, 2):  # It is run-length coded.
        return False
    image.draft(None, (1, 1))  # This checks all of a JPEG in a 64th of the memory.
    image.load()
    return not _is_transparent(image)


def _is_transparent(image: "Image") -> bool:
    if not image.has_transparency_data:
        return False
    alpha = (image if image.mode in ("RGBA", "LA") else image.convert("RGBA")).getchannel("A")
    return alpha.getextrema()[0] != 255


def _converted(image: "Image", name: str) -> bytes:
    from PIL import ImageOps

    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # convert() alone would clip 16 bits of grey to white.
        image = image.convert("I").point(lambda value: value / 256).convert("L")
    elif _is_transparent(image):
        image = _on_background(image)
    elif image.mode not in ("1", "L", "RGB"):
        image = image.convert("RGB")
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
