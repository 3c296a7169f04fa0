import copy

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llama_gateway.api.schemas.rewrite import Checked, for_engine
from llama_gateway.api.schemas.validate import Validator
from llama_gateway.errors import GatewayError

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
NAMES, COUNTS = st.sampled_from("ab"), st.integers(0, 2)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.just(1.5) | st.text("ab", max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner),
    max_leaves=3,
)
TYPES = st.sampled_from(["object", "array", "string", "integer", "number", "null"])


def keywords(inner):
    several = st.lists(inner, min_size=1, max_size=2)
    kinds = {
        "type": TYPES | st.lists(TYPES, min_size=1, max_size=2, unique=True),
        "minimum maximum exclusiveMinimum exclusiveMaximum minItems maxItems": COUNTS,
        "minLength maxLength minProperties maxProperties minContains": COUNTS,
        "multipleOf": st.sampled_from([2, 0.5]),
        "enum": st.lists(VALUES, min_size=1, max_size=2),
        "const": VALUES,
        "pattern": st.sampled_from(["^a+$", r"^\w$"]),
        "uniqueItems": st.booleans(),
        "required": st.lists(NAMES, unique=True),
        "dependentRequired": st.just({"a": ["b"]}),
        "properties patternProperties dependentSchemas": st.dictionaries(NAMES, inner),
        "items additionalProperties not if then else contains propertyNames": inner,
        "allOf anyOf oneOf prefixItems": several,
    }
    pairs = [st.tuples(st.just(key), kind) for keys, kind in kinds.items() for key in keys.split()]
    return st.lists(st.one_of(pairs), min_size=1, max_size=3).map(dict)


SCHEMAS = keywords(keywords(st.sampled_from([True, False, INTEGER, STRING])) | st.booleans())


@settings(max_examples=100)
@given(SCHEMAS, st.lists(VALUES, min_size=4, max_size=4))
def test_the_validator_agrees_with_the_reference(schema, values):
    for value in values:
        expected = jsonschema.Draft202012Validator(schema).is_valid(value)
        assert Validator(schema, 5).fits(value, schema) == expected


@settings(max_examples=100)
@given(SCHEMAS, st.lists(VALUES, min_size=4, max_size=4))
def test_a_schema_is_refused_only_if_nothing_of_its_type_fits(schema, values):
    schema, reference = {"type": "object"} | schema, jsonschema.Draft202012Validator
    before = copy.deepcopy(schema)
    try:
        reference.check_schema(for_engine(schema, "here"))
    except GatewayError as error:
        assert "contradict" in error.message
        assert not any(map(reference(schema).is_valid, values))
    assert schema == before


@given(
    st.dictionaries(
        st.sampled_from(
            ["type", "$ref", "allOf", "items", "required", "enum", "minimum", "pattern"]
        ),
        VALUES,
    )
)
def test_a_malformed_schema_is_the_callers_mistake(schema):
    try:
        assert isinstance(for_engine(schema, "here"), dict)
    except GatewayError as error:
        assert (error.status, error.param) == (400, "here")


def test_what_the_engine_enforces_is_left_alone():
    properties = {
        "age": {"type": "integer", "minimum": 0, "title": "Age"},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/Pet"}, "maxItems": 3},
        "born": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
    }
    schema = {"$defs": {"Pet": {"type": "string", "enum": ["cat"]}}, "properties": properties}
    assert for_engine(schema, "here") is schema


@pytest.mark.parametrize(
    ("schema", "sent"),
    [
        ({"allOf": [INTEGER, {"minimum": 1}, {"minimum": 3}]}, INTEGER | {"minimum": 3}),
        (INTEGER | {"minimum": 1, "exclusiveMinimum": 4.5}, INTEGER | {"minimum": 5}),
        (INTEGER | {"maximum": 4, "exclusiveMaximum": True}, INTEGER | {"maximum": 3}),
        (
            STRING | {"enum": ["a", "bb", 1], "minLength": 2},
            STRING | {"enum": ["bb"], "minLength": 2},
        ),
        (STRING | {"anyOf": [{"maxLength": 1}, INTEGER]}, {"anyOf": [STRING | {"maxLength": 1}]}),
        (STRING | {"maxLength": 5000}, STRING),
        (
            {"minItems": 1},
            {
                "type": "array",
                "minItems": 1,
                "items": {"type": ["string", "number", "boolean", "null", "object", "array"]},
            },
        ),
        (
            {"type": "array", "prefixItems": [STRING], "items": False},
            {"type": "array", "prefixItems": [STRING]},
        ),
        ({"properties": {"a": False, "b": STRING}}, {"properties": {"b": STRING}}),
    ],
)
def test_a_skipped_constraint_is_rewritten(schema, sent):
    assert for_engine(schema, "here") == sent


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "number", "maximum": 1},
        {"type": "array", "uniqueItems": True},
        STRING | {"pattern": "^a+$", "maxLength": 3},
        {"$ref": "#/$defs/A", "$defs": {"A": {"type": "object", "minProperties": 1}}},
    ],
)
def test_what_no_grammar_can_say_is_checked_later(schema):
    assert isinstance(for_engine(schema, "here"), Checked)


def doubling(depth):
    levels = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(depth)}
    return {"$ref": "#/$defs/0", "$defs": levels | {str(depth): STRING}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "other.json"}, "into the schema itself"),
        ({"$ref": "#/$defs/Absent"}, "points to nothing"),
        ({"$dynamicRef": "#a"}, "not supported"),
        ({"type": "str"}, "'str' is not one of"),
        (INTEGER | {"minimum": 2, "maximum": 1}, "contradict"),
        (STRING | {"pattern": "("}, "cannot be read"),
        (STRING | {"pattern": "((a{999}){999}){999}"}, "repeats too much"),
        ({"$ref": "#", "type": "object"}, "without end"),
        (doubling(40), "too large"),
    ],
)
def test_what_cannot_be_enforced_is_refused(schema, cause):
    with pytest.raises(GatewayError, match=cause):
        for_engine(schema, "here")


@pytest.mark.parametrize("schema", [doubling(40), {"pattern": "^(a|aa)+$"}])
def test_a_check_ends_in_time(schema):
    with pytest.raises(TimeoutError):
        Validator(schema, 0.02).fits("a" * 80 + "!", schema)


def test_money_is_a_multiple_of_a_cent():
    assert Validator({}, 5).fits(19.99, {"multipleOf": 0.01})
