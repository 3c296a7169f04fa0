"""Read variables as they were meant. `docker --env-file` and web forms keep a value's quotes."""

import re
from collections.abc import Mapping

# The variables that the gateway reads, or the libraries that it downloads and traces with.
_READ = re.compile(
    r"(LLAMA|SM|SAGEMAKER|OPTION|HF|HUGGING_?FACE|AWS|OTEL|XDG)_.*"
    r"|MODEL_ENDPOINT|TMPDIR|CUDA_VISIBLE_DEVICES|CUDACXX|CXX"
)
# SageMaker has been seen to give an inference component this in place of an empty value.
_SAGEMAKERS_EMPTY = "__MAEVE_EMPTY_STRING_PLACEHOLDER__"
_CLOSING = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}


def unquoted(text: str) -> str:
    """Remove the quotes around a whole value, and the carriage return that Windows leaves."""
    text = text.removesuffix("\r")
    bare = text.strip()
    if len(bare) < 2 or _CLOSING.get(bare[0]) != bare[-1]:
        return text
    quote, inner = bare[-1], bare[1:-1]
    if quote not in inner.replace(f"\\{quote}", ""):
        return inner.replace(f"\\{quote}", quote)
    # JSON and templates have quotes of their own. Any other text is a list such as "a","b".
    return inner if inner.startswith(("{", "[")) else text


def corrections(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables whose values were meant otherwise, with those values."""
    meant = {name: unquoted(text) for name, text in environ.items() if _READ.fullmatch(name)}
    emptied = {name: "" for name, text in environ.items() if text == _SAGEMAKERS_EMPTY}
    return emptied | {
        name: text
        for name, text in meant.items()
        if text != environ[name] and not _quotes_are_part_of_keys(name, text)
    }


def _quotes_are_part_of_keys(name: str, meant: str) -> bool:
    """In a list of API keys, "a,b" is one key. And an empty key would leave the endpoint open."""
    return name.endswith("_API_KEY") and ("," in meant or not meant.strip())
