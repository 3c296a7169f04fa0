import codecs
import gzip
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_gateway import limits
from llama_gateway.api.body import text
from llama_gateway.errors import GatewayError

BODY = '{"prompt": "Café – 5 €"}'  # noqa: RUF001


@pytest.mark.parametrize("charset", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_unicode_encodings_need_no_label(charset, mark):
    assert text.to_utf8((mark + BODY).encode(charset), "application/json") == BODY.encode()


@pytest.mark.parametrize("label", ["windows-1252", '"Windows-1252"', "ISO-8859-1"])
def test_a_declared_charset_is_decoded(label):
    assert text.to_utf8(BODY.encode("cp1252"), f"text/plain; charset={label}") == BODY.encode()


@pytest.mark.parametrize("label", ["UTF-8", "utf8", "us-ascii", "utf-16"])
def test_utf8_is_not_copied(label):
    body = BODY.encode()
    assert text.to_utf8(body, f"application/json; charset={label}") is body


def test_ascii_is_read_under_any_label():
    assert text.to_utf8(b"{}", "application/json; charset=binary") == b"{}"


def test_a_byte_order_mark_beats_the_label():
    assert text.to_utf8(BODY.encode("utf-16"), "text/plain; charset=latin1") == BODY.encode()


@pytest.mark.parametrize("label", ["punycode", "zlib", "klingon"])
def test_only_character_sets_are_decoded(label):
    with pytest.raises(GatewayError, match=label) as caught:
        text.to_utf8(BODY.encode("cp1252"), f"application/json; charset={label}")
    assert caught.value.status == 415


def test_a_character_may_straddle_two_slices():
    long = '{"a":"' + "😀" * text.SLICE + '"}'
    assert text.to_utf8(long.encode("utf-16"), "") == long.encode()


def test_cut_utf16_is_named():
    with pytest.raises(GatewayError, match="not valid utf-16"):
        text.to_utf8(codecs.BOM_UTF16_LE + b"{\0}", "")


@given(st.binary(), st.binary())
def test_inflating_undoes_every_form_of_compression(first, second):
    assert text.inflate(gzip.compress(first) + gzip.compress(second), "") == first + second
    assert text.inflate(zlib.compress(first), "deflate") == first
    assert text.inflate(zlib.compress(first, wbits=-15), "Deflate") == first


def test_the_size_limit_holds_after_inflating(monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", limits.MIB)
    assert len(text.inflate(gzip.compress(bytes(limits.MIB)), "gzip")) == limits.MIB
    with pytest.raises(GatewayError, match="over 1 MiB") as caught:
        text.inflate(gzip.compress(bytes(limits.MIB + 1)), "gzip")
    assert caught.value.status == 413


@pytest.mark.parametrize(
    ("body", "coding", "cause"),
    [
        (gzip.compress(b"{}")[:-4], "gzip", "cut short"),
        (gzip.compress(b"") * 10_001, "gzip", "joins more than"),
        (b"{}", "gzip", "does not begin as gzip"),
        (b"{}", "br", "'br' is not supported"),
    ],
    ids=["cut", "members", "mislabelled", "brotli"],
)
def test_bad_compression_is_named(body, coding, cause):
    with pytest.raises(GatewayError, match=cause):
        text.inflate(body, coding)
