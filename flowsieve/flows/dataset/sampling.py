"""A random sample of a stream of flows, in memory that does not grow with the stream."""

from collections.abc import Callable

import numpy as np
import polars as pl

from flowsieve.flows.schema import LABEL, MAX_BATCH_RECORDS, MAX_CATEGORIES

RowLimit = Callable[[int, int], int]
"""Returns the sample size for a column count and a class count. It must not increase with either."""

_KEY = "@sample_key"
_KEY_STREAM = int.from_bytes(b"sample")
_MIN_CLASS_SIZE_DIVISOR = 100
"""No class is reduced below the sample size divided by this, or by the class count if that is larger."""
_MAX_GROWTH = 1.1
"""The buffer is reduced to the sample whenever it has grown by this factor."""


class FlowSampler:
    """Keeps a uniform sample of the rows that it is given, in their order, and more rows of each rare class.

    Each row gets a random key. The sample has the rows with the lowest keys overall, and those with the lowest keys of
    each LABEL. So it depends on the sequence of rows, and not on how they are divided into frames.

    Args:
        get_row_limit: Gives the number of rows with the lowest keys overall. None keeps every row.
        seed: Determines the keys.

    Attributes:
        row_count: The number of rows that have been added.
    """

    def __init__(self, get_row_limit: RowLimit | None, seed: int = 0) -> None:
        self.row_count = 0
        self._get_row_limit = get_row_limit
        # Data that was generated or split with `default_rng(seed)` would correlate with keys from that same stream.
        self._rng = np.random.default_rng([seed, _KEY_STREAM])
        self._frames: list[pl.DataFrame] = []
        self._column_names: set[str] = set()
        self._labels: set[str] = set()
        self._buffered_count = 0
        self._sample_count = 0  # the result of the latest reduction
        self._max_key = 1.0
        self._max_keys_by_label: dict[str, float] = {}

    def add_rows(self, frame: pl.DataFrame) -> None:
        """Add the next rows of the stream. If the first `frame` has LABEL, all must have it, without nulls."""
        self.row_count += frame.height
        if self._get_row_limit is None:
            self._frames.append(frame)
            return
        self._column_names.update(frame.columns)
        if LABEL in frame.columns and len(self._labels) <= MAX_CATEGORIES:
            self._labels.update(frame[LABEL].unique())
        self._frames.append(self._select_rows(frame.with_columns(pl.Series(_KEY, self._rng.random(frame.height)))))
        self._buffered_count += self._frames[-1].height
        row_limit = self._get_row_limit(len(self._column_names), len(self._labels))
        if self._buffered_count > _MAX_GROWTH * max(row_limit, self._sample_count):
            self._reduce_buffer(row_limit)
        elif self._max_key < 1:
            self._merge_last_frames()

    def pop_frames(self) -> list[pl.DataFrame]:
        """End the stream, and return the sample as consecutive frames."""
        if self._get_row_limit and self._frames:
            self._reduce_buffer(self._get_row_limit(len(self._column_names), len(self._labels)))
        frames, self._frames = self._frames, []
        return [frame.drop(_KEY, strict=False) for frame in frames]

    def _reduce_buffer(self, row_limit: int) -> None:
        """Lower the maximum keys to those of a sample of `row_limit` rows, and drop the rows above them."""
        if self._buffered_count <= row_limit:
            return
        keys = pl.concat(frame.select(pl.selectors.by_name(_KEY, LABEL, require_all=False)) for frame in self._frames)
        self._max_key = float(np.partition(keys[_KEY].to_numpy(), row_limit - 1)[row_limit - 1])
        self._max_keys_by_label = {}
        if self._is_stratified:
            min_class_size = max(row_limit // max(_MIN_CLASS_SIZE_DIVISOR, len(self._labels)), 1)
            class_keys = keys.group_by(LABEL).agg(pl.col(_KEY).bottom_k(min_class_size).max(), pl.len())
            self._max_keys_by_label = {
                label: max(key, self._max_key) for label, key, count in class_keys.rows() if count >= min_class_size
            }
        frames, self._frames = self._frames[::-1], []
        while frames:  # one at a time, so that no second copy of the buffer exists
            self._frames.append(self._select_rows(frames.pop()))
            self._merge_last_frames()
        self._buffered_count = self._sample_count = sum(frame.height for frame in self._frames)

    @property
    def _is_stratified(self) -> bool:
        return 0 < len(self._labels) <= MAX_CATEGORIES

    def _select_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        if self._max_key == 1:
            return frame
        max_key = pl.lit(self._max_key)
        if self._is_stratified:
            max_key = pl.col(LABEL).replace_strict(self._max_keys_by_label, default=1.0, return_dtype=pl.Float64)
        # A filtered string column keeps the buffers of all its former rows, and a concatenation has its own.
        return frame.filter(pl.col(_KEY) <= max_key).with_columns(pl.col(pl.String) + "")

    def _merge_last_frames(self) -> None:
        """Merge the last two frames if they are small, so that the number of frames stays bounded too."""
        if len(self._frames) > 1:
            first, second = self._frames[-2:]
            if first.schema == second.schema and first.height + second.height <= MAX_BATCH_RECORDS:
                self._frames[-2:] = [pl.concat([first, second], rechunk=True)]
