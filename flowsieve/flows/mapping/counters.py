"""Counters that an exporter did not send. A collector prints them as 0, which must not be read as an empty flow."""

import math
from functools import reduce

from flowsieve.flows.expressions import FALSE, Number, where
from flowsieve.flows.mapping.column_mapper import ColumnMapper
from flowsieve.flows.mapping.fields import Fields
from flowsieve.flows.mapping.formats import TRAFFIC_FIELDS
from flowsieve.flows.mapping.presence import find_records_without_event

_DENIAL_COUNTERS = {"src_packets": 1, "src_bytes": math.nan, "dst_packets": 0, "dst_bytes": 0, "duration": 0}
_NO_COUNTERS_DETAIL = (
    "every packet and byte counter is 0 or missing, so the collector did not read the exporter's counters; "
    "export octetDeltaCount and packetDeltaCount, or map the exporter's own fields (see docs/netflow.md)"
)


def check_counters(mapper: ColumnMapper, fields: Fields) -> None:
    """Drop the records without counters from `mapper`, and replace the placeholders among the counters of `fields`.

    Such a record is skipped if it is an event that never has counters, and otherwise rejected. A denied connection is
    kept as one unanswered packet of unknown size. Packets without bytes, or bytes without packets, leave the other
    missing. `fields` must have been read with TRAFFIC_FIELDS.
    """
    flow_format = mapper.format
    if not flow_format.has_zero_placeholders:
        return
    counters = {name: fields.get_numbers(name) for name in TRAFFIC_FIELDS}
    is_empty = ~reduce(Number.__or__, (values > 0 for values in counters.values()))
    is_denied = is_empty & mapper.match_records(flow_format.denial_patterns)
    mapper.skip_records(is_empty & ~is_denied & mapper.match_records(flow_format.empty_skip_patterns))
    # Without a 0 or an event, the counters are simply missing, which matters only to a model that needs them.
    is_missing = counters["src_packets"].is_null() & counters["src_bytes"].is_null()
    is_missing &= find_records_without_event(mapper)
    mapper.reject_records(is_empty & ~is_denied & ~is_missing, "no_counters", _NO_COUNTERS_DETAIL)

    for side in ("src", "dst"):
        for name, other_name in ((f"{side}_packets", f"{side}_bytes"), (f"{side}_bytes", f"{side}_packets")):
            if name in fields:
                fields.numbers[name] = counters[name].drop_where((counters[other_name] > 0) & counters[name].equals(0))
    if is_denied is not FALSE:
        for name, value in _DENIAL_COUNTERS.items():
            fields.numbers[name] = where(is_denied, value, fields.get_numbers(name))
