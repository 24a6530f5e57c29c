"""Converting records once for both the behavior detectors and a model."""

from dataclasses import replace

import polars as pl

from flowsieve.features import select_activity
from flowsieve.flows import RECORD, ColumnSelection, FlowBatch, ReadOptions
from flowsieve.flows.mapping import RawRecordBatch, convert_records


class FlowConverter:
    """Converts raw records to flows that have the activity columns and the columns of `model_selection`.

    A record that only the model rejects is both a row of the batch and one of its rejections, so that it still
    reaches the behavior detectors. `split_batch` separates the two views. Labels are not read.

    Attributes:
        selection: What a reader must be given with `convert_batch`. It requires no column.
    """

    def __init__(self, options: ReadOptions, model_selection: ColumnSelection | None = None) -> None:
        self.options = options
        self.selection = select_activity()
        self._combined_selection = select_activity(model_selection) if model_selection else None

    def convert_batch(self, raw_batch: RawRecordBatch, _label_columns: list[str]) -> FlowBatch:
        """Return the flows of `raw_batch`. This is a reader's `Converter`."""
        batch = convert_records(raw_batch, self._combined_selection or self.selection, (), self.options)
        if not (self._combined_selection and batch.rejections):
            return batch
        complete_batch = convert_records(raw_batch, self.selection, (), self.options)
        model_columns = batch.frame.select(RECORD, pl.exclude(complete_batch.frame.columns))
        frame = complete_batch.frame.join(model_columns, on=RECORD, how="left", maintain_order="left")
        return replace(complete_batch, frame=frame, rejections=batch.rejections)


def split_batch(batch: FlowBatch) -> tuple[FlowBatch, FlowBatch]:
    """Return the two views of a `FlowConverter`'s batch.

    The first has every flow, and the rejections of unreadable records. The second has only the flows that the model
    can score, and the rejections of the other flows.
    """
    if not batch.rejections:
        return batch, FlowBatch(batch.frame, [], batch.source)
    is_unscorable = batch.frame[RECORD].is_in([rejection.record for rejection in batch.rejections])
    unscorable_records = set(batch.frame[RECORD].filter(is_unscorable))
    read_rejections = [rejection for rejection in batch.rejections if rejection.record not in unscorable_records]
    model_rejections = [rejection for rejection in batch.rejections if rejection.record in unscorable_records]
    scorable_flows = batch.frame.filter(~is_unscorable)
    return replace(batch, rejections=read_rejections), FlowBatch(scorable_flows, model_rejections, batch.source)
