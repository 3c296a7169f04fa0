"""Find where a value breaks a JSON Schema, in bounded time.

The schema is the caller's, and a few lines of one can take years to evaluate. The usual validators
set no limit, and their regular expressions would hold the interpreter's lock meanwhile.
"""

import operator
import re
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any
from urllib.parse import unquote

from llama_gateway.api.schemas.patterns import FORMATS

Fault = tuple[str, str]  # The keyword that was broken, and the path of the value that broke it.

_TYPES = {"null": type(None), "boolean": bool, "string": str, "array": list, "object": dict}
_BOUNDS: dict[str, Callable[[Any, Any], bool]] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: exact(value) % exact(step) == 0,
}
_SIZES: dict[type, str] = {str: "Length", list: "Items", dict: "Properties"}
_TOKENS = re.compile(r"\\.|\[(?:\\.|[^]\\])*\]|\{\d{1,9}|.", re.DOTALL)
_LARGEST_PATTERN = 50_000


class SchemaError(ValueError):
    """The message says what is wrong with a schema."""


def exact(number: float) -> Fraction:
    """The number as it was written, so that 19.99 is a multiple of 0.01."""
    return Fraction(repr(number))


def without_nulls(schema: dict[str, Any]) -> dict[str, Any]:
    """Some libraries write null for each keyword that was not set."""
    return {k: v for k, v in schema.items() if v is not None or k in ("const", "default")}


def has_type(value: Any, name: str) -> bool:
    if type(value) in (int, float):
        return name == "number" or (name == "integer" and value % 1 == 0)
    return type(value) is _TYPES.get(name)


def resolve(root: Any, reference: Any) -> Any:
    if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
        raise SchemaError("a '$ref' must point into the schema itself, as '#/$defs/Name' does")
    try:
        for name in unquote(reference).split("/")[1:]:
            name = name.replace("~1", "/").replace("~0", "~")
            root = root[int(name) if isinstance(root, list) else name]
    except (LookupError, TypeError, ValueError):
        raise SchemaError(f"the '$ref' {reference[:80]!r} points to nothing") from None
    return root


def item_schemas(schema: dict[str, Any]) -> tuple[list[Any], Any]:
    """The schemas of an array's first items and of the rest, as any draft writes them."""
    rest = schema.get("unevaluatedItems", True)
    if isinstance(schema.get("items"), list):
        return schema["items"], schema.get("additionalItems", rest)
    return schema.get("prefixItems", []), schema.get("items", rest)


def compile_pattern(pattern: str) -> Any:
    import regex  # Unlike `re`, it takes a timeout.

    # Compiling writes out each repeat, so nested ones could fill the memory.
    sizes, last = [0], 0
    for token in _TOKENS.findall(pattern[: _LARGEST_PATTERN + 1]):
        if token == "(":
            sizes.append(0)
        elif token == "+" or (token[0] == "{" and token[1:]):
            last *= 1 + int(token[1:] or 1)
            sizes[-1] += last
        else:
            last = sizes.pop() if token == ")" and len(sizes) > 1 else len(token)
            sizes[-1] += last
        if sizes[-1] > _LARGEST_PATTERN:
            raise SchemaError("a 'pattern' is too long, or repeats too much")
    try:
        if re.search(r"\(\?(#|[a-zA-Z01]*[xV])", pattern):  # These would mislead the count above.
            raise regex.error("comments and the flags x and V are not supported")
        return regex.compile(pattern, cache_pattern=False)
    except (regex.error, RecursionError) as error:
        raise SchemaError(f"the 'pattern' {pattern[:80]!r} cannot be read: {error}") from None


