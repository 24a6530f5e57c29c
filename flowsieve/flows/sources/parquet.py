"""Reading Parquet in bounded memory, whatever the size of its row groups."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from flowsieve.flows.schema import MAX_BATCH_BYTES, MAX_BATCH_RECORDS

_PROBE_ROWS = 16
_MAX_SLICE_ROWS = 8 * MAX_BATCH_RECORDS
_MAX_SLICE_BYTES = 4 * MAX_BATCH_BYTES


def read_parquet_frames(path: Path) -> Iterator[tuple[pl.DataFrame, float]]:
    """Yield consecutive frames of the file at `path`, each with the fraction of the file's rows read so far."""
    table = pl.scan_parquet(path, glob=False)
    row_count = table.select(pl.len()).collect().item()
    offset = 0
    rows = table.head(_PROBE_ROWS).collect()
    while offset < row_count:
        # A slice is sized by the rows before it, and then by its own last rows.
        length = min(_count_fitting_rows(rows), row_count - offset)
        last_rows = table.slice(offset + max(0, length - _PROBE_ROWS), _PROBE_ROWS).collect()
        # Polars decodes only the pages of a slice, whereas `collect_batches` decodes whole row groups.
        rows = table.slice(offset, min(length, _count_fitting_rows(last_rows))).collect()
        for frame in _split_frame(rows):
            offset += frame.height
            yield frame, offset / row_count


def _count_fitting_rows(sample: pl.DataFrame) -> int:
    """Return how many rows like those of `sample` to decode at once."""
    return min(_MAX_SLICE_ROWS, _MAX_SLICE_BYTES * sample.height // _estimate_bytes(sample) + 1)


def _split_frame(rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield slices of at most MAX_BATCH_RECORDS rows and about MAX_BATCH_BYTES."""
    if rows.height > 1 and (rows.height > MAX_BATCH_RECORDS or _estimate_bytes(rows) > MAX_BATCH_BYTES):
        yield from _split_frame(rows.head(rows.height // 2))
        yield from _split_frame(rows.slice(rows.height // 2))
    else:
        yield rows


def _estimate_bytes(rows: pl.DataFrame) -> int:
    """Return the size of `rows` as messages, each of which repeats the column names."""
    return int(rows.estimated_size()) + rows.height * sum(len(name) + 1 for name in rows.columns)
