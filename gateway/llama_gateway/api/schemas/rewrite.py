"""Rewrite a JSON Schema into the part of the language that the engine enforces.

The engine reads the first of `$ref`, `oneOf`, `anyOf`, `const` and `enum` that it finds and nothing
beside it, the first of `pattern`, `format` and the lengths, and bounds only for integers.
"""

import math
from typing import Any

import orjson

from llama_gateway.api.schemas import patterns
from llama_gateway.api.schemas.merge import Schema, merge, types_of
from llama_gateway.api.schemas.validate import (
    SchemaError,
    Validator,
    compile_pattern,
    exact,
    item_schemas,
    resolve,
    without_nulls,
)
from llama_gateway.errors import GatewayError

_OF_TYPE = {
    "object": """properties required additionalProperties patternProperties propertyNames
        minProperties maxProperties dependentRequired dependentSchemas dependencies""",
    "array": "items prefixItems minItems maxItems uniqueItems contains",
    "string": "pattern minLength maxLength format",
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
}
_KEYWORDS = {name: frozenset(words.split()) for name, words in _OF_TYPE.items()}
_APPLICATORS = frozenset(("$ref", "allOf", "anyOf", "oneOf"))
_CONSTRAINTS = _APPLICATORS.union(("type", "const", "enum", "not", "if"), *_KEYWORDS.values())
# No grammar can say these, so only the finished answer shows whether they hold.
_CHECKED_LATER = frozenset(
    """not if oneOf uniqueItems contains patternProperties propertyNames minProperties
    maxProperties dependentRequired dependentSchemas dependencies multipleOf""".split()  # noqa: SIM905
)
_REFUSED = frozenset(("$dynamicRef", "$recursiveRef"))
_ENGINE_FORMATS = ("date", "time", "date-time", "uuid", *(f"uuid{n}" for n in range(1, 6)))
_ANY = {"type": ["string", "number", "boolean", "null", "object", "array"]}
_MOST_STEPS = 20_000
_LARGEST = 2**63 - 1  # The engine misreads a bound beyond this.
_MOST_LISTED = 256  # A range with no more multiples than this becomes a list of them.
_SECONDS = 0.25  # This may run on the event loop.
# What Python raises where a keyword's value has the wrong type, or references form a loop.
MALFORMED = (TypeError, AttributeError, LookupError, ValueError, ArithmeticError, RecursionError)


class Checked(dict[str, Any]):
    """A schema for the engine, whose answers must also be held against the `original`."""

    def __init__(self, schema: Schema, original: Schema, place: str) -> None:
        super().__init__(schema)
        self.original = original
        self.place = place


def for_engine(schema: Schema, place: str) -> Schema:
    """Return `schema` itself if the engine enforces all of it."""
    if isinstance(schema, Checked):
        return schema
    try:
        rewriter = _Rewriter(schema)
        result = rewriter.whole()
        orjson.dumps(result)  # A number that we computed may be too large to send.
    except (TimeoutError, *MALFORMED) as error:
        raise refusal(place, error) from None
    return Checked(result, schema, place) if rewriter.is_partial or result != schema else schema


def refusal(place: str, error: BaseException) -> GatewayError:
    cause = "one of its keywords has a value of the wrong type"
    if isinstance(error, SchemaError):
        cause = str(error)
    elif isinstance(error, TimeoutError | RecursionError):
        cause = "it is too large or too deeply nested, or refers to itself without end"
    message = f"The schema in '{place}' cannot be enforced: {cause}. Mend or simplify it."
    return GatewayError(400, "unsupported_schema", message, param=place)


