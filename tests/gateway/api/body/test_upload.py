import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_gateway.api.body import upload
from llama_gateway.errors import GatewayError
from tests.support.pdfs import form
from tests.support.pictures import b64, swatch

PNG = swatch()
AWKWARD = st.lists(st.sampled_from([b"\r\n", b"\n", b"\r", b"--", b"a", b"\xff"])).map(b"".join)


@given(st.lists(AWKWARD, min_size=1, max_size=4))
def test_files_come_out_as_another_library_put_them_in(files):
    assert [part.content for part in upload.split(*form(file=files))] == files


@given(st.integers(0, 400), st.binary(max_size=9))
def test_a_damaged_form_is_read_or_refused(place, junk):
    body, content_type = form(prompt="Hi", image=PNG)
    try:
        document = upload.from_form(body[:place] + junk + body[place + 3 :], content_type)
    except GatewayError as error:
        assert error.status == 400
    else:
        assert len(document.get("images", [])) <= 1


def test_fields_mean_what_they_would_in_json():
    fields = {"prompt": "[é]", "response_format": '{"type": "json_object"}', "stop": ["a", "b"]}
    assert upload.from_form(*form(file=PNG, image=b64(PNG), dpi="", **fields)) == {
        **fields,
        "response_format": {"type": "json_object"},
        "images": [PNG, b64(PNG)],
    }


def test_a_form_that_was_put_together_by_hand_is_read():
    body = b"--x\ncontent-disposition: form-data; name=image\n\n%s\n--x--" % PNG
    assert upload.from_form(body, "multipart/form-data") == {"images": [PNG]}


def test_a_recording_is_not_for_ocr():
    assert upload.from_form(*form(file=b"RIFF\0\0\0\0WAVE", model="whisper")) == {}


def test_a_cut_form_is_refused():
    body, content_type = form(image=PNG)
    with pytest.raises(GatewayError, match="cut short"):
        upload.from_form(body[:-60], content_type)
