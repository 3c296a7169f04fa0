import base64
import struct
import urllib.parse
import zlib
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from llama_gateway import limits
from llama_gateway.api.body import blobs, text
from llama_gateway.api.media import images
from llama_gateway.errors import GatewayError
from tests.support.pictures import HEIC, RED, b64, opened, saved, sign, swatch, tiff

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

NOISE = Image.frombytes("L", (64, 64), np.random.default_rng(0).bytes(64 * 64)).convert("RGB")


def pages_of(data):
    return [images.page(data, frame) for frame in images.frames(data)]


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
        swatch("PNG"),
        swatch("JPEG", dpi=(300, 299)),
        saved(NOISE, "JPEG", progressive=True),
        saved(Image.new("RGBA", (8, 8), (1, 2, 3, 255)), "PNG"),
    ],
    ids=["PNG", "JPEG", "progressive", "opaque"],
)
def test_a_good_image_is_left_alone(data):
    assert pages_of(data) == [data]


@pytest.mark.parametrize("name", ["WEBP", "TIFF", "AVIF", "JPEG2000", "PPM", "HEIC", "GIF", "BMP"])
def test_other_formats_are_converted(name):
    (page,) = map(opened, pages_of(HEIC if name == "HEIC" else swatch(name)))
    assert page.format in ("PNG", "JPEG")
    assert page.size == (64, 32)
    assert page.getpixel((9, 9)) == pytest.approx(RED, abs=6)


def test_a_tiff_gives_its_pages_in_order():
    scan = tiff(Image.new("1", (8, 8), 1), Image.new("CMYK", (9, 9), (0, 255, 255, 0)))
    pages = [opened(page).convert("RGB") for page in pages_of(scan)]
    assert [(page.width, page.getpixel((0, 0))) for page in pages] == [
        (8, (255, 255, 255)),
        (9, (255, 0, 0)),
    ]


def test_a_scanners_thumbnail_is_no_page():
    thumbnail = Image.new("L", (2, 2))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    scan = tiff(Image.new("L", (8, 8)), thumbnail, Image.new("L", (9, 9)))
    assert [opened(page).width for page in pages_of(scan)] == [8, 9]


def test_sixteen_bit_grey_keeps_its_shade():
    (page,) = pages_of(saved(Image.new("I;16", (8, 8), 0x4000), "TIFF"))
    assert opened(page).getpixel((0, 0)) == 0x40


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_sideways_photograph_is_turned_upright(name):
    exif = Image.Exif()
    exif[274] = 6
    image = Image.new("L", (64, 32), 255)
    image.paste(0, (0, 0, 16, 16))
    (page,) = map(opened, pages_of(saved(image, name, exif=exif)))
    assert page.size == (32, 64)
    assert page.convert("L").getpixel((28, 4)) < 20


@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
def test_ink_on_a_transparent_ground_stays_visible(ink, paper):
    image = Image.new("RGBA", (8, 8), (ink, ink, ink, 0))
    image.putpixel((0, 0), (ink, ink, ink, 255))
    (page,) = map(opened, pages_of(saved(image, "PNG")))
    assert (page.getpixel((0, 0)), page.getpixel((1, 1))) == ((ink,) * 3, (paper,) * 3)


def grey_tiff(samples, order="<", bits=None, white_is_zero=False, deflate=False, most=None):
    """One row, written by hand because Pillow saves few of these layouts."""
    data = samples.astype(samples.dtype.newbyteorder(order)).tobytes()
    if bits:
        data = int("".join(f"{each:0{bits}b}" for each in samples), 2).to_bytes(
            len(samples) * bits // 8
        )
    data = zlib.compress(data) if deflate else data
    tags = {256: len(samples), 257: 1, 258: bits or 8 * samples.itemsize, 259: 8 if deflate else 1}
    tags |= {262: int(not white_is_zero), 273: 256, 279: len(data)} | ({281: most} if most else {})
    tags[339] = " uif".index(samples.dtype.kind)
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    entries = (struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return (head + b"".join(entries)).ljust(256, b"\0") + data


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("white_is_zero", [False, True])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    ("kind", "black", "white", "options"),
    [
        ("u2", 0, 65535, {}),
        ("u2", 0, 4095, {"bits": 12}),
        ("u2", 0, 4095, {}),
        ("u2", 0, 255, {}),
        ("u2", 0, 3000, {"most": 3000}),
        ("i2", -1000, 3000, {}),
        ("u4", 0, 2**32 - 1, {}),
        ("i4", 0, 255, {}),
        ("f4", 0, 1, {}),
        ("f4", 0, 255, {}),
        ("f4", -1, 1, {}),
        ("f8", 0, 65535, {}),
    ],
)
def test_deep_grey_looks_as_the_page_did(
    kind, black, white, options, order, white_is_zero, deflate
):
    samples = np.linspace(black, white, 4).astype(kind)[:: -1 if white_is_zero else 1]
    data = grey_tiff(samples, order, white_is_zero=white_is_zero, deflate=deflate, **options)
    (page,) = map(opened, pages_of(data))
    assert list(page.tobytes()) == pytest.approx([0, 85, 170, 255], abs=1)


