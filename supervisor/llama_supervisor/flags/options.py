"""The options that one llama-server accepts, read from its `--help`.

Options come and go between builds, so the installed engine is the only authority on them.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_HELP_COLUMN = 40
_ENTRY = re.compile(r"^(?=--?[a-zA-Z])", re.MULTILINE)
_NAMES = re.compile(r"(?:-[\w.-]+, +)*-[\w.-]+")
_VARIABLE = re.compile(r"\(env: (\w+)\)")


@dataclass(frozen=True)
class Option:
    names: tuple[str, ...]
    negations: tuple[str, ...] = ()  # the names that switch it off
    hint: str = ""  # how the help writes its values: "N", "[on|off|auto]", "START END"
    help: str = ""
    variable: str | None = None

    @property
    def flag(self) -> str:
        return _long_name(self.names)

    @property
    def negation(self) -> str:
        return _long_name(self.negations)

    @property
    def arity(self) -> int:
        if re.fullmatch(r"[A-Z_]+ [A-Z_]+", self.hint):
            return 2
        return 1 if self.hint else 0

    def among(self, flags: Iterable[str]) -> bool:
        return any(flag in self.names for flag in flags)


class Options:
    """All of an engine's options. Any of an option's names or negations looks it up."""

    def __init__(self, options: Iterable[Option]) -> None:
        self._options = list(options)
        self.by_name = {name: o for o in self._options for name in o.names + o.negations}

    def __iter__(self) -> Iterator[Option]:
        return iter(self._options)

    def __contains__(self, name: str) -> bool:
        return name in self.by_name

    def __getitem__(self, name: str) -> Option:
        return self.by_name[name]

    def spelling(self, word: str) -> str | None:
        """Return the engine's spelling of a name: `--ctx-size` for `CTX_SIZE` or `--ctx_size`."""
        bare = word.lstrip("-").replace("_", "-").lower()
        return next((name for name in (word, f"--{bare}", f"-{bare}") if name in self), None)


def parse_help(text: str) -> list[Option]:
    text = re.sub(r"^-----.*$", "", text, flags=re.MULTILINE)
    return [_parse_entry(entry) for entry in _ENTRY.split(text)[1:]]


def _parse_entry(entry: str) -> Option:
    line = entry.partition("\n")[0]
    # The description starts on the first line only if the names end three columns before it.
    shares_line = line[_HELP_COLUMN - 3 : _HELP_COLUMN] == "   "
    usage = line[:_HELP_COLUMN] if shares_line else line
    listed = _NAMES.findall(usage)[0]
    names = re.split(r", +", listed)
    positive = _count_positive(names)
    description = " ".join(entry[len(usage) :].split())
    variable = _VARIABLE.search(description)
    return Option(
        names=tuple(names[:positive]),
        negations=tuple(names[positive:]),
        hint=usage[len(listed) :].strip(),
        help=_VARIABLE.sub("", description).strip(),
        variable=variable[1] if variable else None,
    )


def _count_positive(names: list[str]) -> int:
    """Count the names before the negations: 2 in `-kvu, --kv-unified, -no-kvu, --no-kv-unified`.

    A lone `--no-host` is an option of its own, and not a negation.
    """
    seen_long = False
    for index, name in enumerate(names):
        if seen_long and name.startswith("--no-"):
            return index if names[index - 1].startswith("--") else index - 1
        seen_long = seen_long or (name.startswith("--") and not name.startswith("--no-"))
    return len(names)


def _long_name(names: tuple[str, ...]) -> str:
    return next((name for name in names if name.startswith("--")), names[0])
