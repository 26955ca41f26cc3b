"""JSON schemas, against a real validator."""

import itertools
import json

import jsonschema
import pytest
import torch

import mdm_kernels as mk
from tests.constraints.test_compile import accepts

BYTES = [bytes([byte]) for byte in range(256)]
POINT = {"type": "object", "properties": {"x": {"type": "number"}, 'a"b.': {"const": [1, "é"]}}, "required": ["x"]}
DOUBLING = {"$ref": "#/$defs/60", "$defs": {"0": POINT}}
DOUBLING["$defs"] |= {str(n + 1): {"type": "array", "items": {"$ref": f"#/$defs/{n}"}} for n in range(60)}


def members(count, required):
    keys = "abcdefgh"[:count]
    return {"type": "object", "properties": {key: {"type": "boolean"} for key in keys}, "required": list(required)}


def random_texts(constraint, length=60, count=100):
    """Rows differ widely, so that the draws go down every branch."""
    logits = torch.randn(count, length, 257, generator=torch.Generator().manual_seed(0)) * 3
    logits[..., :128] += 3
    logits[..., 256] -= 3 * torch.arange(length, 0, -1) * (torch.arange(count) % 2)[:, None]
    rows = mk.sample_constrained(logits, constraint, stop=[256], seed=0).tokens.tolist()
    return [bytes(itertools.takewhile(lambda token: token < 256, row)).decode() for row in rows]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": ["string", "null", "integer"], "minLength": 2, "maxLength": 4, "minimum": 1},
        {"type": "array", "items": {"$ref": "#/$defs/p"}, "minItems": 1, "maxItems": 2, "$defs": {"p": POINT}},
        {"anyOf": [{"type": "string", "format": name} for name in ("date", "uuid", "email")]},
        {"type": "string", "format": "date", "title": "A day"},
        {"type": "string", "pattern": r'^.[^a]\S\D$|^x"?\\?[\s"]$'},
        {"type": "object", "additionalProperties": {"type": "integer", "minimum": -3, "maximum": 11.5}},
        {"allOf": [{"type": "number", "enum": [1, 2.5, "no", True]}]},
        {"type": "array", "items": {"type": "number", "minimum": 1}},
        members(3, ""),
    ],
    ids=json.dumps,
)
def test_random_matches_are_valid(schema):
    texts = random_texts(mk.Constraint.json_schema(schema, BYTES))
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    for text in texts:
        validator.validate(json.loads(text))
    assert len(set(texts)) > 1


def test_a_negated_class_in_a_pattern_takes_nothing_that_a_validator_might_count_in_it():
    constraint = mk.Constraint.json_schema({"type": "string", "pattern": r"\S[^\d]."}, BYTES)
    assert accepts(constraint, '"abé"'.encode())
    assert not accepts(constraint, '"\u00a0bc"'.encode()) and not accepts(constraint, '"a\u0663c"'.encode())


def accepted_orders(schema, keys):
    constraint = mk.Constraint.json_schema(json.dumps(schema), BYTES)
    orders = [order for size in range(len(keys) + 1) for order in itertools.product(keys, repeat=size)]
    texts = {"".join(order): "{" + ", ".join(f'"{key}": true' for key in order) + "}" for order in orders}
    return {order for order, text in texts.items() if accepts(constraint, text.encode())}


def test_keys_come_in_any_order_and_once_each():
    assert accepted_orders(members(3, "b"), "abc") == {
        "".join(order) for size in (1, 2, 3) for order in itertools.permutations("abc", size) if "b" in order
    }


def test_beyond_the_limit_the_order_is_fixed_and_a_warning_says_so():
    with pytest.warns(UserWarning, match="orders of keys at #, so they keep the schema's order"):
        assert accepted_orders(members(8, "c"), "acd") == {"c", "ac", "cd", "acd"}
    with pytest.warns(UserWarning):
        assert accepted_orders(members(8, ""), "ah") == {"", "a", "h", "ah"}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"n": {"type": "integer", "multipleOf": 2}}}, "'multipleOf' beside type, at #/properties/n"),
        ({"type": "number", "maximum": 1}, "these bounds"),
        ({"type": "array", "items": {"type": "null"}, "uniqueItems": True}, "'uniqueItems'"),
        ({"type": "array"}, "no type, at #/items"),
        ({"type": "object"}, "no type, at #/additionalProperties"),
        ({"oneOf": [POINT, POINT]}, "'oneOf'"),
        ({"allOf": [POINT, POINT]}, "'allOf'"),
        ({"anyOf": [POINT], "required": ["y"]}, "'anyOf' beside required"),
        ({"type": "string", "pattern": "a", "maxLength": 3}, "'maxLength' together with 'pattern'"),
        ({"type": "string", "format": "ipv6"}, "the format 'ipv6'"),
        ({"type": "string", "enum": ["abc"], "maxLength": 2}, "'maxLength'"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "minLength 3 with maxLength 2"),
        ({**POINT, "required": ["z"]}, "the required key 'z'"),
        ({"type": "array", "items": {"$ref": "#"}}, "the recursive \\$ref"),
        ({"$ref": "other.json#/a"}, "not in this schema"),
        ({"type": "text"}, "the type 'text'"),
        ({"type": []}, "no type"),
        ({"type": "string", "pattern": "(a$|b)c"}, "an anchor inside a group"),
        ({"type": "string", "pattern": "c(b|^a)"}, "an anchor inside a group"),
        ({"type": "string", "pattern": "a)|(b"}, "never opened"),
        (DOUBLING, "needs more than a regex of"),
        ({"anyOf": []}, "'anyOf'"),
        ({"type": "object", "properties": 3}, "not a valid JSON schema"),
        ("schema.json", "must be a dict or JSON text, got 'schema.json'"),
        ('\ufeff{"type": "text"}', "the type 'text'"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_its_place(schema, message):
    with pytest.raises(ValueError, match=message):
        mk.Constraint.json_schema(schema, BYTES)
