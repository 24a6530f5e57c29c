"""The inputs of the Kafka benchmarks: JSON records, and a bundle that scores them.

A record's own id is replaced with its index, so that an alert of any consumer identifies its record. A sensor's log is
repeated to length, and its times are rewritten to a constant rate, as on a live link.
"""

import gzip
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import orjson
import polars as pl
from reference import ensure_reference_bundle, get_data_path, sample_test_flows
from score_files import ensure_portable_bundle

_SURICATA_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S.%f+0000"


class Workload(NamedTuple):
    title: str
    ensure_bundle: Callable[[], Path]
    generate_records: Callable[[range, float], list[bytes]]
    """Takes the records' indexes, and the records per second of event time."""


def generate_unsw_records(indexes: range, _rate: float) -> list[bytes]:
    flows = sample_test_flows(len(indexes)).drop("attack_cat", "label").with_columns(id=pl.Series(indexes))
    return flows.write_ndjson().encode().splitlines()


def generate_zeek_records(indexes: range, rate: float) -> list[bytes]:
    log = gzip.decompress(get_data_path("captures/ctu-rpi-ssh-infected/conn.log.gz").read_bytes())
    return [
        orjson.dumps(record | {"ts": round(event_time, 6), "uid": f"{index:018}"})
        for index, event_time, record in _repeat_records(log, indexes, rate)
    ]


def generate_suricata_records(indexes: range, rate: float) -> list[bytes]:
    """Return EVE events, of which 70% are flows. The others are mostly alerts and DNS transactions."""
    lines = []
    log = get_data_path("sensors/suricata-eve.json").read_bytes()
    for index, event_time, record in _repeat_records(log, indexes, rate):
        end = datetime.fromtimestamp(event_time, UTC)
        fields = {"timestamp": f"{end:{_SURICATA_TIME_FORMAT}}", "flow_id": index}
        if record["event_type"] == "flow":
            flow = record["flow"]
            start = end - (datetime.fromisoformat(flow["end"]) - datetime.fromisoformat(flow["start"]))
            fields["flow"] = flow | {"start": f"{start:{_SURICATA_TIME_FORMAT}}", "end": fields["timestamp"]}
        lines.append(orjson.dumps(record | fields))
    return lines


def _repeat_records(log: bytes, indexes: range, rate: float) -> Iterator[tuple[int, float, dict]]:
    """Yield `(index, event_time, record)` for each of `indexes`. The event times start now."""
    records = list(map(orjson.loads, log.splitlines()))
    start_time = time.time()
    for index, record in zip(indexes, islice(cycle(records), indexes.start, None), strict=False):
        yield index, start_time + (index - indexes.start) / rate, record


WORKLOADS = {
    "unsw": Workload("UNSW-NB15", ensure_reference_bundle, generate_unsw_records),
    "zeek": Workload("Zeek JSON", ensure_portable_bundle, generate_zeek_records),
    "suricata": Workload("Suricata EVE", ensure_portable_bundle, generate_suricata_records),
}
