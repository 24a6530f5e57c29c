"""The fields of an alert that aggregation retains.

Checkpoints store these types as arrays, so the order of their fields is part of the stored format.
"""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

UNKNOWN_SCOPE = ""
"""The scope of the alerts in a version 1 checkpoint."""


class IncidentKey(NamedTuple):
    """The grouping key. It includes the sensor because two sensors may see different hosts at one private address."""

    sensor: str
    source: str | None
    category: str
    replay: bool
    is_overflow: bool = False
    """Whether this is the shared key of the sources that arrived while the incident limit was reached."""


class Note(NamedTuple):
    """The LLM's explanation of one alert, and its verdict."""

    text: str
    verdict: str | None


class AlertLocation(Struct, array_like=True, gc=False):
    """The position of an alert in the `alerts` topic."""

    partition: int
    offset: int
    timestamp: int
    """The Kafka message's timestamp, in microseconds since 1970."""


class AlertSummary(Struct, array_like=True, gc=False):
    """An alert's contribution to its incident, which a withdrawal subtracts again.

    `score` and `expected_alerts` are in millionths, because integer sums do not depend on the order of their terms.
    """

    id: str
    revision: int
    is_attack: bool
    is_borderline: bool
    key: IncidentKey
    source: str | None
    timestamp: int
    """The event time, in microseconds since 1970."""
    arrival_index: int
    """The alert's index in the order of arrival at its aggregator. It is not a Kafka offset."""
    target: str | None
    port: str | None
    """The destination port, as PORT/PROTOCOL."""
    reason_features: tuple[str, ...]
    score: int
    flow_count: int
    expected_alerts: int
    scope: str = UNKNOWN_SCOPE
    """The scope of the fit verdicts that apply to the alert."""


AlertLocator = Callable[[int], AlertLocation]
"""Returns the location of the alert at an index of a batch. The batch is from one partition, in offset order."""