class _Rewriter:
    """Its methods return None for a schema that no value fits."""

    def __init__(self, root: Schema) -> None:
        self.is_partial = False  # The engine cannot enforce all of the schema.
        self._root = root
        self._validator = Validator(root, _SECONDS)
        self._steps = 0
        self._references: dict[str, str] = {}  # The caller's spelling of each, and the engine's.
        self._pending: list[str] = []

    def whole(self) -> Schema:
        result = self._possible(self._root)
        sections: dict[str, Schema] = {}
        while self._pending:
            reference = self._pending.pop()
            _, section, name = self._references[reference].split("/")
            target = self._possible(resolve(self._root, reference))
            if reference == "#":
                target = {k: v for k, v in target.items() if k not in ("$defs", "definitions")}
            sections.setdefault(section, dict(self._root.get(section, {})))[name] = target
        return result | sections

    def _possible(self, schema: Any) -> Schema:
        if (result := self._node(schema)) is None:
            raise SchemaError("its constraints contradict each other, so that no value fits")
        return result

    def _step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise TimeoutError
        self._validator.seconds_left()

    def _node(self, schema: Any) -> Schema | None:
        self._step()
        if isinstance(schema, bool):
            return _ANY if schema else None
        if not isinstance(schema, dict):
            raise SchemaError("each schema inside it must be an object")
        for keyword in _REFUSED.intersection(schema):
            raise SchemaError(f"'{keyword}' is not supported, but '$ref' is")
        node = without_nulls(schema)
        given = _CONSTRAINTS.intersection(node)
        self.is_partial |= not _CHECKED_LATER.isdisjoint(given)
        if given == {"$ref"}:
            return node | {"$ref": self._reference(node["$ref"])}
        if given == {"allOf"} and len(node["allOf"]) == 1:  # Pydantic 1 wraps each reference so.
            inner = self._node(node.pop("allOf")[0])
            return None if inner is None else node | inner
        if "$ref" in given or "allOf" in given:
            joined = self._joined(node)
            return None if joined is None else self._node(joined)
        for keyword in ("oneOf", "anyOf"):
            if keyword in given:
                return self._alternatives(node, keyword, given - {keyword})
        if "const" in given or "enum" in given:
            return self._listed(node)
        return self._typed(node, given)

    def _reference(self, reference: Any) -> str:
        """The engine follows only plain references, and we can rewrite only a definition."""
        resolve(self._root, reference)
        if reference not in self._references:
            section, _, name = reference[2:].partition("/")
            is_plain = section in ("$defs", "definitions") and name and not set(name) & set("/~%")
            made = f"#/$defs/hoisted{len(self._references)}"
            self._references[reference] = reference if is_plain else made
            self._pending.append(reference)
        return self._references[reference]

    def _joined(self, schema: Any) -> Schema | None:
        """The schema with its `$ref` and `allOf` merged into it."""
        self._step()
        if isinstance(schema, bool):
            return {} if schema else None
        schema = without_nulls(schema)
        joined: Schema | None = {k: v for k, v in schema.items() if k not in ("$ref", "allOf")}
        members = list(schema.get("allOf", ()))
        if "$ref" in schema:
            members.append(resolve(self._root, schema["$ref"]))
        for member in members:
            if joined is None or (other := self._joined(member)) is None:
                return None
            joined = merge(joined, other)
        return joined

    def _alternatives(self, node: Schema, keyword: str, beside: frozenset[str]) -> Schema | None:
        shared = {key: node[key] for key in node if key in beside}
        options = [{"allOf": [shared, each]} if shared else each for each in node[keyword]]
        kept = [option for option in map(self._node, options) if option is not None]
        return (
            {k: v for k, v in node.items() if k not in beside} | {keyword: kept} if kept else None
        )

    def _listed(self, node: Schema) -> Schema | None:
        if "const" in node:
            return node if self._validator.fits(node["const"], node) else None
        if not isinstance(node["enum"], list):
            raise SchemaError("'enum' must be a list")
        others = {key: value for key, value in node.items() if key != "enum"}
        kept = [value for value in node["enum"] if self._validator.fits(value, others)]
        return node | {"enum": kept} if kept else None

    def _typed(self, node: Schema, given: frozenset[str]) -> Schema | None:
        names = types_of(node)
        if not names:
            names = [name for name, keywords in _KEYWORDS.items() if keywords & given][:1]
            if names and "properties" not in given:
                node["type"] = names[0]
            elif not names and given:
                node |= _ANY
        possible = []
        for name in names:
            if name not in _ANY["type"] and name != "integer":
                raise SchemaError(f"{str(name)[:40]!r} is not one of JSON Schema's types")
            keywords = _KEYWORDS.get("number" if name == "integer" else name, frozenset())
            mend = getattr(self, f"_{name}") if keywords & given else None
            if mend is None or mend(node):
                possible.append(name)
        if len(possible) < len(names):
            node["type"] = possible
        return node if possible or not names else None

    # The next five mend a node in place, and say whether any value of their type fits it.

    def _object(self, node: Schema) -> bool:
        had_properties = "properties" in node
        extra = node.get("additionalProperties", node.get("unevaluatedProperties"))
        if patterned := node.get("patternProperties"):
            for pattern in patterned:
                compile_pattern(pattern)
            if extra or not had_properties:
                extra = {"anyOf": [*patterned.values(), *([extra] if extra else [])]}
        required = node["required"] if isinstance(node.get("required"), list) else []
        wanted = dict(node.get("properties", {}))
        for name in required:  # The engine demands only the names that `properties` describes.
            wanted.setdefault(name, True if extra is None or patterned else extra)
        properties = {name: self._node(each) for name, each in wanted.items()}
        if had_properties or properties:
            node["properties"] = {k: v for k, v in properties.items() if v is not None}
        if isinstance(extra, dict):
            rewritten = self._node(extra)
            node["additionalProperties"] = False if rewritten is None else rewritten
        elif extra is None and properties and not had_properties:
            node["additionalProperties"] = True
        return all(properties[name] is not None for name in required)

    def _array(self, node: Schema) -> bool:
        if not self._counts(node, "minItems", "maxItems"):
            return False
        first, rest = item_schemas(node)
        least, most = node.get("minItems", 0), node.get("maxItems", math.inf)
        is_open = rest is not True and rest is not False and most > len(first)
        if first and not is_open:  # To the engine, this is a tuple of exactly these items.
            key = "items" if isinstance(node.get("items"), list) else "prefixItems"
            items = [
                self._node(each) for each in (first + [rest] * least)[: max(least, len(first))]
            ]
            node.pop("items", None)
            node[key] = items[: min(most, len(items))]
            return None not in node[key]
        if first:
            node.pop("prefixItems", None)
            rest = {"anyOf": [*first, rest]}
        if rest is True and "items" not in node and not (least or "maxItems" in node):
            return True
        if (item := self._node(rest)) is None:
            node |= {"items": _ANY, "maxItems": 0}
            return not least
        node["items"] = item
        return True

    def _string(self, node: Schema) -> bool:
        if not self._counts(node, "minLength", "maxLength"):
            return False
        pattern = node.get("pattern") or patterns.FORMATS.get(node.get("format", ""))
        if pattern:
            compile_pattern(pattern)
            node.pop("pattern", None)
            if written := patterns.for_schema(pattern):
                node["pattern"] = written
        ways = [pattern, node.get("format") in _ENGINE_FORMATS]
        self.is_partial |= sum(map(bool, [*ways, node.get("minLength") or "maxLength" in node])) > 1
        self.is_partial |= node.get("format") in patterns.FORMATS
        return True

    def _number(self, node: Schema) -> bool:
        self.is_partial = True
        return "multipleOf" not in node or self._multiples(node, node["multipleOf"])

    def _integer(self, node: Schema) -> bool:
        low, high = _range(node, 1)
        if "number" not in types_of(node):
            for key, bound in (("minimum", low), ("maximum", high)):
                if bound is not None:
                    node.pop(f"exclusive{key.title()}", None)
                    node[key] = bound
                    if not -_LARGEST <= bound <= _LARGEST:  # It is checked in the answer.
                        del node[key]
        if low is not None and high is not None and low > high:
            return False
        return "multipleOf" not in node or self._multiples(node, node["multipleOf"])

    def _multiples(self, node: Schema, step: float) -> bool:
        low, high = _range(node, step)
        if low is None or high is None or high - low >= _MOST_LISTED or len(types_of(node)) > 1:
            return True
        values = (exact(step) * count for count in range(low, high + 1))
        numbers = [int(value) if value.denominator == 1 else float(value) for value in values]
        node["enum"] = [number for number in numbers if self._validator.fits(number, node)]
        return bool(node["enum"])

    def _counts(self, node: Schema, least: str, most: str) -> bool:
        for key in {least, most}.intersection(node):
            if type(node[key]) not in (int, float) or node[key] < 0 or node[key] % 1:
                raise SchemaError(f"'{key}' must be a whole number, 0 or more")
        is_possible: bool = node.get(least, 0) <= node.get(most, math.inf)
        for key in {least, most}.intersection(node):
            if (count := int(node.pop(key))) <= patterns.MOST_REPEATS:
                node[key] = count
        return is_possible


def _range(node: Schema, step: float) -> tuple[int | None, int | None]:
    """The first and the last multiple of `step` within the bounds, counted in steps."""
    ends: list[int | None] = []
    for key, sign in (("minimum", 1), ("maximum", -1)):
        plain, beyond = node.get(key), node.get(f"exclusive{key.title()}")
        if isinstance(beyond, bool):
            beyond = plain if beyond else None
        found = [] if plain is None else [math.ceil(sign * exact(plain) / exact(step))]
        found += [] if beyond is None else [math.floor(sign * exact(beyond) / exact(step)) + 1]
        ends.append(sign * max(found) if found else None)
    return ends[0], ends[1]
