import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.llm import build_gbnf_grammar
from flowsieve.llm.grammar import build_strict_schema

GBNF_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|[a-z][a-z0-9-]*|\{\d+,\d+\}|[()|?]')


def compile_matcher(schema):
    """Return a full-match function for the grammar of `schema`, which is regular because it has no recursion."""
    rules = dict(line.split(" ::= ", 1) for line in build_gbnf_grammar(schema).splitlines())

    def expand_token(token):
        if token in rules:
            return "(?:" + "".join(map(expand_token, GBNF_TOKEN.findall(rules[token]))) + ")"
        return f"(?:{re.escape(json.loads(token))})" if token.startswith('"') else token

    return re.compile(expand_token("root")).fullmatch


@given(st.integers(-1200, 1200), st.integers(0, 1500))
def test_grammar_matches_exactly_an_integer_range(minimum, width):
    matches = compile_matcher({"type": "integer", "minimum": minimum, "maximum": minimum + width})
    assert [n for n in range(-1300, 2800) if matches(str(n))] == list(range(minimum, minimum + width + 1))
    assert not any(map(matches, ["", "-", "-0", "00", "01", "007", "1.0"]))


@given(st.integers(-1200, 1200), st.integers(1, 999))
def test_grammar_matches_exactly_a_decimal_range(minimum, width):
    matches = compile_matcher({"type": "number", "minimum": minimum / 1000, "maximum": (minimum + width) / 1000})
    for format_number in str, "{:.3f}".format:
        assert [n for n in range(-1300, 2300) if matches(format_number(n / 1000))] == list(
            range(minimum, minimum + width + 1)
        )
    assert not any(map(matches, [".5", "0.", "00.5"]))


def test_grammar_enforces_array_and_string_lengths():
    matches = compile_matcher(
        {"type": "array", "items": {"type": "string", "maxLength": 2}, "minItems": 1, "maxItems": 2}
    )
    assert matches('["ab"]') and matches('["", "\\""]')
    assert not any(map(matches, ["[]", '["abc"]', '["a","a","a"]', '["\n"]', '["a",  "a"]']))


@given(st.text())
def test_grammar_escapes_any_property_name_or_constant(text):
    matches = compile_matcher({"type": "object", "properties": {text: {"anyOf": [{"const": text}, {"type": "null"}]}}})
    assert matches(json.dumps({text: text})) and matches(json.dumps({text: None}))
    assert not matches(json.dumps({text: text + "x"}))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string"},
        {"type": "integer", "minimum": 0},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "array", "items": {"type": "null"}},
        {"type": "string", "maxLength": 5, "pattern": "a+"},
        {"enum": []},
    ],
)
def test_grammar_rejects_an_unenforceable_schema(schema):
    with pytest.raises(ValueError):
        build_gbnf_grammar(schema)


def test_strict_schema_requires_every_nested_property():
    strict_schema = build_strict_schema(
        {"type": "array", "items": {"type": "object", "properties": {"items": {"type": "null"}}}}
    )
    assert strict_schema["items"]["required"] == ["items"] and strict_schema["items"]["additionalProperties"] is False
