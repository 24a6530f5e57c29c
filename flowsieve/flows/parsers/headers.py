"""Resolving the header of a table to normalized column names."""

from collections.abc import Callable, Sequence

from flowsieve.common import InputError
from flowsieve.flows.mapping import FlowFormat
from flowsieve.flows.schema import MAX_COLUMNS


def index_columns(
    header: Sequence[str], flow_format: FlowFormat, are_columns_equal: Callable[[int, int], bool]
) -> dict[str, int]:
    """Return the index of each column by its normalized name.

    Args:
        header: The source's column names.
        flow_format: Normalizes the names.
        are_columns_equal: Compares the values of the columns at two indices.

    Raises:
        InputError: There are too many columns, or two columns have the same name but different values.
    """
    if len(header) > MAX_COLUMNS:
        raise InputError(f"the table has {len(header):,} columns, and the limit is {MAX_COLUMNS:,}")
    column_indices: dict[str, int] = {}
    for index, source_name in enumerate(header):
        name = flow_format.get_column_name(source_name) or f"unnamed_{index}"
        first_index = column_indices.setdefault(name, index)
        if not are_columns_equal(first_index, index):
            raise InputError(f"columns {first_index + 1} and {index + 1} are both called {name} but differ; rename one")
    return column_indices
