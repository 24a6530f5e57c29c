"""The synthetic tables on which generated code must match the built-in operators. It never receives the user's flows.

Column names and values appear in the diagnostics of repair prompts.
"""

from typing import Any, NamedTuple, get_args

import numpy as np
import polars as pl

from flowsieve.flows import ColumnKind
from flowsieve.trainer.autodp.nominations import Nomination
from flowsieve.trainer.autodp.transform import ColumnLayout, Encoding
from flowsieve.trainer.examples import EncodedExamples
from flowsieve.trainer.rows import TrainingRows

CLASS_COUNTS = {"a": 200, "b": 120, "c": 60, "d": 14, "e": 6}
DROPPED_FEATURES = ["unused"]
_COUNTER_NAMES = [f"counter{index:02}" for index in range(14)]
NOMINATIONS = [
    Nomination(name="rare", role="errors", tier=0, protected=True),  # protected, but below the minimum importance
    Nomination(name="service", role="context", tier=0, protected=True),
    Nomination(name="size", role="volume", tier=0, protected=False),
    Nomination(name="state", role="outcome", tier=1, protected=False),
    *(Nomination(name=name, role="aggregate", tier=2, protected=False) for name in _COUNTER_NAMES),
]

_HELD_OUT_ROW_COUNT = 30
_CLASS_DEPENDENCE = 0.75
"""The probability that a row's class determines the range of its category value."""
# One in this many rows has the special value.
_UNSEEN_CATEGORY_PERIOD = 7
_INFINITE_VALUE_PERIOD = 19
_MISSING_VALUE_PERIOD = 23


class TrainingFixture(NamedTuple):
    """The training rows, and the result of the built-in transformation without resampling."""

    rows: TrainingRows
    layout: ColumnLayout
    examples: EncodedExamples

    @property
    def column_names(self) -> list[str]:
        return [feature.name for feature in self.examples.plan.features]


def build_training_fixture() -> TrainingFixture:
    """Return the same fixture on every call."""
    rng = np.random.RandomState(0)  # the legacy generator, whose stream is stable across NumPy versions
    y = rng.permutation(np.repeat(np.arange(len(CLASS_COUNTS)), list(CLASS_COUNTS.values())))
    frame = _generate_frame(y, rng)
    kinds: dict[str, ColumnKind] = {
        name: "category" if dtype == pl.String else "number" for name, dtype in frame.schema.items()
    }
    rows = TrainingRows(frame, kinds, tuple(CLASS_COUNTS), benign_index=0, y=y, group_ids=np.arange(len(y)))
    layout = ColumnLayout.from_rows(rows, [name for name in kinds if name not in DROPPED_FEATURES])
    return TrainingFixture(rows, layout, layout.fit_transform(rows))


def build_held_out_frame(seed: int) -> pl.DataFrame:
    """Return held-out rows, with unseen categories, known categories in upper case, and a scale that `seed` sets."""
    rng = np.random.RandomState(seed)
    frame = _generate_frame(rng.randint(0, len(CLASS_COUNTS), _HELD_OUT_ROW_COUNT), rng)
    categories = pl.col("side", "state", "service")
    frame = frame.with_columns(categories.str.to_uppercase().name.keep(), pl.col("size") * (seed + 1))
    is_known = pl.int_range(pl.len()) % _UNSEEN_CATEGORY_PERIOD > 0
    return frame.with_columns(pl.when(is_known).then(categories).otherwise(pl.lit("new")).name.keep())


def build_audit(layout: ColumnLayout) -> dict[str, Any]:
    """Return the `attrs["audit"]` for `layout`, which `transform` must set and `reduce_features` receives."""
    features = [column.feature for column in layout.columns]
    lineage = {
        source.name: [feature.name for feature in features if feature.source == source.name] for source in layout.inputs
    }
    columns_by_encoding = {
        encoding: [column.feature.name for column in layout.columns if column.encoding == encoding]
        for encoding in get_args(Encoding)
    }
    return {"lineage": lineage, **columns_by_encoding, "logged": [feature.name for feature in features if feature.log]}


def get_class_names(y: np.ndarray) -> list[str]:
    """Return the class name for each of the class indexes `y`."""
    return np.array(list(CLASS_COUNTS))[y].tolist()


def _generate_frame(y: np.ndarray, rng: np.random.RandomState) -> pl.DataFrame:
    row_count = len(y)
    row_indexes = np.arange(row_count)

    def draw_noise() -> np.ndarray:
        return rng.standard_normal(row_count)

    def draw_categories(prefix: str, cardinality: int, categories_per_class: int) -> np.ndarray:
        depends_on_class = rng.rand(row_count) < _CLASS_DEPENDENCE
        class_codes = y * categories_per_class + rng.randint(0, categories_per_class, row_count)
        random_codes = rng.randint(0, cardinality, row_count)
        codes = np.where(depends_on_class, class_codes, random_codes) % cardinality
        return np.char.add(prefix, codes.astype(str))

    size = np.exp(1.5 * draw_noise() + 1.2 * y + 3).round(2)
    columns = {
        "size": size,
        "echo": 2 * size + np.abs(draw_noise()),  # informative, but correlated with `size`
        "signed": np.exp(1.5 * draw_noise()) - 1,  # skewed, but its negative values exclude the log transform
        "gap": np.where(row_indexes % _INFINITE_VALUE_PERIOD == 3, np.inf, draw_noise() + y),
        "level": (y + 2 * draw_noise()).round().clip(0, 4),
        "rare": (row_indexes == np.argmin(y)).astype(float),
        "unused": np.ones(row_count),
        "side": draw_categories("side", cardinality=2, categories_per_class=1),
        "state": draw_categories("state", cardinality=4, categories_per_class=1),
        "service": draw_categories("service", cardinality=20, categories_per_class=4),
        **{name: draw_noise() + 0.03 * index * y for index, name in enumerate(_COUNTER_NAMES)},
    }
    is_present = pl.int_range(pl.len()) % _MISSING_VALUE_PERIOD != 5
    return pl.DataFrame(columns).with_columns(pl.when(is_present).then(pl.col("size", "echo", "state")).name.keep())
