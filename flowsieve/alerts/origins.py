"""Each flow's sensor, replay flag and label, from its message's header and its own columns."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from flowsieve.alerts.batch import Column
from flowsieve.flows import ATTACK, LABEL, NULL_INTEGER, FlowTable
from flowsieve.kafka import FlowMetadata


class FlowOrigins(NamedTuple):
    """The dictionary-encoded metadata of the flows of a table. Every value has a sensor."""

    values: list[FlowMetadata]
    codes: np.ndarray
    """For each flow, an index into `values`."""

    @classmethod
    def resolve(cls, flows: FlowTable, headers: Sequence[FlowMetadata], codes: np.ndarray, default_sensor: str) -> Self:
        """Return the origins of `flows`. A sensor or label in the flow itself overrides the one in its header.

        Args:
            flows: A reader's table.
            headers: The metadata that came with the flows.
            codes: For each flow, an index into `headers`.
            default_sensor: The sensor of a flow for which neither names one.
        """
        schema = flows.layout.schema
        if "@sensor" in schema or ATTACK in schema:
            headers, codes = _apply_overrides(flows, headers, codes)
        return cls([value if value.sensor else FlowMetadata(default_sensor, *value[1:]) for value in headers], codes)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the origins of the flows of all `parts`, in order, with distinct values."""
        code_by_value: dict[FlowMetadata, int] = {}
        codes = [
            np.array([code_by_value.setdefault(value, len(code_by_value)) for value in part.values])[part.codes]
            for part in parts
        ]
        return cls(list(code_by_value), np.concatenate(codes))

    def build_alert_fields(self, rows: np.ndarray) -> dict[str, Column]:
        """Return the fields `sensor` and `replay` of the flows at `rows`."""
        sensors, replay_flags, _, _ = zip(*self.values, strict=True)
        codes = self.codes[rows]
        return {"sensor": Column(sensors, codes), "replay": Column(replay_flags, codes)}


def _apply_overrides(
    flows: FlowTable, headers: Sequence[FlowMetadata], header_codes: np.ndarray
) -> tuple[list[FlowMetadata], np.ndarray]:
    """Return `(values, codes)` in which the sensors and labels of `flows` replace those of their `headers`."""
    layout, categories = flows.layout, flows.categories
    sensor_codes = flows.codes[layout.category_indices["@sensor"]].tolist()
    label_codes, attack_flags = [0] * flows.row_count, [NULL_INTEGER] * flows.row_count
    if ATTACK in layout.schema:
        label_codes = flows.codes[layout.category_indices[LABEL]].tolist()
        attack_flags = flows.integers[layout.integer_indices[ATTACK]].tolist()
    code_by_key: dict[tuple[int, int, int, int], int] = {}
    columns = header_codes.tolist(), sensor_codes, attack_flags, label_codes
    if flows.row_count and all(column.count(column[0]) == len(column) for column in columns):  # one sensor, no labels
        code_by_key[next(zip(*columns, strict=True))] = 0
        codes = np.zeros(flows.row_count, np.int64)
    else:
        keys = zip(*columns, strict=True)
        codes = np.array([code_by_key.setdefault(key, len(code_by_key)) for key in keys], np.int64)
    values = []
    for header_code, sensor_code, attack_flag, label_code in code_by_key:
        sensor, replay, is_attack, label = headers[header_code]
        is_attack = is_attack if attack_flag == NULL_INTEGER else bool(attack_flag)
        values.append(
            FlowMetadata(categories[sensor_code] or sensor, replay, is_attack, categories[label_code] or label)
        )
    return values, codes
