"""The fields that aggregation retains of a batch of alerts, by column."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import count
from operator import attrgetter, iadd, itemgetter
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec import Struct

from flowsieve.alerts import (
    MILLION,
    RECOVERED_SUFFIX,
    FitVerdict,
    compute_expected_alerts,
    compute_false_alarm_rate,
    compute_scope,
    compute_timestamps,
    select_verdict_alerts,
)
from flowsieve.incidents.alert_summary import AlertSummary, IncidentKey
from flowsieve.incidents.caches import Memo
from flowsieve.records import AlertView, Reason

_MAX_SOURCE_FLOWS = 2**32

# The rows of `AlertColumns.numbers`, which are as the fields of `AlertSummary`.
TIMESTAMP, ARRIVAL_INDEX, SCORE, FLOW_COUNT, EXPECTED_ALERTS = range(5)

CONTEXT_FIELDS = (
    *("revision", "verdict", "borderline", "sensor", "category"),
    *("replay", "model", "budget", "model_misfit"),
)
"""The fields of an alert that make its `AlertContext`."""

RowSelector = Callable[[Sequence[Any]], Sequence[Any]]
"""Returns some elements of a column."""


class AlertContext(Struct, eq=False, gc=False):
    """The fields that have few distinct combinations of values, so that many alerts share one instance."""

    revision: int
    is_attack: bool
    is_borderline: bool
    sensor: str
    category: str
    replay: bool
    model: str | None
    budget: float | None
    has_fit_verdict: bool
    false_alarm_rate: float
    scope: str


class AlertColumns(NamedTuple):
    """One row per alert. The columns are as the fields of `AlertSummary`."""

    ids: Sequence[str]
    sources: Sequence[str | None]
    targets: Sequence[str | None]
    contexts: Sequence[AlertContext]
    ports: Sequence[str | None]
    reason_features: Sequence[tuple[str, ...]]
    numbers: np.ndarray
    """The numeric columns as one int64 matrix, so that one NumPy call serves all. `numbers[SCORE]` is the scores."""

    @classmethod
    def from_alerts(cls, alerts: Sequence[AlertView]) -> Self:
        """Return the columns of `alerts`. The arrival indexes are 0 until `assign_arrival_indexes`."""
        contexts = list(map(intern_context, map(_get_context_fields, alerts)))
        scores = [alert.score for alert in alerts]
        numbers = pack_numbers(contexts, compute_timestamps(alerts), scores, [alert.source_flows for alert in alerts])
        return cls(
            [alert.id for alert in alerts],
            [alert.src_ip for alert in alerts],
            [alert.dst_ip for alert in alerts],
            contexts,
            [_PORTS[alert.dst_port, alert.proto] for alert in alerts],
            [_FEATURES_BY_REASONS[alert.reasons] for alert in alerts],
            numbers,
        )

    @classmethod
    def concatenate(cls, batches: Iterable[Self]) -> Self:
        """Return the rows of all `batches`, of which there must be at least one."""
        *columns, numbers = zip(*batches, strict=True)
        return cls._make([*(reduce(iadd, parts, []) for parts in columns), np.concatenate(numbers, axis=1)])

    @property
    def row_count(self) -> int:
        return len(self.ids)

    @property
    def timestamps(self) -> np.ndarray:
        """A view of `numbers`. An alert without a valid time has NO_TIMESTAMP."""
        return self.numbers[TIMESTAMP]

    @property
    def arrival_indexes(self) -> np.ndarray:
        """A view of `numbers`."""
        return self.numbers[ARRIVAL_INDEX]

    def assign_arrival_indexes(self, first_index: int) -> None:
        """Number the rows consecutively from `first_index`."""
        self.numbers[ARRIVAL_INDEX] = np.arange(first_index, first_index + self.row_count)

    def slice_rows(self, start: int, stop: int) -> Self:
        if start == 0 and stop >= self.row_count:
            return self
        return type(self)._make([*(column[start:stop] for column in self[:-1]), self.numbers[:, start:stop]])

    def take_rows(self, indexes: np.ndarray | list[int]) -> Self:
        """Return the rows at `indexes`, in that order."""
        indexes = np.asarray(indexes, np.intp)
        if len(indexes) and (indexes[1:] - indexes[:-1] == 1).all():  # the input is often sorted already
            return self.slice_rows(int(indexes[0]), int(indexes[-1]) + 1)
        select_rows = create_row_selector(indexes.tolist())
        return type(self)._make([*map(select_rows, self[:-1]), self.numbers.take(indexes, axis=1)])

    def factorize_keys(self) -> tuple[list[int], list[IncidentKey]]:
        """Return `(codes, unique_keys)`, where `unique_keys[codes[i]]` is the key of row `i`."""
        pair_codes, pairs = _factorize_values(zip(self.contexts, self.sources, strict=True))
        key_codes, unique_keys = _factorize_values(_list_keys(pairs))
        if len(unique_keys) == len(pairs):
            return pair_codes, unique_keys
        return list(create_row_selector(pair_codes)(key_codes)), unique_keys

    def list_keys(self) -> list[IncidentKey]:
        """Return the key of each row."""
        return _list_keys(zip(self.contexts, self.sources, strict=True))

    def build_summaries(self, keys: Sequence[IncidentKey]) -> list[AlertSummary]:
        """Return a summary for each row, with the key at the same index of `keys`."""
        rows = zip(*self[:-1], keys, *self.numbers.tolist(), strict=True)
        return [
            AlertSummary(
                alert_id,
                context.revision,
                context.is_attack,
                context.is_borderline,
                key,
                source,
                time,
                index,
                target,
                port,
                features,
                score,
                flows,
                expected,
                context.scope,
            )
            for alert_id, source, target, context, port, features, key, time, index, score, flows, expected in rows
        ]

    def select_verdict_candidates(self, alerts: Sequence[AlertView]) -> list[AlertView]:
        """Return the few of `alerts`, which are those of these columns, that `select_verdict_alerts` can return."""
        unseen_contexts = {context for context in set(self.contexts) if context.has_fit_verdict}
        if not unseen_contexts:
            return []
        latest_rows = []
        for row in reversed(self.timestamps.argsort(kind="stable").tolist()):
            if self.contexts[row] in unseen_contexts:
                latest_rows.append(row)
                unseen_contexts.remove(self.contexts[row])
                if not unseen_contexts:
                    break
        return [alerts[row] for row in reversed(latest_rows)]

    def list_fit_verdicts(self, alerts: Sequence[AlertView]) -> list[FitVerdict]:
        """Return the latest of each fit verdict in `alerts`, which are those of these columns, in time order."""
        return list(map(FitVerdict.from_alert, select_verdict_alerts(self.select_verdict_candidates(alerts))))

    def find_latest_contexts(self) -> dict[tuple[str, bool], AlertContext]:
        """Return, by `(sensor, replay)`, the context of the last row that is not a revision."""
        contexts = reversed(dict.fromkeys(reversed(self.contexts)))  # in the order of their last rows
        return {(context.sensor, context.replay): context for context in contexts if not context.revision}


def pack_numbers(
    contexts: list[AlertContext], timestamps: np.ndarray, scores: list[float], source_flows: list[int | None]
) -> np.ndarray:
    """Return `AlertColumns.numbers` for alerts with these values."""
    false_alarm_rates = np.frombuffer(array("d", [context.false_alarm_rate for context in contexts]))
    flow_counts = np.frombuffer(array("q", [flow_count or 1 for flow_count in source_flows]), np.int64)
    numbers = np.zeros((EXPECTED_ALERTS + 1, len(contexts)), np.int64)
    numbers[TIMESTAMP] = timestamps
    numbers[SCORE] = np.rint(np.frombuffer(array("d", scores)) * MILLION)
    numbers[FLOW_COUNT] = flow_counts = np.minimum(flow_counts, _MAX_SOURCE_FLOWS)
    numbers[EXPECTED_ALERTS] = compute_expected_alerts(flow_counts, false_alarm_rates)
    return numbers


def create_row_selector(rows: Sequence[int]) -> RowSelector:
    """Return a function that takes the elements at the non-negative indexes `rows` from a column."""
    if len(rows) > 1:
        return itemgetter(*rows)
    return itemgetter(slice(rows[0], rows[0] + 1) if rows else slice(0))


def _factorize_values(values: Iterable[Any]) -> tuple[list[int], list[Any]]:
    """Return `(codes, unique_values)`, with the values in the order of their first occurrence."""
    codes_by_value: dict[Any, int] = defaultdict(count().__next__)
    return list(map(codes_by_value.__getitem__, values)), list(codes_by_value)


def _list_keys(pairs: Iterable[tuple[AlertContext, str | None]]) -> list[IncidentKey]:
    """Return the key for each `(context, source)`."""
    return [
        _INCIDENT_KEYS[context.sensor, source, context.category, context.replay, False] for context, source in pairs
    ]


def _create_context(fields: tuple[Any, ...]) -> AlertContext:
    revision, verdict, is_borderline, sensor, category, replay, model, budget, model_misfit = fields
    is_replay = replay is True
    return AlertContext(
        revision=revision,
        is_attack=verdict == "attack",
        is_borderline=is_borderline,
        sensor=sensor,
        category=category,
        replay=is_replay,
        model=model,
        budget=budget,
        has_fit_verdict=model_misfit is not None,
        false_alarm_rate=compute_false_alarm_rate(budget),
        scope=compute_scope(model, budget, sensor, is_replay) + (RECOVERED_SUFFIX if model_misfit is False else ""),
    )


def _list_features(reasons: tuple[Reason, ...]) -> tuple[str, ...]:
    return tuple(reason.feature for reason in reasons)


def format_port(fields: tuple[int | None, str | None]) -> str | None:
    """Return PORT/PROTOCOL, or None without a port and for ICMP, whose port fields do not identify a service."""
    port, protocol = fields
    return None if port is None or "icmp" in (protocol or "") else f"{port}/{protocol or ''}"


_get_context_fields = attrgetter(*CONTEXT_FIELDS)

# These also make the rows with equal values share one object, which saves memory.
intern_context = Memo(_create_context).__getitem__
"""Returns the context for the values of CONTEXT_FIELDS."""
_PORTS = Memo(format_port)
_FEATURES_BY_REASONS = Memo(_list_features)
_INCIDENT_KEYS = Memo(IncidentKey._make)
