import pytest

from llama_supervisor.booleans import parse_boolean


@pytest.mark.parametrize(
    ("meaning", "words"),
    [
        (True, ["true", "1", "on", "yes", "enabled", " TRUE\r\n"]),
        (False, ["false", "0", "off", "no", "disabled", " Off "]),
        (None, ["", " ", "maybe", "2"]),
    ],
)
def test_boolean_words(meaning, words):
    assert all(parse_boolean(word) is meaning for word in words)
