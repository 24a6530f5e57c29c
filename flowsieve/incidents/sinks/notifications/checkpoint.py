"""The notifications' part of a shard's checkpoint."""

from msgspec import Struct

from flowsieve.records import Incident

NOT_NOTIFIED = -1
"""The notified level of an incident about which no message has been delivered."""


class NotificationRecord(Struct, omit_defaults=True):
    """What has been delivered about one incident, and what is still queued.

    Attributes:
        update_time: When the incident was last reported, in seconds since 1970.
        notified_level: The highest severity level that every destination has received. It also applies to a
            destination that is added later, so that replacing a token repeats nothing.
        destination_levels: By destination key, the levels that are above `notified_level`.
        queued_report: The latest report, if a destination has yet to receive it.
        follow_up: The same for the incident's LLM summaries, whose levels are those of their `severity`.
    """

    incident_id: str
    update_time: float
    notified_level: int = NOT_NOTIFIED
    destination_levels: dict[str, int] = {}
    queued_report: Incident | None = None
    follow_up: "NotificationRecord | None" = None
