"""Rendering a flow as one line of text: its flags, then its fields (Flows to Words, section 3.3).

flags.toml defines both. The flags' thresholds are fitted on benign training flows.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import numpy as np
import polars as pl
from pydantic import Field, StringConstraints

from flowsieve.common import ImmutableModel, InputError
from flowsieve.flows import ATTACK
from flowsieve.model import COUNT
from flowsieve.router.config_files import load_config_file

_UNSEEN_CATEGORY = "unseen"
"""Replaces any category value that is absent from training, so that a live flow cannot inject text into a prompt."""
_NO_FLAGS_TEXT = "plain"
_MAX_CATEGORY_LENGTH = 16
_MAX_FALLBACK_NAME_LENGTH = 32

_QUANTILE_CALL = re.compile(r"quantile\(((?:[^()]|\([^()]*\))+),\s*(0?\.\d+|[01])\s*\)", re.IGNORECASE)
_SHARE_CALL = re.compile(r"share\(\s*(\w+)\s*\)", re.IGNORECASE)
_SI_PREFIXES = {-6: "u", -3: "m", 0: "", 3: "k", 6: "M", 9: "G"}
_SI_EXPONENTS = {prefix: exponent for exponent, prefix in _SI_PREFIXES.items()}
_MAX_PREFIXED_DIGITS = 3
"""A field with more significant digits, such as a port, is written without an SI prefix."""

_Identifier = Annotated[str, StringConstraints(pattern=r"^[a-z_][a-z0-9_]*$")]


class FieldRule(ImmutableModel):
    """An entry of `[fields]` in flags.toml."""

    sources: tuple[str, ...] = Field(alias="from")
    name: str = ""
    unit: str = ""
    digits: int = Field(default=1, ge=1, le=9)
    show: bool = True


class FlagRule(ImmutableModel):
    """An entry of `[flags]` in flags.toml."""

    says: str
    hint: str = ""
    when: tuple[str, ...]


class FlowTextRules(ImmutableModel):
    """The contents of flags.toml, which documents the keys.

    The JSON dump of this model is part of `LlmClassifier.fingerprint`, so renaming a field invalidates calibrations.
    """

    fewest_fields: int = Field(default=8, ge=1, le=100)
    fields: dict[_Identifier, FieldRule] = Field(min_length=1)
    flags: dict[_Identifier, FlagRule] = Field(default_factory=dict)

    @classmethod
    def load(cls, path: Path | None = None) -> Self:
        """Return the rules in the file at `path`, or the built-in rules."""
        return load_config_file(cls, path, "flags.toml")


class FlowDescription(NamedTuple):
    """The text of one flow, and its components."""

    flags: tuple[str, ...]
    """The names of the raised flags."""
    fields: dict[str, str]
    """The text of each field that is shown for this flow, by field name."""
    text: str


@dataclass(frozen=True)
class FlowTextRenderer:
    """Rules fitted to a training sample. Create one with `fit`."""

    rules: FlowTextRules
    """Only the fields and flags that the sample has columns for, with each quantile replaced by its value."""
    source_columns: dict[str, pl.DataType]
    """The flow columns that the fields read."""
    _field_expressions: list[pl.Expr]
    _category_texts: dict[str, dict[str, str]]
    """For each categorical field, the text of each value that occurs in training."""
    _benign_shares: dict[str, pl.DataFrame]
    """For each argument of `share()`, the field's values and the fraction of benign flows that have them."""

    @classmethod
    def fit(cls, rules: FlowTextRules, sample: pl.DataFrame, ranked_inputs: Sequence[str]) -> Self:
        """Return a renderer, or raise InputError if an expression in `rules` is invalid.

        Args:
            rules: The fields and flags.
            sample: Training flows, with ATTACK and COUNT.
            ranked_inputs: The model's inputs, most informative first. They are shown if too few fields are available.
        """
        try:
            fields, source_columns = _select_fields(rules, sample, ranked_inputs)
            expressions = _build_field_expressions(fields, sample)
            values = _evaluate_fields(expressions, sample.lazy())
            benign_values = values.with_columns(sample[COUNT]).filter(~sample[ATTACK])
            flags = _fit_flags(rules, benign_values)
            renderer = cls(
                rules.model_copy(update={"fields": fields, "flags": flags}),
                source_columns,
                expressions,
                _build_category_texts(values),
                _compute_benign_shares(flags, benign_values),
            )
            renderer.describe_flows(sample.head(1))  # fails now if a condition cannot be evaluated
        except pl.exceptions.PolarsError as error:
            raise InputError(f"The flags file has an expression that cannot run: {error}".splitlines()[0]) from error
        return renderer

    def describe_flows(self, flows: pl.DataFrame) -> list[FlowDescription]:
        """Return a description of each row of `flows`. A source column that `flows` lacks is treated as null."""
        null_columns = [
            pl.lit(None, dtype).alias(name) for name, dtype in self.source_columns.items() if name not in flows.columns
        ]
        values = _evaluate_fields(self._field_expressions, flows.lazy().with_columns(null_columns))
        field_texts = {
            name: self._format_field(values[name], rule) for name, rule in self.rules.fields.items() if rule.show
        }
        descriptions = []
        for row, flags in enumerate(self._evaluate_flags(values)):
            fields = {name: texts[row] for name, texts in field_texts.items() if texts[row]}
            words = list(fields.values())
            if self.rules.flags:
                flag_text = ", ".join(self.rules.flags[name].says for name in flags)
                words.insert(0, f"{flag_text or _NO_FLAGS_TEXT}:")
            descriptions.append(FlowDescription(flags, fields, " ".join(words)))
        return descriptions

    def _evaluate_flags(self, values: pl.DataFrame) -> list[tuple[str, ...]]:
        """Return the names of the raised flags for each row of field values."""
        if not self.rules.flags:
            return [()] * values.height
        share_columns = [
            pl.when(pl.col(name).is_not_null())
            .then(pl.col(name).replace_strict(shares[name], shares[COUNT], default=0.0))
            .alias(f"share({name})")
            for name, shares in self._benign_shares.items()
        ]
        conditions = {
            name: pl.any_horizontal(map(_compile_condition, flag.when)) for name, flag in self.rules.flags.items()
        }
        row_index = pl.int_range(pl.len()).alias("@row")  # broadcasts a constant condition to every row
        rows = values.with_columns(share_columns).select(row_index, **conditions).drop("@row").rows()
        return [tuple(name for name, is_raised in zip(conditions, row, strict=True) if is_raised) for row in rows]

    def _format_field(self, values: pl.Series, rule: FieldRule) -> list[str]:
        """Return the text of each value. It is empty for zero and null."""
        if values.dtype == pl.String:
            category_texts = self._category_texts[values.name]
            return [category_texts.get(value, _UNSEEN_CATEGORY) if value else "" for value in values.to_list()]
        display_name = rule.name or values.name
        rounded_values = values.round_sig_figs(rule.digits).to_list()
        texts = {value: f"{display_name}={_format_number(value, rule)}" for value in set(rounded_values) if value}
        return [texts.get(value, "") for value in rounded_values]


