"""The keys by which findings are grouped into incidents."""

from typing import Literal, NamedTuple

from flowsieve.records import FLOOD_CATEGORY, Finding


class FindingKey(NamedTuple):
    """Checkpoints store it as an array, so the order of the fields is part of the stored format."""

    sensor: str
    replay: bool
    category: str
    host: str | None
    grouping: Literal["host", "background", "overflow"]
    """`overflow` is the shared key of the hosts that arrived while the incident limit was reached."""


def get_host(finding: Finding) -> str | None:
    """Return the address by which `finding` is grouped unless it is background."""
    return finding.dst_ip if finding.category == FLOOD_CATEGORY else finding.src_ip


def build_finding_key(finding: Finding) -> FindingKey:
    """Return the key of the incident to which this revision of `finding` belongs."""
    host_key, background_key, _ = build_possible_keys(finding)
    return background_key if finding.background else host_key


def build_possible_keys(finding: Finding) -> tuple[FindingKey, FindingKey, FindingKey]:
    """Return the host, background and overflow keys. Another revision of `finding` may be under any of them."""
    prefix = finding.sensor, finding.replay, finding.category
    return (
        FindingKey(*prefix, get_host(finding), "host"),
        FindingKey(*prefix, None, "background"),
        FindingKey(*prefix, None, "overflow"),
    )
