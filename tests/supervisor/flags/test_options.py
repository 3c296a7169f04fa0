import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_supervisor.flags.options import Option, parse_help
from tests.supervisor.support import OPTIONS, entry

words = st.from_regex(r"[a-m][a-z0-9]{1,8}(-[a-z]{1,9}){0,3}", fullmatch=True)
hints = st.sampled_from(["", "N", "[on|off|auto]", "START END", "<name pattern>=<type>,..."])


@given(st.lists(st.tuples(words, st.booleans(), st.booleans(), hints), min_size=1, max_size=5))
def test_any_layout_is_read_back(shapes):
    options, text = [], "a log line\n----- params -----\n\n"
    for word, short, negated, hint in shapes:
        names = (f"-{word[:2]}",) * short + (f"--{word}",)
        negations = ((f"-n{word[:2]}",) * short + (f"--no-{word}",)) * negated
        options.append(Option(names, negations, hint, "- see --other, too", "LLAMA_ARG_X"))
        usage = f"{', '.join(names + negations)} {hint}".strip()
        text += entry(usage, "- see --other, too", "LLAMA_ARG_X")
    assert parse_help(text + "\n\n----- more params -----\n") == options


@given(st.text(alphabet="-ab ,\n(env:)N"))
def test_any_text_gives_options_with_names(text):
    assert all(option.flag.startswith("-") for option in parse_help(text))


def test_no_host_is_not_the_negation_of_host():
    assert OPTIONS["--no-host"].negations == OPTIONS["--host"].negations == ()


def test_an_option_may_have_several_negations():
    assert OPTIONS["--mmproj-auto"].negations == ("--no-mmproj", "--no-mmproj-auto")


@pytest.mark.parametrize(
    ("flag", "arity"), [("--jinja", 0), ("-fa", 1), ("--control-vector-layer-range", 2)]
)
def test_arity(flag, arity):
    assert OPTIONS[flag].arity == arity