def _select_fields(
    rules: FlowTextRules, sample: pl.DataFrame, ranked_inputs: Sequence[str]
) -> tuple[dict[str, FieldRule], dict[str, pl.DataType]]:
    """Return the fields that `sample` has columns for, each with its first usable source, and the columns they read."""
    # Internal columns, which include the label, are never available to a field.
    schema = {name: dtype for name, dtype in sample.schema.items() if not name.startswith("@")}
    fields: dict[str, FieldRule] = {}
    used_columns: set[str] = set()
    for name, rule in rules.fields.items():
        for source in rule.sources:
            dependencies = set(pl.sql_expr(source).meta.root_names())
            if dependencies and dependencies <= schema.keys() | fields.keys():
                used_columns |= dependencies - fields.keys()
                fields[name] = rule.model_copy(update={"sources": (source,)})
                break
    missing_count = max(rules.fewest_fields - sum(rule.show for rule in fields.values()), 0)
    unused_inputs = [name for name in ranked_inputs if name not in used_columns and name not in fields]
    for name in unused_inputs[:missing_count]:
        display_name = name.removeprefix("flow.")[:_MAX_FALLBACK_NAME_LENGTH]
        fields[name] = FieldRule.model_validate({"from": [f'"{name}"'], "name": display_name})
        used_columns.add(name)
    return fields, {name: dtype for name, dtype in schema.items() if name in used_columns}


def _build_field_expressions(fields: dict[str, FieldRule], sample: pl.DataFrame) -> list[pl.Expr]:
    """Return an expression for each field, which yields a normalized category or a finite number."""
    expressions = []
    empty_flows = sample.clear()  # only for type inference
    for name, rule in fields.items():
        source = pl.sql_expr(rule.sources[0])
        if empty_flows.select(source).dtypes[0] == pl.String:
            expression = source.str.strip_chars().str.to_lowercase().alias(name)
        else:
            number = source.cast(pl.Float64)
            expression = pl.when(number.is_finite()).then(number).alias(name)
        expressions.append(expression)
        empty_flows = empty_flows.with_columns(expression)
    return expressions


