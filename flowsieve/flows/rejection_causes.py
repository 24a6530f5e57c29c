"""The limits on records, and the reasons for rejecting one. It imports no polars, for services that read no flows."""

from typing import Literal

RejectionCause = Literal[
    "not_json",
    "too_large",
    "too_deep",
    "wrong_shape",
    "missing_field",
    "bad_value",
    "sampled",
    "no_counters",
    "unknown_columns",
]
"""Why a record was rejected. The set is closed because it is a metric label."""

MAX_LINE_BYTES = 1 << 20
"""The maximum size of one record."""
MAX_COLUMNS = 4096
MAX_JSON_DEPTH = 16
"""The maximum nesting depth of objects and arrays in a JSON record."""
MAX_BATCH_RECORDS = 1 << 15
"""The maximum number of lines or rows in one batch of a file, including rejected ones."""
