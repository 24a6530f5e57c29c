"""Alerts on their way to a shard. A location is built only on demand, since few alerts need theirs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, count, pairwise
from operator import attrgetter
from typing import Any, Self

from confluent_kafka import Message

from flowsieve.alerts import get_message_timestamp
from flowsieve.incidents.alert_columns import AlertColumns, create_row_selector
from flowsieve.incidents.alert_scanner import ScannedAlerts
from flowsieve.incidents.alert_summary import AlertLocation
from flowsieve.incidents.routing import LocatedAlert
from flowsieve.records import AlertView


@dataclass(frozen=True)
class AlertRun:
    """Alerts from one partition of `alerts`, in offset order.

    Attributes:
        alerts: The alerts and revisions.
        columns: Their columns.
        origins: For each alert, the message or the forwarded payload that held it.
        get_location: Returns the location of an origin's alert.
        get_text: Returns the complete record of an origin's alert.
    """

    alerts: Sequence[AlertView]
    columns: AlertColumns
    origins: Sequence[Any]
    get_location: Callable[[Any], AlertLocation]
    get_text: Callable[[Any], bytes | None]

    @classmethod
    def from_messages(cls, alerts: Sequence[AlertView], columns: AlertColumns, messages: list[Message]) -> Self:
        return cls(alerts, columns, messages, locate_message, Message.value)

    def locate_alert(self, index: int) -> AlertLocation:
        return self.get_location(self.origins[index])

    def select_alerts(self, is_selected: Sequence[bool]) -> Self:
        """Return the run of the alerts for which `is_selected` is True."""
        if all(is_selected):
            return self
        rows = list(compress(count(), is_selected))
        select_rows = create_row_selector(rows)
        alerts = self.alerts.take_rows(rows) if isinstance(self.alerts, ScannedAlerts) else select_rows(self.alerts)
        return replace(self, alerts=alerts, columns=self.columns.take_rows(rows), origins=select_rows(self.origins))


def locate_message(message: Message) -> AlertLocation:
    return AlertLocation(message.partition() or 0, message.offset() or 0, get_message_timestamp(message))


def split_located_alerts(payloads: list[LocatedAlert]) -> Iterator[AlertRun]:
    """Yield the forwarded `payloads` as runs. They can come from several partitions, and repeat after a crash."""
    if not payloads:
        return
    boundaries = [
        index
        for index, (previous, current) in enumerate(pairwise(payload.location for payload in payloads), 1)
        if current.partition != previous.partition or current.offset < previous.offset
    ]
    for start, stop in pairwise([0, *boundaries, len(payloads)]):
        origins = payloads[start:stop]
        alerts = [payload.alert for payload in origins]
        yield AlertRun(alerts, AlertColumns.from_alerts(alerts), origins, attrgetter("location"), attrgetter("text"))