def _evaluate_fields(expressions: list[pl.Expr], flows: pl.LazyFrame) -> pl.DataFrame:
    """Apply `expressions` sequentially, because a field may use the fields before it."""
    field_names = [expression.meta.output_name() for expression in expressions]
    return reduce(pl.LazyFrame.with_columns, expressions, flows).select(field_names).collect()


def _fit_flags(rules: FlowTextRules, benign_values: pl.DataFrame) -> dict[str, FlagRule]:
    """Return the flags that have at least one usable condition, with only those conditions."""
    flags = {}
    for name, flag in rules.flags.items():
        conditions = (_fit_condition(condition, benign_values, rules) for condition in flag.when)
        if usable_conditions := tuple(filter(None, conditions)):
            flags[name] = flag.model_copy(update={"when": usable_conditions})
    return flags


def _fit_condition(condition: str, benign_values: pl.DataFrame, rules: FlowTextRules) -> str | None:
    """Return `condition` with each `quantile()` call replaced by its value, or None if a field is unavailable."""
    plain_sql = _SHARE_CALL.sub(r"\1", _QUANTILE_CALL.sub(r"(\1)", condition))
    dependencies = set(pl.sql_expr(plain_sql).meta.root_names())
    if undefined_names := dependencies - rules.fields.keys():
        raise InputError(f"The flag condition {condition!r} uses {min(undefined_names)}, which is not under [fields]")
    if not dependencies or not dependencies <= set(benign_values.columns):
        return None

    def evaluate_quantile(call: re.Match[str]) -> str:
        argument, fraction = call.groups()
        rows = benign_values.select(pl.sql_expr(argument).alias("value"), COUNT).drop_nulls()
        if not rows["value"].dtype.is_numeric():
            raise InputError(f"The flag condition {condition!r} takes a quantile of {argument}, which is not a number")
        if rows.is_empty():
            return "null"
        value = np.quantile(rows["value"], float(fraction), method="inverted_cdf", weights=rows[COUNT].to_numpy())
        return repr(float(value))

    return _QUANTILE_CALL.sub(evaluate_quantile, condition)


def _compute_benign_shares(flags: dict[str, FlagRule], benign_values: pl.DataFrame) -> dict[str, pl.DataFrame]:
    field_names = {name for flag in flags.values() for name in _SHARE_CALL.findall(" ".join(flag.when))}
    share = pl.sum(COUNT) / benign_values[COUNT].sum()
    return {name: benign_values.group_by(name).agg(share) for name in field_names}


def _compile_condition(condition: str) -> pl.Expr:
    """Return a fitted condition as an expression, in which `share(FIELD)` refers to the column of that name."""
    return pl.sql_expr(_SHARE_CALL.sub(r'"share(\1)"', condition))


def _build_category_texts(values: pl.DataFrame) -> dict[str, dict[str, str]]:
    return {
        column.name: {value: _sanitize_category(value) for value in column.drop_nulls().unique()}
        for column in values
        if column.dtype == pl.String
    }


def _sanitize_category(value: str) -> str:
    """Reduce `value` to one short word, because training data can contain a prompt injection too."""
    return re.sub(r"[^a-z0-9]+", "-", value).strip("-")[:_MAX_CATEGORY_LENGTH]


def parse_number(text: str, unit: str) -> float:
    """Return the value in `text`, which is the part of a numeric field's text after the equals sign."""
    text = text.removesuffix(unit)
    return float(f"{text[:-1]}e{_SI_EXPONENTS[text[-1]]}" if text[-1] in _SI_EXPONENTS else text)


def _format_number(value: float, rule: FieldRule) -> str:
    """Return a nonzero `value` with as few digits as possible, since each costs a token: 200k, .04, 10us, .2s."""
    prefix_shift = 1 if rule.unit else 0  # prefers .2s to 200ms
    exponent = math.floor((math.log10(abs(value)) + prefix_shift + 1e-9) / 3) * 3
    if rule.digits > _MAX_PREFIXED_DIGITS or (exponent < 0 and not rule.unit):
        exponent = 0
    if exponent not in _SI_PREFIXES:
        return f"{value:g}{rule.unit}"
    return f"{value / 10**exponent:.9g}".removeprefix("0") + _SI_PREFIXES[exponent] + rule.unit
