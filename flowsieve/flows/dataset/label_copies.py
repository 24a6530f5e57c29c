"""Detection of columns that restate the label under a name that does not say so.

Separating the classes is not enough, since a feature such as the TTL can do that in a lab's data. A column is a copy
only if its values also look like names or numbers of classes.
"""

import re

import polars as pl

from flowsieve.flows.dataset.identifiers import is_measurement_name
from flowsieve.flows.mapping import normalize_label
from flowsieve.flows.schema import ATTACK, LABEL

_VALUE = "value"
_BENIGN_TEXT_PATTERN = re.compile("(?i)normal|benign|none|no|ok|good|clean|-+")
_PROTOCOL_PROPERTY_PATTERN = re.compile(
    "(^|_)(pr|proto|protocol|protoname|transport|service|svc|app|application|state|flags?|flgs?|history|method|tos|dscp"
    "|dir|direction|version|icmp|dns|http|ssl|tls|tcp|udp|ip|vlan|mpls|[sd]?ttl|[ds]?port|pt|flows)(_|$)"
)
_MIN_ROWS_PER_VALUE = 3
"""Values that hardly repeat, such as ids, have one class each whatever they mean."""
_MIN_NAMED_SHARE = 0.9
"""The share of the attacks whose class a text column must name to be a copy, even if it is wrong for the others."""


def is_label_copy(column: pl.Series, labels: pl.DataFrame) -> bool:
    """Return whether `column` restates `labels`, which has the columns LABEL and ATTACK of the same flows."""
    is_attack = labels[ATTACK]
    if not is_attack.any() or is_attack.all():
        return False
    benign_values = column.filter(~is_attack).unique()
    is_text = column.dtype == pl.String
    if not is_text and len(benign_values) > 1:
        return False
    attack_counts = labels.with_columns(column.alias(_VALUE)).filter(ATTACK).group_by(_VALUE, LABEL).len()
    is_separating = set(attack_counts[_VALUE]).isdisjoint(benign_values)
    if is_separating and len(benign_values) == 1 and _is_attack_marker(benign_values[0], attack_counts[_VALUE]):
        return True
    if _PROTOCOL_PROPERTY_PATTERN.search(column.name) or is_measurement_name(column.name):
        return False
    if is_text and _has_class_names(attack_counts):
        return True
    has_one_value_per_class = attack_counts[LABEL].is_unique().all()
    has_one_class_per_value = (
        attack_counts[_VALUE].is_unique().all()
        and attack_counts[LABEL].n_unique() > 1
        and _MIN_ROWS_PER_VALUE * attack_counts.height <= is_attack.sum()
    )
    if not is_separating or not (has_one_value_per_class or has_one_class_per_value):
        return False
    return is_text or _are_class_numbers(pl.concat([benign_values, attack_counts[_VALUE]]).drop_nulls().unique())


def _is_attack_marker(benign_value: str | float | None, attack_values: pl.Series) -> bool:
    """Return whether a column with one value for benign flows is a flag, or is text that is filled in for attacks."""
    if attack_values.dtype == pl.String:
        return bool(_BENIGN_TEXT_PATTERN.fullmatch(str(benign_value or "-")))
    return {benign_value, *attack_values} <= {0, 1, None}


def _has_class_names(attack_counts: pl.DataFrame) -> bool:
    named_count = sum(
        count for value, label, count in attack_counts.rows() if normalize_label(value or "") == normalize_label(label)
    )
    return named_count >= _MIN_NAMED_SHARE * int(attack_counts["len"].sum())


def _are_class_numbers(unique_values: pl.Series) -> bool:
    """Return whether `unique_values` are integers from -1, 0 or 1 up, of which at most half are unused."""
    numbers = unique_values.to_numpy()
    return bool((numbers % 1 == 0).all() and -1 <= numbers.min() <= 1 and numbers.max() <= 2 * len(numbers))
