"""Join schemas that must all hold. The engine reads only one of them, or only their properties."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]


def types_of(schema: Schema) -> list[str]:
    given = schema.get("type") or []
    return given if isinstance(given, list) else [given]


def merge(one: Schema, other: Schema) -> Schema | None:
    """None means that no value fits both.

    Of a keyword that cannot be joined, the first value is kept. The answer is checked for the rest.
    """
    merged = one | {key: value for key, value in other.items() if key not in one}
    for key in one.keys() & other.keys():
        if one[key] == other[key]:
            continue
        if key in _JOINS:
            merged[key] = _JOINS[key](one[key], other[key])
        elif key.startswith(("min", "exclusiveMin", "max", "exclusiveMax")):
            merged[key] = (max if "min" in key.lower() else min)(one[key], other[key])
        elif key == "const":
            return None
        elif key == "type":
            merged[key] = _common_types(types_of(one), types_of(other))
    for closed in (one, other):
        if closed.get("additionalProperties") is False and "patternProperties" not in closed:
            allowed = closed.get("properties", {})
            every = merged.get("properties", {})
            merged["properties"] = {name: every[name] for name in every if name in allowed}
    return None if [] in (merged.get("type"), merged.get("enum")) else merged


def _common_types(one: list[str], other: list[str]) -> str | list[str]:
    def allows(names: list[str], name: str) -> bool:
        return name in names or (name == "integer" and "number" in names)

    common = [
        name for name in dict.fromkeys(one + other) if allows(one, name) & allows(other, name)
    ]
    return common[0] if len(common) == 1 else common


def _both(one: Any, other: Any) -> Any:
    return one if isinstance(one, list) or isinstance(other, list) else {"allOf": [one, other]}


def _properties(one: Schema, other: Schema) -> Schema:
    return one | other | {name: _both(one[name], other[name]) for name in one if name in other}


def _alternatives(one: list[Any], other: list[Any]) -> list[Any]:
    return [{"allOf": [each, {"anyOf": other}]} for each in one]


_JOINS: dict[str, Callable[[Any, Any], Any]] = {
    "required": lambda one, other: list(dict.fromkeys(one + other)),
    "properties": _properties,
    "items": _both,
    "additionalProperties": lambda *both: False not in both and _both(*both),
    "anyOf": _alternatives,
    "oneOf": _alternatives,
}