def test_missing_samples_are_paper():
    (page,) = pages_of(grey_tiff(np.array([np.nan, 0, 0.2, 1], "f4")))
    assert list(opened(page).tobytes()) == [255, 0, 51, 255]


@pytest.mark.parametrize("name", ["PNG", "PPM", "JPEG2000"])
def test_twelve_bits_stored_in_sixteen_are_not_dark(name):
    (page,) = pages_of(saved(Image.fromarray(np.array([[0, 4095]], "u2")), name))
    assert list(opened(page).tobytes()) == [0, 255]


@pytest.mark.parametrize("name", ["TIFF", "PNG", "JPEG", "BMP"])
@pytest.mark.parametrize(
    ("dpi", "size"), [((204, 98), (204, 204)), ((100, 200), (408, 98)), ((1, 300), (204, 98))]
)
def test_pixels_become_square(name, dpi, size):
    (page,) = pages_of(saved(Image.new("1", (204, 98)), name, dpi=dpi))
    assert opened(page).size == size


def test_each_page_of_a_fax_has_its_own_shape_and_turn():
    fine, turned = Image.new("1", (20, 20)), Image.new("1", (20, 10))
    fine.encoderinfo = {"dpi": (200, 200)}
    turned.encoderinfo = {"dpi": (200, 100), "tiffinfo": {274: 6}}
    scan = saved(
        Image.new("1", (20, 10)),
        "TIFF",
        save_all=True,
        append_images=[fine, turned],
        dpi=(200, 100),
    )
    assert [opened(page).size for page in pages_of(scan)] == [(20, 20)] * 3


def without_segments(jpeg, marker):
    while (start := jpeg.find(marker)) > 0:
        jpeg = jpeg[:start] + jpeg[start + 2 + int.from_bytes(jpeg[start + 2 : start + 4]) :]
    return jpeg


def with_palette(bmp):
    return bmp[:10] + struct.pack("<I", 54 + 16) + bmp[14:54] + bytes(16) + bmp[54:]


JPEG, PNG = saved(sign("Hi"), "JPEG"), saved(sign("Hi"), "PNG")
RESTARTING = saved(sign("Hi"), "JPEG", restart_marker_rows=1)
MISREAD_BY_THE_ENGINE = {
    "BMP with a palette": with_palette(saved(sign("Hi"), "BMP")),
    "JPEG without tables": without_segments(JPEG, b"\xff\xc4"),
    "JPEG with stray bytes": JPEG.replace(b"\xff\xda", b"\0\0\xff\xda"),
    "JPEG padded before a restart": RESTARTING.replace(b"\xff\xd1", bytes(9) + b"\xff\xd1"),
    "JPEG in RGB": saved(sign("Hi"), "JPEG", keep_rgb=True),
    "PNG without an end": PNG[:-12],
}


@pytest.mark.parametrize("name", MISREAD_BY_THE_ENGINE)
def test_what_the_engine_may_misread_is_converted(name):
    (page,) = pages_of(MISREAD_BY_THE_ENGINE[name])
    assert page != MISREAD_BY_THE_ENGINE[name]
    assert pages_of(page) == [page]
    assert np.abs(np.asarray(opened(page), int) - np.asarray(sign("Hi"))).mean() < 1


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_no_more(progressive):
    whole = saved(NOISE, "JPEG", progressive=progressive)
    assert pages_of(whole[:-2]) == pages_of(whole[:-1]) == [whole]
    for lost in (100, 500, 1500):
        with pytest.raises(GatewayError, match="cut short"):
            pages_of(whole[:-lost])


def test_pixels_are_limited_on_every_page(monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 100)
    with pytest.raises(GatewayError, match="11 x 10 pixels"):
        pages_of(tiff(Image.new("1", (10, 10)), Image.new("1", (11, 10))))
    with pytest.raises(GatewayError, match="limit for WebP is 50"):
        pages_of(saved(Image.new("L", (10, 10)), "WEBP"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'<?xml version="1.0"?>\n<svg/>', "SVG cannot be read"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not an image"),
        (b"", "not an image"),
        (saved(Image.effect_noise((64, 64), 50), "PNG")[:-200], "PNG image is damaged"),
        (saved(Image.effect_noise((64, 64), 50), "JPEG")[:-200], "JPEG image is damaged"),
    ],
    ids=["SVG", "EPS", "empty", "cut PNG", "cut JPEG"],
)
def test_what_cannot_be_read_is_named(data, cause):
    with pytest.raises(GatewayError, match=cause):
        pages_of(data)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "GIF", "WEBP", "TIFF"]), st.integers(0, 80), st.binary())
def test_a_damaged_image_is_read_or_refused(name, place, junk):
    data = swatch(name)
    try:
        pages = pages_of(data[:place] + junk + data[place + len(junk) :])
    except GatewayError as error:
        assert error.status == 400
    else:
        assert opened(pages[0]).format in ("PNG", "JPEG")
