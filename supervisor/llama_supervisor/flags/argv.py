"""Split arguments as people write them in Kubernetes and Flyte specs, such as "-c 512 --jinja"."""

import re
import shlex

from llama_supervisor.errors import StartupError

_FLAG = r"--?[a-zA-Z][\w.-]*"
_WITH_EQUALS = re.compile(rf"({_FLAG})=(.*)", re.DOTALL)
_WITH_JSON = re.compile(rf"({_FLAG})\s+([{{\[].*[}}\]])\s*", re.DOTALL)
_WITH_MORE = re.compile(rf"{_FLAG}\s+\S|{_FLAG}=[\w./:,-]+\s+{_FLAG}")


def is_flag(word: str) -> bool:
    """Tell a flag from a value, such as -1."""
    return re.fullmatch(_FLAG, word) is not None


def split_item(item: str) -> list[str]:
    """Split one list item that holds `--flag=value`, `--flag value` or a whole command line."""
    text = item.lstrip()
    if is_flag(text.rstrip()):
        return [text.rstrip()]
    if pair := _WITH_JSON.fullmatch(text):  # shlex would remove the JSON's quotes
        return list(pair.groups())
    if _WITH_MORE.match(text):
        try:
            words = shlex.split(text)
        except ValueError:
            flag = re.findall(_FLAG, text)[0]
            raise StartupError(
                f"The argument that begins with {flag} has an unclosed quote. "
                "Give each flag and each value as an argument of its own."
            ) from None
        return [part for word in words for part in _split_at_equals(word)]
    return _split_at_equals(text) if _WITH_EQUALS.fullmatch(text) else [item]


def _split_at_equals(word: str) -> list[str]:
    pair = _WITH_EQUALS.fullmatch(word)
    return list(pair.groups()) if pair else [word]
