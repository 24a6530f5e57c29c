"""Marks as rows of flows, for training and for the router's precedents."""

from collections.abc import Mapping, Sequence

import polars as pl

from flowsieve.flows import ATTACK, LABEL, ColumnKind
from flowsieve.store.marks import Mark


def build_mark_frame(marks: Sequence[Mark], features: Mapping[str, ColumnKind], benign_label: str) -> pl.DataFrame:
    """Return a row for each mark, with the feature columns, the label column and the attack column.

    Args:
        marks: Marks whose flows have all of `features`.
        features: The kind of each feature, by name.
        benign_label: The label of the false alarms.
    """
    feature_columns = (
        pl.Series(
            name, [mark.flow[name] for mark in marks], pl.Float64 if kind == "number" else pl.String, strict=False
        )
        for name, kind in features.items()
    )
    labels = pl.Series(LABEL, [mark.category if mark.attack else benign_label for mark in marks], pl.String)
    attack_flags = pl.Series(ATTACK, [mark.attack for mark in marks], pl.Boolean)
    return pl.DataFrame([*feature_columns, labels, attack_flags])


def select_marked_flows(marks: Sequence[Mark], features: Mapping[str, ColumnKind], benign_label: str) -> pl.DataFrame:
    """Return the `build_mark_frame` of those `marks` whose flows have all of `features`."""
    return build_mark_frame([mark for mark in marks if mark.flow.keys() >= features.keys()], features, benign_label)
