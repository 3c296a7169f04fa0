import json
import re
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_gateway.api.schemas import patterns

ATOMS = st.sampled_from(
    ["a", "é", '"', "-", r"\.", r"\\", ".", r"\d", r"\S", r"\W", "[^a]", r"[\w.-]", "[ -~]", r"\n"]
)
QUANTIFIERS = st.sampled_from(["", "*", "+", "?", "+?", "{2}", "{1,3}", "{2,}"])
PIECES = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("(?:{}){}".format, inner, QUANTIFIERS)
        | st.builds("{}{}".format, inner, inner)
        | st.builds("({}|{})".format, inner, inner | st.just(""))
    ),
    max_leaves=4,
)
# These are the things for which the engine would accept any string, or misread a repeat.
BEYOND_THE_ENGINE = re.compile(r"\\[^xU\\]|\(\?|[*+?}][*+?{]|[.^$]")


TEXTS = ["".join(each) for n in range(4) for each in product('aé"-.\\7n\n', repeat=n)]


@given(PIECES)
def test_the_engine_may_write_just_the_json_strings_that_match(pattern):
    written = patterns.for_schema(f"^{pattern}$")
    assert not BEYOND_THE_ENGINE.search(written[1:-1].replace("\\\\", "B"))
    original, rewritten = re.compile(pattern, re.ASCII), re.compile(written)
    for text in TEXTS:
        in_json = json.dumps(text, ensure_ascii=False)[1:-1]
        assert bool(rewritten.fullmatch(in_json)) == bool(original.fullmatch(text))
        if rewritten.fullmatch(text):
            assert original.fullmatch(json.loads(f'"{text}"'))


@pytest.mark.parametrize(
    ("pattern", "written"),
    [
        ("^[A-Z]{3}[0-9]+$", "^[A-Z]{3}[0-9]+$"),
        (r"\d{2}", "^[0-9]{2}$"),
        ("^ab$|^cd$", "^(ab|cd)$"),
        ("^(?<year>[0-9]{4})$", "^([0-9]{4})$"),
        ("(?i)^a$", "^[aA]$"),
        (r"^(?!0)\d$", "^[0-9]$"),
        (r"^(a)\1$", None),
        (r"^\p{L}$", None),
        ("^a{5000}$", None),
    ],
)
def test_patterns_as_the_engine_gets_them(pattern, written):
    assert patterns.for_schema(pattern) == written


def test_one_anchor_leaves_the_other_end_open():
    assert re.fullmatch(patterns.for_schema("^https://"), "https://example.org")
    assert re.fullmatch(patterns.for_schema(r"\.pdf$"), "scan.pdf")
