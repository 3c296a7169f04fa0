import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_supervisor.environment import corrections, unquoted


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('"true"', "true"),
        (" '4096'\r", "4096"),
        ("\u201ca/b\u201d", "a/b"),
        ("/a.gguf\r", "/a.gguf"),
        ('''"{"a": "b"}"''', '{"a": "b"}'),
        (r'''"{\"a\": \"b\"}"''', '{"a": "b"}'),
        *[(text, text) for text in ('"', '"a","b"', '"a" b', "\n", "{{ 'a' }}\n")],
    ],
)
def test_a_value_is_read_as_it_was_meant(written, meant):
    assert unquoted(written) == meant


@given(st.text(), st.sampled_from("\"'"))
def test_quoting_is_undone(text, quote):
    assert unquoted(quote + text.replace(quote, f"\\{quote}") + quote) == text


def test_only_our_variables_change_and_no_key_is_split_or_lost():
    ours = ("OPTION_TGI_COMPAT", "HF_TOKEN", "AWS_REGION", "LLAMA_API_KEY", "SM_LLAMA_CPP_MODEL")
    assert corrections(dict.fromkeys((*ours, "PS1"), "'a'")) == dict.fromkeys(ours, "a")
    assert corrections({"LLAMA_API_KEY": '"a,b"', "SM_LLAMA_CPP_API_KEY": '""'}) == {}


def test_sagemakers_placeholder_is_an_empty_value():
    names = ("SM_LLAMA_CPP_JINJA", "A_BACKENDS_OWN")
    given = dict.fromkeys(names, "__MAEVE_EMPTY_STRING_PLACEHOLDER__")
    assert corrections(given) == dict.fromkeys(names, "")
