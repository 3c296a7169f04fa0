"""Check and interpret the value that a user wrote for one of the engine's options."""

import json
import re
from dataclasses import dataclass

from llama_supervisor.booleans import parse_boolean
from llama_supervisor.errors import StartupError
from llama_supervisor.flags.options import Option

# The help does not tell which options add up when repeated, or which of those take commas.
COMMA_LISTS = (
    "--api-key",
    "--control-vector",
    "--control-vector-scaled",
    "--lora",
    "--lora-scaled",
    "--override-kv",
    "--override-tensor",
    "--override-tensor-draft",
    "--spec-type",
    "--tags",
)
REPEATABLE = (
    *COMMA_LISTS,
    "--api-key-file",
    "--dry-sequence-breaker",
    "--logit-bias",
    "--reverse-prompt",
)

_NUMERIC_HINTS = ("N", "P", "INDEX", "SECONDS", "SEED", "SIMILARITY")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,9}")
# These must be plain integers: sizing reads them, and the engine would read "1e4" or "1.5" as 1.
_COUNTS = (
    "--batch-size",
    "--cache-ram",
    "--ctx-size",
    "--image-max-tokens",
    "--kv-unified-per-slot",
    "--parallel",
    "--threads",
    "--threads-http",
    "--ubatch-size",
)


@dataclass(frozen=True)
class Setting:
    option: Option
    origin: str  # the variable or argument, as the user wrote it
    values: tuple[str, ...] = ()
    on: bool = True  # False passes the option's negation, or nothing if it has none
    name: str = ""  # which of the option's names was used

    @property
    def flag(self) -> str:
        """The flag to pass: the user's own spelling if it is a long one, else the usual one."""
        names = self.option.names if self.on else self.option.negations
        if self.name in names and self.name.startswith("--"):
            return self.name
        return self.option.flag if self.on else self.option.negation


def interpret(option: Option, name: str, text: str | None, origin: str) -> Setting:
    """Interpret `text`, which was given for the option's `name`. It is None for a bare flag."""
    on = parse_boolean(text) if text and text.strip() else True
    if not option.arity:
        if on is None:
            raise StartupError(f"{origin} is {text!r}, but it is a switch. Use true or false.")
        return Setting(option, origin, on=on != (name in option.negations), name=name)
    if (states := on_and_off(option)) and on is not None:
        return Setting(option, origin, (states[0 if on else 1],), name=name)
    if text is None:
        raise needs_value(option, origin)
    if option.arity == 2:
        values = tuple(text.replace(",", " ").split())
        if len(values) != 2:
            raise needs_value(option, origin)
        return Setting(option, origin, values, name=name)
    items = _json_list(text) if option.among(REPEATABLE) else None
    if items is None:
        items = [_checked(option, text, origin)]
    return Setting(option, origin, tuple(items), on=bool(items), name=name)


def on_and_off(option: Option) -> tuple[str, str] | None:
    """Return the words for on and off, if the option is a switch that takes a value."""
    if option.hint.startswith("[on|off"):
        return "on", "off"
    return ("1", "0") if option.hint == "<0|1>" else None


def needs_value(option: Option, origin: str) -> StartupError:
    return StartupError(f"{origin} needs a value: {option.flag} {option.hint}, {option.help[:200]}")


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def _checked(option: Option, text: str, origin: str) -> str:
    word = text.strip().lower()
    if choices := _choices(option):
        if word not in choices:
            raise StartupError(f"{origin} is {text!r}. Set it to one of: {', '.join(choices)}.")
        return word
    if option.among(_COUNTS):
        if not _WHOLE_NUMBER.fullmatch(word):
            raise StartupError(f"{origin} is {text!r}. Set it to a whole number, in digits only.")
        return word
    if option.hint in _NUMERIC_HINTS:
        if not is_number(word) and f"'{word}'" not in option.help:  # as in 'auto' or 'all'
            raise StartupError(f"{origin} is {text!r}. Set it to a number.")
        return word
    return text


def _choices(option: Option) -> list[str]:
    if listed := re.fullmatch(r"\{([\w,-]+)\}|\[([\w|]+)\]|<(0\|1)>", option.hint):
        return re.split(r"[,|]", listed[listed.lastindex or 0])
    listed = re.search(r"allowed values: ((?:\w+, )+\w+)", option.help)
    return listed[1].split(", ") if listed else []


def _json_list(text: str) -> list[str] | None:
    try:
        items = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return items if isinstance(items, list) and all(isinstance(i, str) for i in items) else None
