"""Converting a JSON schema to a GBNF grammar in which every repetition is bounded, so that every reply terminates.

The supported subset: `const`, `enum`, `anyOf`, null, boolean, integer and number with `minimum` and `maximum`, string
with `maxLength`, array with `maxItems` or `prefixItems`, and object, all of whose `properties` are generated, in order.
Anything else raises ValueError, because a silently ignored keyword would be a constraint that is not enforced.
"""

import json
import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from flowsieve.llm.base import JsonSchema

_SUPPORTED_KEYWORDS = {
    *("type", "title", "description", "const", "enum", "anyOf", "minimum", "maximum", "minLength", "maxLength"),
    *("items", "prefixItems", "minItems", "maxItems", "properties", "required", "additionalProperties"),
}
_COMMA = ' "," " "? '
_CHARACTER_RULE = r'char ::= [^"\\\x00-\x1f\x7f] | "\\" ["\\]'
_MAX_REPETITIONS = 1000  # llama.cpp rejects a grammar that expands to many more rules

_RuleNames = dict[str, str]
"""Maps the body of each rule to its name."""


def build_gbnf_grammar(schema: JsonSchema) -> str:
    """Return the grammar of the JSON texts that match `schema`. Raise ValueError outside the supported subset."""
    rule_names: _RuleNames = {}
    try:
        root_name = _add_rule(schema, rule_names)
    except KeyError as error:
        raise ValueError(f"a bounded schema needs the keyword {error}") from error
    rules = [f"{name} ::= {body}" for body, name in rule_names.items()]
    return "\n".join([f"root ::= {root_name}", _CHARACTER_RULE, *rules]) + "\n"


def build_strict_schema(schema: Any) -> Any:
    """Return a copy of `schema` that requires every property and forbids others, as the grammar does."""
    if isinstance(schema, list | tuple):
        return [build_strict_schema(subschema) for subschema in schema]
    strict_schema = dict(schema)
    for keyword in ("anyOf", "items", "prefixItems"):
        if strict_schema.get(keyword):
            strict_schema[keyword] = build_strict_schema(strict_schema[keyword])
    if "properties" in schema:
        properties = {name: build_strict_schema(subschema) for name, subschema in schema["properties"].items()}
        strict_schema |= {"properties": properties, "required": list(properties), "additionalProperties": False}
    return strict_schema


def _add_rule(schema: JsonSchema, rule_names: _RuleNames) -> str:
    """Add the rule for `schema` to `rule_names` and return its name. Equal subschemas share a rule."""
    if unsupported_keywords := schema.keys() - _SUPPORTED_KEYWORDS:
        raise ValueError(f"a grammar cannot enforce {', '.join(sorted(unsupported_keywords))}")
    if not (body := _build_rule_body(schema, rule_names)):
        raise ValueError(f"no value matches the schema {schema}")
    return rule_names.setdefault(body, f"part-{len(rule_names)}")


def _build_rule_body(schema: JsonSchema, rule_names: _RuleNames) -> str:
    if "const" in schema:
        return _format_literal(schema["const"])
    if "enum" in schema:
        return " | ".join(map(_format_literal, schema["enum"]))
    if "anyOf" in schema:
        return " | ".join(_add_rule(subschema, rule_names) for subschema in schema["anyOf"])
    match schema["type"]:
        case "null":
            return '"null"'
        case "boolean":
            return '"true" | "false"'
        case "integer" | "number":
            return " | ".join(_iter_number_patterns(schema))
        case "string":
            return rf'"\"" char{_format_repetition(schema.get("minLength", 0), schema["maxLength"])} "\""'
        case "array":
            return f'"[" {_build_items_pattern(schema, rule_names)} "]"'
        case "object":
            members = (
                f'{_format_literal(name)} ":" " "? {_add_rule(subschema, rule_names)}'
                for name, subschema in schema["properties"].items()
            )
            return f'"{{" {_COMMA.join(members)} "}}"'
    raise ValueError(f"a grammar cannot enforce the type {schema['type']}")


def _build_items_pattern(schema: JsonSchema, rule_names: _RuleNames) -> str:
    if "prefixItems" in schema:
        return _COMMA.join(_add_rule(subschema, rule_names) for subschema in schema["prefixItems"])
    min_items = schema.get("minItems", 0)
    max_items = schema["maxItems"]
    if max_items == 0:
        return ""
    pattern = item_rule = _add_rule(schema["items"], rule_names)
    if max_items > 1:
        pattern += f" ({_COMMA}{item_rule}){_format_repetition(max(min_items - 1, 0), max_items - 1)}"
    return pattern if min_items else f"({pattern})?"


def _format_repetition(min_count: int, max_count: int) -> str:
    if not 0 <= min_count <= max_count <= _MAX_REPETITIONS:
        raise ValueError(
            f"repetition bounds must satisfy 0 <= min <= max <= {_MAX_REPETITIONS}, got {min_count} and {max_count}"
        )
    return f"{{{min_count},{max_count}}}"


def _format_literal(value: Any) -> str:
    """Return the GBNF string literal that matches the JSON text of `value`."""
    return json.dumps(json.dumps(value))


def _iter_number_patterns(schema: JsonSchema) -> Iterator[str]:
    """Yield patterns for the schema's range, with enough decimals for both bounds and for 100 steps between them."""
    minimum = Decimal(str(schema["minimum"]))
    maximum = Decimal(str(schema["maximum"]))
    max_decimals = 0
    if schema["type"] == "number":
        bound_decimals = (-int(bound.normalize().as_tuple().exponent) for bound in (minimum, maximum))
        step_decimals = 2 - (maximum - minimum).adjusted() if maximum > minimum else 0
        max_decimals = max(1, *bound_decimals, step_decimals)
    for decimals in range(max_decimals + 1):
        first = math.ceil(minimum.scaleb(decimals))
        last = math.floor(maximum.scaleb(decimals))
        yield from _iter_unsigned_patterns(max(first, 0), last, decimals)
        yield from (f'"-" {pattern}' for pattern in _iter_unsigned_patterns(max(-last, 1), -first, decimals))


def _iter_unsigned_patterns(first: int, last: int, decimals: int) -> Iterator[str]:
    """Yield patterns such as `3[2-7][0-9]` that cover `first` to `last` inclusive, in units of `10**-decimals`.

    A pattern has fixed leading digits, one digit in a range, and trailing wildcard digits.
    """
    while first <= last:
        wildcard_count = 0
        while (
            first % 10 ** (wildcard_count + 1) == 0
            and first + 10 ** (wildcard_count + 1) - 1 <= last
            and (first or wildcard_count < decimals)  # no leading zeros
        ):
            wildcard_count += 1
        block_size = 10**wildcard_count
        digits = str(first).zfill(decimals + 1)
        range_index = len(digits) - wildcard_count - 1
        range_start = int(digits[range_index])
        block_count = min(10 - range_start, (last - first + 1) // block_size)
        elements = [f'"{digit}"' for digit in digits[:range_index]]
        elements.append(f"[{range_start}-{range_start + block_count - 1}]")
        elements += ["[0-9]"] * wildcard_count
        if decimals:
            elements.insert(-decimals, '"."')
        yield " ".join(elements)
        first += block_count * block_size
