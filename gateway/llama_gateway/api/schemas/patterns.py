"""Regular expressions, in the small dialect that the engine turns into a grammar.

The engine accepts any string for a pattern that is unanchored or has so much as a `\\d`. It also
matches the JSON text and not the string, so that a `.` can write a quote and break the document.
"""

import re
from collections.abc import Iterable
from re import _parser  # type: ignore[attr-defined]  # Python has no public parser of patterns.
from typing import Any

MOST_REPEATS = 1999  # Above this, the engine drops a bound or the whole grammar.

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_WORD = "[A-Za-z0-9_%+'-]+"
_HEX = "[0-9A-Fa-f]{1,4}"
_SHORT_IPV6 = (f"({_HEX}:){{{n}}}(:{_HEX}){{1,{7 - n}}}" for n in range(1, 7))
_TIME = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DATE = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_URI = "^[A-Za-z][A-Za-z0-9+.-]*:[A-Za-z0-9._~:/?#@!$&'()*+,;=%-]+$"
# The engine knows only date, time, date-time and uuid. A format in neither list is a mere label.
FORMATS = {
    "email": f"^{_WORD}([.]{_WORD})*@{_LABEL}([.]{_LABEL})+$",
    "hostname": f"^{_LABEL}([.]{_LABEL})*$",
    "ipv4": f"^{_OCTET}([.]{_OCTET}){{3}}$",
    "ipv6": f"^(({_HEX}:){{7}}{_HEX}|({_HEX}:){{1,7}}:|:(:{_HEX}){{1,7}}|::|"
    f"{'|'.join(_SHORT_IPV6)})$",
    "duration": f"^P({_DATE}({_TIME})?|{_TIME}|[0-9]+W)$",
    "uri": _URI,
    "url": _URI,
}

Ranges = list[tuple[int, int]]
_LAST = 0x10FFFF
_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": [(48, 57)],
    "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)],
    "SPACE": [(9, 13), (32, 32)],
}
_ESCAPED = {34: r'\\"', 92: r"\\\\", 10: r"\\n", 9: r"\\t", 13: r"\\r"}
_NOT_IN_JSON = [(0, 31), (34, 34), (92, 92)]
_QUANTIFIERS = {(0, None): "*", (1, None): "+", (0, 1): "?"}
_ANYTHING = list(_parser.parse(r"[\s\S]*"))


class UnsupportedError(ValueError):
    """The pattern has something that no grammar can say."""


def for_schema(pattern: str) -> str | None:
    """The pattern as the engine must be given it, or None. Lookarounds are left out."""
    try:
        return f"^{_Writer(in_json=True).whole(pattern)}$"
    except UnsupportedError:
        return None


def as_grammar(pattern: str) -> str:
    """A grammar for answers that match the pattern from start to end."""
    return f"root ::= {_Writer(in_json=False).whole(pattern)}"