class Validator:
    """It raises TimeoutError once its thread has worked for `seconds`."""

    def __init__(self, root: Any, seconds: float) -> None:
        self._root = root
        self._until = time.thread_time() + seconds
        self._patterns: dict[str, Any] = {}

    def fault(self, value: Any, schema: Any, path: str = "$") -> Fault | None:
        self.seconds_left()
        if isinstance(schema, bool):
            return None if schema else ("false", path)
        schema = without_nulls(schema)
        for keyword in self._broken(value, schema):
            return keyword, path
        for part, its_schema, its_path in self._parts(value, schema, path):
            if found := self.fault(part, its_schema, its_path):
                return found
        return None

    def fits(self, value: Any, schema: Any) -> bool:
        return self.fault(value, schema) is None

    def matches(self, pattern: str, text: str) -> bool:
        if pattern not in self._patterns:
            self._patterns[pattern] = compile_pattern(pattern)
        found = self._patterns[pattern].search(text, timeout=self.seconds_left(), concurrent=True)
        return found is not None

    def seconds_left(self) -> float:
        if (left := self._until - time.thread_time()) <= 0:
            raise TimeoutError
        return left

    def _broken(self, value: Any, schema: dict[str, Any]) -> Iterator[str]:
        size = _SIZES.get(type(value))
        for keyword, wanted in schema.items():
            if keyword in _BOUNDS:
                if isinstance(wanted, bool):  # In draft 4, it makes the plain bound exclusive.
                    wanted = wanted and schema.get(keyword.removeprefix("exclusive").lower())
                applies = has_type(value, "number") and has_type(wanted, "number")
                holds = not applies or _BOUNDS[keyword](value, wanted)
            elif size and keyword in (f"min{size}", f"max{size}"):
                holds = _BOUNDS[f"{keyword[:3]}imum"](len(value), wanted)
            else:
                holds = self._holds(value, keyword, wanted, schema)
            if not holds:
                yield keyword

    def _holds(self, value: Any, keyword: str, wanted: Any, schema: dict[str, Any]) -> bool:
        match keyword, value, wanted:
            case "type", None, _ if schema.get("nullable") is True:  # This is OpenAPI's spelling.
                return True
            case "type", _, str() | list():
                names = wanted if isinstance(wanted, list) else [wanted]
                return any(has_type(value, name) for name in names)
            case "const", _, _:
                return bool(_key(value) == _key(wanted))
            case "enum", _, list():
                return _key(value) in map(_key, wanted)
            case "anyOf", _, list():
                return any(self.fits(value, each) for each in wanted)
            case "oneOf", _, list():
                return sum(self.fits(value, each) for each in wanted) == 1
            case "not", _, dict() | bool():
                return not self.fits(value, wanted)
            case "pattern", str(), str():
                return self.matches(wanted, value)
            case "format", str(), str() if wanted in FORMATS:
                return self.matches(FORMATS[wanted], value)
            case "uniqueItems", list(), True:
                return len(set(map(_key, value))) == len(value)
            case "contains", list(), dict() | bool():
                count = sum(self.fits(item, wanted) for item in value)
                least, most = schema.get("minContains", 1), schema.get("maxContains", count)
                return bool(least <= count <= most)
            case "required", dict(), list():
                return all(name in value for name in wanted)
            case "propertyNames", dict(), dict() | bool():
                return all(self.fits(name, wanted) for name in value)
            case "dependentRequired" | "dependentSchemas" | "dependencies", dict(), dict():
                needs = (wanted[name] for name in wanted.keys() & value.keys())
                return all(
                    self.fits(value, {"required": n} if type(n) is list else n) for n in needs
                )
        return True

    def _parts(
        self, value: Any, schema: dict[str, Any], path: str
    ) -> Iterator[tuple[Any, Any, str]]:
        """Each further schema that the value, or a part of it, must fit."""
        if "$ref" in schema:
            yield value, resolve(self._root, schema["$ref"]), path
        for each in schema.get("allOf", ()):
            yield value, each, path
        if "if" in schema:
            yield (
                value,
                schema.get("then" if self.fits(value, schema["if"]) else "else", True),
                path,
            )
        if isinstance(value, list):
            first, rest = item_schemas(schema)
            for index, item in enumerate(value):
                yield item, first[index] if index < len(first) else rest, f"{path}[{index}]"
        elif isinstance(value, dict):
            named, patterned = schema.get("properties", {}), schema.get("patternProperties", {})
            for name, item in value.items():
                found = [each for key, each in patterned.items() if self.matches(key, name)]
                found += [named[name]] if name in named else []
                for each in found or [schema.get("additionalProperties", True)]:
                    yield item, each, f"{path}.{name}"


def _key(value: Any) -> Any:
    """Equal JSON values have equal keys. In Python alone, true would equal 1."""
    if isinstance(value, dict):
        return frozenset((name, _key(item)) for name, item in value.items())
    if isinstance(value, list):
        return "list", *map(_key, value)
    return ("bool", value) if isinstance(value, bool) else value
