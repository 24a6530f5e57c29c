"""Building a finding from a series of lookups."""

import numpy as np

from flowsieve.behavior.addresses import ADDRESS_DTYPE, format_address
from flowsieve.behavior.findings import Assessment, build_timeline, create_finding, rank_values
from flowsieve.behavior.flow_rows import to_timestamp
from flowsieve.behavior.names import LookupKind, Series, match_queries
from flowsieve.behavior.samples import sample_lookups
from flowsieve.behavior.state.pairs import SLOT_SECONDS
from flowsieve.behavior.window import Window
from flowsieve.records import AddressFlows, Finding, FindingCategory


def select_dns_counts(series: Series) -> np.ndarray:
    """Return the rows of `series.counts` for its queries, or for its responses if the sensor logs only those."""
    is_query = match_queries(series.counts["kind"])
    return series.counts[is_query if is_query.any() else series.counts["kind"] == LookupKind.RESPONSE]


def is_inbound(window: Window, series: Series) -> bool:
    """Return whether `series` is an outside client's requests to home servers."""
    is_home = window.settings.home_networks.match_addresses
    return bool(not is_home(np.array([series.src], ADDRESS_DTYPE))[0] and is_home(series.counts["dst"]).all())


def build_lookup_finding(
    window: Window,
    category: FindingCategory,
    series: Series,
    counts: np.ndarray,
    assessment: Assessment,
    names: tuple[str, ...],
) -> Finding:
    """Return the finding about `counts`, which are rows of `series.counts`.

    It has no `dst_ip`: the server is usually a resolver, and an allow-list entry for that must not hide the domain.
    """
    source = format_address(series.src)
    rows, lookup_counts = rank_values(counts["dst"], counts["count"])
    return create_finding(
        window,
        category,
        source,
        assessment,
        src_ip=source,
        names=names,
        spoofable=True,
        first_seen=to_timestamp(counts["first_time"].min()),
        last_seen=to_timestamp(counts["last_time"].max()),
        flows=int(counts["count"].sum()),
        top_targets=tuple(
            AddressFlows(format_address(server), lookup_count)
            for server, lookup_count in zip(counts["dst"][rows].tolist(), lookup_counts, strict=True)
            if server
        ),
        timeline=build_timeline(counts["first_time"], counts["count"], SLOT_SECONDS),
        sample_flows=sample_lookups(series, assessment.sample_limit),
    )
