"""Make another program's text safe to show on a terminal."""

import re

# These are the control characters, apart from tabs, line breaks and the engine's own colours.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f](?!(?<=\x1b)\[(0|1|3[1-7])m)")


def printable(text: str) -> str:
    return _CONTROL.sub(" ", text)


def one_line(text: str) -> str:
    """Write line breaks and other unprintable characters as escapes, such as \\n."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
