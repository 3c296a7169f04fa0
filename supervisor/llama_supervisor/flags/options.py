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
        return _longhand(self.names)

    @property
    def negation(self) -> str:
        return _longhand(self.negations)

    @property
    def arity(self) -> int:
        if re.fullmatch(r"[A-Z_]+ [A-Z_]+", self.hint):
            return 2
        return 1 if self.hint else 0

    def among(self, flags: Iterable[str]) -> bool:
        return any(flag in self.names for flag in flags)


class Options:
    """Options, found by any of their names."""

    def __init__(self, options: Iterable[Option]) -> None:
        self._options = list(options)
        self._by_name = {name: o for o in self._options for name in o.names + o.negations}

    def __iter__(self) -> Iterator[Option]:
        return iter(self._options)

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def __getitem__(self, name: str) -> Option:
        return self._by_name[name]

    def get(self, name: str) -> Option | None:
        return self._by_name.get(name)

    def names(self) -> list[str]:
        return list(self._by_name)

    def spelling(self, word: str) -> str | None:
        """The name meant by `--ctx_size`, `CTX_SIZE`, `--ngl` or `-ngl`."""
        bare = word.lstrip("-").replace("_", "-").lower()
        return next((name for name in (word, f"--{bare}", f"-{bare}") if name in self), None)


def parse_help(text: str) -> list[Option]:
    text = re.sub(r"^-----.*$", "", text, flags=re.MULTILINE)
    return [_parse_entry(entry) for entry in _ENTRY.split(text)[1:]]


def _parse_entry(entry: str) -> Option:
    line = entry.partition("\n")[0]
    # The help shares the first line only where the names end well before its column.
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
    """Negations come last, short form first. A lone `--no-host` negates nothing."""
    seen_long = False
    for index, name in enumerate(names):
        if seen_long and name.startswith("--no-"):
            return index if names[index - 1].startswith("--") else index - 1
        seen_long = seen_long or (name.startswith("--") and not name.startswith("--no-"))
    return len(names)


def _longhand(names: tuple[str, ...]) -> str:
    return next((name for name in names if name.startswith("--")), names[0])