class _Writer:
    def __init__(self, *, in_json: bool) -> None:
        self._in_json = in_json
        self._ignores_case = False

    def whole(self, pattern: str) -> str:
        try:
            parsed = _parser.parse(re.sub(r"(?<!\\)\(\?<\w+>", "(", pattern), re.ASCII)
            self._ignores_case = bool(parsed.state.flags & re.IGNORECASE)
            return self._sequence(list(parsed), first=True, last=True, anchored=(False, False))
        except (re.error, RecursionError, OverflowError, ValueError) as error:
            raise UnsupportedError(str(error)) from None

    def _sequence(
        self,
        items: list[Any],
        *,
        first: bool = False,
        last: bool = False,
        anchored: tuple[bool, bool] = (True, True),
    ) -> str:
        """`first` and `last` say whether it may hold the anchors of the whole pattern."""
        starts, ends = anchored
        while first and items and str(items[0][1]).startswith("AT_BEGINNING"):
            items, starts = items[1:], True
        while last and items and str(items[-1][1]).startswith("AT_END"):
            items, ends = items[:-1], True
        if len(items) == 1 and str(items[0][0]) == "BRANCH":
            options = {"first": first, "last": last, "anchored": (starts, ends)}
            branches = [self._sequence(list(each), **options) for each in items[0][1][1]]  # type: ignore[arg-type]
            return self._either(branches)
        # "^https://" asks for a start and "[.]pdf$" for an end. With no anchor, people mean both.
        if self._in_json and starts != ends:
            items = items + _ANYTHING if starts else _ANYTHING + items
        return "".join(self._item(str(kind), value) for kind, value in items) or self._nothing()

    def _item(self, kind: str, value: Any) -> str:
        match kind:
            case "LITERAL":
                return self._one_of([(value, value)])
            case "NOT_LITERAL":
                return self._one_of([(value, value)], negated=True)
            case "ANY":
                return self._one_of([(10, 10), (13, 13)], negated=True)
            case "IN":
                ranges = [each for member in value for each in _ranges(str(member[0]), member[1])]
                return self._one_of(ranges, negated=str(value[0][0]) == "NEGATE")
            case "BRANCH":
                return self._either([self._sequence(list(each)) for each in value[1]])
            case "SUBPATTERN" if not (value[1] or value[2]):
                return _grouped(self._sequence(list(value[3])))
            case "MAX_REPEAT" | "MIN_REPEAT":
                inner = self._sequence(list(value[2]))
                return inner and _grouped(inner) + self._quantifier(value[0], value[1])
            case "ASSERT" | "ASSERT_NOT" | "AT" if self._in_json:
                return ""  # The finished answer is checked for it.
        raise UnsupportedError("it has a lookaround, a boundary, a flag or a backreference")

    def _either(self, branches: list[str]) -> str:
        written = "|".join(filter(None, branches))
        return written and f"({written})" + ("" if all(branches) else "?")

    def _nothing(self) -> str:
        return "" if self._in_json else '""'

    def _quantifier(self, least: int, most: int | None) -> str:
        if most == _parser.MAXREPEAT:
            most = None
        if max(least, most or 0) > MOST_REPEATS:
            raise UnsupportedError(f"it repeats something over {MOST_REPEATS:,} times")
        counted = f"{{{least}}}" if least == most else f"{{{least},{most or ''}}}"
        return _QUANTIFIERS.get((least, most), counted)

    def _one_of(self, ranges: Ranges, *, negated: bool = False) -> str:
        if self._ignores_case:
            letters = (n for n in range(65, 123) if chr(n).isalpha() and _holds(ranges, n))
            ranges = [*ranges, *((n ^ 32, n ^ 32) for n in letters)]
        if negated:
            ranges = _complement(ranges)
        if not self._in_json:
            return _written(ranges)
        escapes = [text for code, text in _ESCAPED.items() if _holds(ranges, code)]
        if not any(_holds(ranges, code) for code in (*range(32), 34, 92)):
            (low, high), *others = ranges or [(0, 1)]
            is_plain = low == high and not others and low < 128 and chr(low).isalnum()
            return chr(low) if is_plain else _written(ranges)
        plain = _complement(_complement(ranges) + _NOT_IN_JSON)
        return f"({'|'.join([_written(plain), *escapes] if plain or not escapes else escapes)})"


def _grouped(text: str) -> str:
    is_one = re.fullmatch(r"\w?|\[[^]]*\]|\([^()]*\)", text)
    return text if is_one else f"({text})"


def _ranges(kind: str, value: Any) -> Ranges:
    if kind == "CATEGORY":
        ranges = _CATEGORIES[str(value).rpartition("_")[2]]
        return _complement(ranges) if "_NOT_" in str(value) else ranges
    return {"LITERAL": [(value, value)], "RANGE": [value], "NEGATE": []}[kind]


def _holds(ranges: Ranges, code: int) -> bool:
    return any(low <= code <= high for low, high in ranges)


def _complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return [*gaps, (start, _LAST)] if start <= _LAST else gaps


def _written(ranges: Ranges) -> str:
    if not ranges:
        raise UnsupportedError("one of its classes holds no character that can be written")
    parts = (_char(low) if low == high else f"{_char(low)}-{_char(high)}" for low, high in ranges)
    return f"[{''.join(parts)}]"


def _char(code: int) -> str:
    if code < 128:
        return chr(code) if chr(code).isalnum() or chr(code) in "_ " else f"\\x{code:02X}"
    return f"\\U{code:08X}"
