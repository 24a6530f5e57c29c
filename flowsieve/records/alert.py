"""The alert record and the borderline message. docs/alerts.md describes the fields."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Raw, Struct

from flowsieve.records.context import SourceContext
from flowsieve.records.fields import DEFAULT_SENSOR, MAX_TEXT_LENGTH, Port, Probability, Text, Verdict
from flowsieve.records.timestamps import MAX_EPOCH_SECONDS
from flowsieve.records.views import derive_view

Revision = Annotated[int, Meta(ge=0, le=2**30)]
"""The bound leaves room to increment a revision in a 32-bit column."""
FlowCount = Annotated[int, Meta(ge=1, le=2**62)]
HostCount = Annotated[int, Meta(ge=0, le=2**31)]
EpochSeconds = Annotated[float, Meta(ge=0, le=MAX_EPOCH_SECONDS)]
FeatureValue = float | str | None

_REASON_LIMIT = Meta(max_length=100)


class Reason(Struct, kw_only=True, gc=False):
    """A model input that raised the score."""

    feature: Text
    value: FeatureValue
    contribution: float


def convert_alert_time(time: datetime | float | None, fallback: int) -> int:
    """Return an alert's `time` in microseconds since the epoch, or `fallback` if it is absent or out of range.

    A time without a zone is UTC. The epoch itself gives 1, because checkpoints and stores use 0 for no time.
    """
    if isinstance(time, datetime):
        time = (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
    return max(round(time * 1e6), 1) if time is not None and 0 <= time < MAX_EPOCH_SECONDS else fallback


class _AlertMethods(Struct, gc=False):
    """The methods that `Alert` and `AlertView` share."""

    def get_timestamp(self, fallback: int) -> int:
        """Return `convert_alert_time` of `time`."""
        return convert_alert_time(self.time, fallback)  # type: ignore[attr-defined]


class Alert(_AlertMethods, kw_only=True):
    """The verdict on one flow.

    `alerts.AlertBatch` writes the fields in this order and omits those that are None. The defaults apply when a
    record that lacks a field is decoded.
    """

    id: Text
    revision: Revision = 0
    verdict: Verdict
    category: Text
    score: Probability
    borderline: bool = False
    model: Text | None = None
    budget: Probability | None = None
    sensor: Text = DEFAULT_SENSOR
    replay: bool | None = False
    source_flows: FlowCount | None = None
    model_misfit: bool | None = None
    hosts_over_budget: HostCount | None = None
    hosts_assessed: HostCount | None = None
    flow_id: str | None = None
    time: datetime | EpochSeconds | None = None
    src_ip: Text | None = None
    src_port: Port | None = None
    dst_ip: Text | None = None
    dst_port: Port | None = None
    proto: Text | None = None
    community_id: str | None = None
    decided_by: str | None = None
    suppressed: bool | None = None
    reasons: Annotated[tuple[Reason, ...], _REASON_LIMIT] = ()
    flow: dict[str, FeatureValue] | None = None


class BorderlineMessage(Alert, kw_only=True):
    """A message of the `borderline` topic: an alert, plus what the router needs to judge its flow.

    A redeclared field keeps its position. The router checks `model` against its own, and copies `sensor` and `replay`
    to the judgment only if the message has them.
    """

    id: Annotated[str, Meta(min_length=1, max_length=MAX_TEXT_LENGTH)]
    model: str
    sensor: str | None = None  # type: ignore[assignment]
    replay: bool | None = None
    threshold: Probability
    context: SourceContext | None = None
    record: Raw = Raw(b"null")
    """The JSON of the complete flow, without its label."""


ALERT_FIELDS: tuple[str, ...] = Alert.__struct_fields__
"""The field names, in the order in which they are written."""

if TYPE_CHECKING:
    AlertView = Alert
    BorderlineView = BorderlineMessage
else:
    _UNUSED_BY_INCIDENTS = ("flow_id", "src_port", "community_id", "decided_by", "suppressed", "flow")
    ReasonView = derive_view("ReasonView", Reason, ["feature"], frozen=True)
    AlertView = derive_view(
        "AlertView",
        Alert,
        [name for name in ALERT_FIELDS if name not in _UNUSED_BY_INCIDENTS],
        overrides={"reasons": (Annotated[tuple[ReasonView, ...], _REASON_LIMIT], ())},
        base=_AlertMethods,
    )
    """The fields of `Alert` that incident aggregation and lookups use."""

    BorderlineView = derive_view(
        "BorderlineView",
        BorderlineMessage,
        [
            *("id", "revision", "verdict", "score", "threshold", "model"),
            *("sensor", "replay", "source_flows", "time", "context", "record"),
        ],
    )
    """The fields of `BorderlineMessage` that the router uses."""
