import base64
import urllib.parse
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from llama_gateway import limits
from llama_gateway.api.body import blobs, text
from llama_gateway.api.media import images
from llama_gateway.errors import GatewayError
from tests.support.pictures import HEIC, RED, b64, opened, saved, swatch, tiff

SPELLINGS = [
    b64,
    lambda data: f" {b64(data)}\n",
    lambda data: b64(data).rstrip("="),
    lambda data: base64.urlsafe_b64encode(data).decode(),
    lambda data: base64.encodebytes(data).decode().replace("\n", "\r\n"),
    lambda data: str(base64.b64encode(data)),
    lambda data: str(base64.encodebytes(data)),
    lambda data: urllib.parse.quote(b64(data), safe=""),
    lambda data: f"data:application/octet-stream;base64,{base64.b64encode(data)}",
    lambda data: f"data:image/jpeg;base64,data:image/png;charset=utf-8;base64,{b64(data)}",
]


@given(st.binary(min_size=3, max_size=200), st.integers(1, 99))
def test_every_spelling_of_base64_decodes(data, size):
    with patch.object(text, "SLICE", size):
        assert [blobs.decode(spell(data)) for spell in SPELLINGS] == [data] * len(SPELLINGS)


def test_long_files_are_encoded_without_seams():
    data = bytes(range(256)) * 2000
    assert blobs.encode(data) == b64(data)


@pytest.mark.parametrize("source", ["scan.png", "C:\\scans\\a.png", "é", "A"])
def test_what_is_not_base64_is_refused(source):
    with pytest.raises(GatewayError, match="not valid base64"):
        blobs.decode(source)


@pytest.mark.parametrize(
    "data",
    [
        *(swatch(name) for name in ("PNG", "JPEG", "GIF", "BMP")),
        saved(Image.new("RGBA", (8, 8), (1, 2, 3, 255)), "PNG"),
    ],
    ids=["PNG", "JPEG", "GIF", "BMP", "opaque"],
)
def test_a_good_image_is_left_alone(data):
    assert list(images.pages(data)) == [data]


@pytest.mark.parametrize("name", ["WEBP", "TIFF", "AVIF", "JPEG2000", "PPM", "HEIC"])
def test_other_formats_are_converted(name):
    (page,) = map(opened, images.pages(HEIC if name == "HEIC" else swatch(name)))
    assert page.format in ("PNG", "JPEG")
    assert page.size == (64, 32)
    assert page.getpixel((9, 9)) == pytest.approx(RED, abs=6)


def test_a_tiff_gives_its_pages_in_order():
    scan = tiff(Image.new("1", (8, 8), 1), Image.new("CMYK", (9, 9), (0, 255, 255, 0)))
    pages = [opened(page).convert("RGB") for page in images.pages(scan)]
    assert [(page.width, page.getpixel((0, 0))) for page in pages] == [
        (8, (255, 255, 255)),
        (9, (255, 0, 0)),
    ]


def test_a_scanners_thumbnail_is_no_page():
    thumbnail = Image.new("L", (2, 2))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    scan = tiff(Image.new("L", (8, 8)), thumbnail, Image.new("L", (9, 9)))
    assert [opened(page).width for page in images.pages(scan)] == [8, 9]


def test_sixteen_bit_grey_keeps_its_shade():
    (page,) = images.pages(saved(Image.new("I;16", (8, 8), 0x4000), "TIFF"))
    assert opened(page).getpixel((0, 0)) == 0x40


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_sideways_photograph_is_turned_upright(name):
    exif = Image.Exif()
    exif[274] = 6
    image = Image.new("L", (64, 32), 255)
    image.paste(0, (0, 0, 16, 16))
    (page,) = map(opened, images.pages(saved(image, name, exif=exif)))
    assert page.size == (32, 64)
    assert page.convert("L").getpixel((28, 4)) < 20


@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
def test_ink_on_a_transparent_ground_stays_visible(ink, paper):
    image = Image.new("RGBA", (8, 8), (ink, ink, ink, 0))
    image.putpixel((0, 0), (ink, ink, ink, 255))
    (page,) = map(opened, images.pages(saved(image, "PNG")))
    assert (page.getpixel((0, 0)), page.getpixel((1, 1))) == ((ink,) * 3, (paper,) * 3)


def test_pixels_are_limited_on_every_page(monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 100)
    with pytest.raises(GatewayError, match="11 x 10 pixels"):
        list(images.pages(tiff(Image.new("1", (10, 10)), Image.new("1", (11, 10)))))
    with pytest.raises(GatewayError, match="limit for WebP is 50"):
        list(images.pages(saved(Image.new("L", (10, 10)), "WEBP")))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"%PDF-1.7", "PDF cannot be read"),
        (b'<?xml version="1.0"?>\n<svg/>', "SVG cannot be read"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not an image"),
        (b"", "not an image"),
        (saved(Image.effect_noise((64, 64), 50), "PNG")[:-200], "PNG image is damaged"),
        (saved(Image.effect_noise((64, 64), 50), "JPEG")[:-200], "JPEG image is damaged"),
    ],
    ids=["PDF", "SVG", "EPS", "empty", "cut PNG", "cut JPEG"],
)
def test_what_cannot_be_read_is_named(data, cause):
    with pytest.raises(GatewayError, match=cause):
        list(images.pages(data))


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "GIF", "WEBP", "TIFF"]), st.integers(0, 80), st.binary())
def test_a_damaged_image_is_read_or_refused(name, place, junk):
    data = swatch(name)
    try:
        pages = list(images.pages(data[:place] + junk + data[place + len(junk) :]))
    except GatewayError as error:
        assert error.status == 400
    else:
        assert opened(pages[0]).format in ("PNG", "JPEG", "GIF")
