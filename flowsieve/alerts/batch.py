"""A batch of `records.Alert` in columnar form."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from flowsieve.alerts.alert_template import AlertTemplate, get_template
from flowsieve.flows import NULL_INTEGER, FlowTable
from flowsieve.model import Assessment, Model

_VERDICTS = ("benign", "attack")
_ALL = slice(None)
_PART_ALERT_COUNT = 1024


class Column(NamedTuple):
    """A field of some alerts. None is omitted from the JSON."""

    values: Sequence[Any] | np.ndarray
    """Without `codes`, a value for each alert or one for all."""
    codes: np.ndarray | None = None
    """For each alert, an index into `values`."""

    def slice_alerts(self, indices: slice) -> "Column":
        if self.codes is not None:
            return Column(self.values, self.codes[indices])
        return Column(self.values[indices]) if len(self.values) > 1 else self


@dataclass(frozen=True)
class AlertBatch:
    """The alerts for some rows of a flow table.

    Attributes:
        flows: The table. Its context columns, such as `@src_ip`, are fields of the alerts.
        rows: For each alert, its row in `flows` and in the three arrays below.
        fields: The other scalar fields of `Alert`, in any order. `id` and `sensor` are required.
        input_names: The columns of `flows` that are the model's inputs.
        reason_indices: For each row and rank, the index in `input_names` of the input that the reason names.
        contributions: For each row and rank, the reason's contribution to the score.
        is_explained: For each row, whether it has reasons.
    """

    flows: FlowTable
    rows: np.ndarray
    fields: Mapping[str, Column]
    input_names: tuple[str, ...]
    reason_indices: np.ndarray
    contributions: np.ndarray
    is_explained: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def with_fields(self, **columns: Column) -> Self:
        """Return a copy in which `columns` replace fields or are added."""
        return replace(self, fields={**self.fields, **columns})

    def split_alerts(self, max_count: int = _PART_ALERT_COUNT) -> Iterator[Self]:
        """Yield the alerts in batches of at most `max_count`. The default's JSON fits in the CPU's cache."""
        for start in range(0, len(self), max_count):
            indices = slice(start, start + max_count)
            fields = {name: column.slice_alerts(indices) for name, column in self.fields.items()}
            yield replace(self, rows=self.rows[indices], fields=fields)

    def get_values(self, name: str, indices: np.ndarray | slice = _ALL) -> list[Any]:
        """Return the field `name` of the alerts at `indices`, or None where it is absent. A time is in microseconds."""
        flows, layout, column_name, rows = self.flows, self.flows.layout, f"@{name}", self.rows[indices]
        if name in self.fields:
            values, codes = self.fields[name]
            codes = (np.arange(len(self)) * (len(values) > 1) if codes is None else codes)[indices]
        elif column_name in layout.category_indices:
            values, codes = flows.categories, flows.codes[layout.category_indices[column_name]][rows]
        elif column_name in layout.integer_indices:
            integers = flows.integers[layout.integer_indices[column_name]][rows].tolist()
            return [None if value == NULL_INTEGER else value for value in integers]
        elif column_name in layout.text_indices:
            return [text.decode() or None for text in self._get_texts(column_name, rows)]
        else:
            return [None] * len(rows)
        return list(map(values.__getitem__, codes.tolist()))

    @cached_property
    def message_keys(self) -> list[bytes]:
        """Each alert's Kafka key: its source address, or else its sensor.

        This keeps one host's alerts and their revisions in order.
        """
        has_addresses = "@src_ip" in self.flows.layout.schema
        addresses = self._get_texts("@src_ip", self.rows) if has_addresses else [b""] * len(self)
        if all(addresses):
            return addresses
        sensors = self.get_values("sensor")
        return [address or sensor.encode() for address, sensor in zip(addresses, sensors, strict=True)]

    def encode_json(self) -> list[bytes]:
        """Return each alert in the native format, without a line terminator."""
        return self._get_template().encode_alerts(self)

    def encode_json_lines(self) -> memoryview:
        """Return the alerts in the native format, in one buffer, each terminated by a newline."""
        return self._get_template().encode_text(self)

    def _get_template(self) -> AlertTemplate:
        return get_template(self.flows.layout, tuple(self.fields), self.input_names, self.contributions.shape[1])

    def _get_texts(self, column_name: str, rows: np.ndarray) -> list[bytes]:
        text = self.flows.text.tobytes()
        starts, ends = self.flows.spans[self.flows.layout.text_indices[column_name]].T
        return [text[start:end] for start, end in zip(starts[rows].tolist(), ends[rows].tolist(), strict=True)]


def build_alert_batch(
    model: Model, flows: FlowTable, assessment: Assessment, rows: np.ndarray, origin_fields: Mapping[str, Column]
) -> AlertBatch:
    """Return the alerts for some of `flows`. Attacks and borderline flows have reasons.

    Args:
        model: The model that scored `flows`.
        flows: A reader's table.
        assessment: The result of `model.assess_flows(flows, explain=True)`.
        rows: The indices of the flows to report.
        origin_fields: For `rows`, the `Alert` fields that neither the flow nor the model determines. `id` and `sensor`
            are required; `replay`, `source_flows` and the fit verdict's fields are optional.
    """
    fields = {
        "revision": Column((0,)),
        "verdict": Column(_VERDICTS, assessment.is_attack[rows]),
        "category": Column(model.classes, assessment.class_indices[rows]),
        "score": Column(assessment.scores[rows]),
        "borderline": Column(assessment.is_borderline[rows]),
        "model": Column((model.id,)),
        "budget": Column((float(model.budget),)),
        **origin_fields,
    }
    is_explained = assessment.is_attack | assessment.is_borderline
    reasons = assessment.reason_input_indices, assessment.contributions
    return AlertBatch(flows, rows, fields, model.input_names, *reasons, is_explained)
