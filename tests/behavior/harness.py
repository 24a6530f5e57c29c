"""Running the behavior detectors on simulated traffic or on files, and comparing their findings with an expectation."""

import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from flowsieve.alerts import parse_home_networks
from flowsieve.behavior import BehaviorEngine, BehaviorSettings, IndicatorList
from flowsieve.features import select_activity
from flowsieve.flows import NAME_SCHEMA, RECORD, FlowBatch
from flowsieve.flows.sources import read_batches, read_frame
from flowsieve.incidents import AggregationLimits, AggregationStatistics, aggregate_records
from flowsieve.records import SEVERITIES, Finding, encode_record
from tests.behavior.captures import REPORTED_SEVERITIES, Capture
from tests.behavior.scenarios import HOME_NETWORKS, Expected, Traffic
from tests.behavior.scenarios_formats import build_conn_frame

LOG_TIME = "log_time"
"""The extra column of a `SensorLog`: when the sensor writes the record, in seconds since the epoch."""


@dataclass(frozen=True)
class SensorLog:
    """Flows and name records as the readers return them, each with LOG_TIME."""

    flows: pl.DataFrame
    names: pl.DataFrame

    def create_batch(self, condition: pl.Expr | bool = True) -> FlowBatch:
        """Return the records that meet `condition`."""
        flows, names = (frame.filter(condition).drop(LOG_TIME) for frame in (self.flows, self.names))
        return FlowBatch(flows, [], names=names if names.height else None)

    def split_by_time(self, boundaries: Iterable[float]) -> Iterator[FlowBatch]:
        """Yield the records logged up to each of the ascending `boundaries`, and then the remaining ones."""
        for start, end in itertools.pairwise([-float("inf"), *boundaries, float("inf")]):
            yield self.create_batch(pl.col(LOG_TIME).is_between(start, end, closed="right"))

    def split_evenly(self, batch_count: int) -> Iterator[FlowBatch]:
        """Yield all records in log order, in `batch_count` batches with about equal numbers of flows."""
        times = self.flows[LOG_TIME].sort()
        return self.split_by_time(times[len(times) * index // batch_count] for index in range(1, batch_count))


def convert_traffic(traffic: Traffic) -> SensorLog:
    """Return `traffic` as the Zeek reader returns it."""
    batch = read_frame(build_conn_frame(traffic.flows), select_activity())
    assert not batch.rejections, batch.rejections[0]
    query_columns = ("@time", "@src_ip", "@dst_ip", "name", "query_type", "answers")
    schema = {name: NAME_SCHEMA[name] for name in query_columns} | {"@time": pl.Float64}
    names = pl.DataFrame(traffic.queries, schema=schema, orient="row").with_columns(
        (pl.col("@time") * 1e6).round().cast(pl.Int64),
        pl.col("@time").alias(LOG_TIME),
        pl.lit(None).alias("@sensor"),
        pl.int_range(pl.len()).alias(RECORD),
        protocol=pl.lit("dns"),
    )
    end_times = pl.Series(LOG_TIME, [flow.end_time for flow in traffic.flows])
    return SensorLog(batch.frame.with_columns(end_times), names.select(*NAME_SCHEMA, LOG_TIME).cast(dict(NAME_SCHEMA)))


def create_settings(indicators: Sequence[str] = (), home_networks: Sequence[str] = HOME_NETWORKS) -> BehaviorSettings:
    """Return the default settings, with a list of `indicators` if there are any."""
    indicator_list = None
    if indicators:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "indicators.txt")
            path.write_text("\n".join(indicators) + "\n")
            indicator_list = IndicatorList([path], poll_interval=float("inf"))
    return BehaviorSettings(parse_home_networks(list(home_networks)), indicators=indicator_list)


def run_engine(engine: BehaviorEngine, batches: Iterable[FlowBatch], is_live: bool = False) -> list[Finding]:
    """Return every revision. The engine is evaluated at the end, and with `is_live` also after each batch."""
    revisions = []
    for batch in batches:
        revisions += engine.add_batch(batch)
        if is_live:
            revisions += engine.evaluate()
    return revisions + engine.evaluate()


def select_current(revisions: Iterable[Finding]) -> list[Finding]:
    """Return the last revision of each finding that has not been withdrawn."""
    latest = {finding.id: finding for finding in sorted(revisions, key=lambda finding: finding.revision)}
    return [finding for finding in latest.values() if not finding.withdrawn]


def select_reported(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity in REPORTED_SEVERITIES]


def select_matches(findings: Iterable[Finding], expected: Expected) -> list[Finding]:
    """Return the findings that have the category, the hosts and at least the severity of `expected`."""
    return [
        finding
        for finding in findings
        if SEVERITIES.index(finding.severity) >= SEVERITIES.index(expected.min_severity)
        and (finding.category, finding.src_ip) == (expected.category, expected.src_ip)
        and expected.dst_ip in (None, finding.dst_ip)
    ]


def describe_findings(findings: Iterable[Finding]) -> list[str]:
    return [
        f"{finding.severity} {finding.category} from {finding.src_ip} to {finding.dst_ip}: {finding.summary}"
        for finding in findings
    ]


def find_incidents(paths: Sequence[Path], home_networks: Sequence[str] = ()) -> list[dict]:
    """Return the incidents in the files at `paths`, as `analyze --json` prints them."""
    settings = create_settings(home_networks=home_networks)
    revisions = run_engine(BehaviorEngine(settings), read_batches(paths, select_activity()))
    incidents = aggregate_records(revisions, AggregationLimits(), settings.home_networks, None, AggregationStatistics())
    return [json.loads(encode_record(incident)) for incident in incidents]


def analyze_capture(capture: Capture) -> list[dict]:
    return find_incidents([capture.directory], [capture.home] if capture.home else [])
