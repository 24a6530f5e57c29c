"""Turning a schedule into the records that Zeek would log for it."""

import numpy as np
import polars as pl

from flowsieve.demo.profiles import EPHEMERAL_PORT_RANGE, draw_counters

LABEL_FIELD = "attack_cat"
FLOW_END = pl.col("ts") + pl.col("duration")
_TCP_HEADER_BYTES = 40
_UDP_HEADER_BYTES = 28
_MAX_SYN_COUNT = 3
_SYN_BYTES = 60
_MIN_ESTABLISHED_PACKETS = 3
_ENDPOINT_FIELDS = ("ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto")


def build_logs(schedule: pl.DataFrame, rng: np.random.Generator, origin: float) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the conn log, with a labelled record for each row of `schedule`, and the dns log.

    `origin` is the time, in seconds since the epoch, from which the schedule's `start` counts. The conn log is ordered
    by the flows' ends, as Zeek's is, and the dns log by time.
    """
    flows = _build_conn_records(schedule, rng, origin)
    is_answered = pl.col("resp_pkts") > 0
    queries = flows.hstack(schedule.select("query", "query_type", "answer")).filter(pl.col("query").is_not_null())
    dns_records = queries.select(
        pl.lit("dns").alias("_path"),
        *_ENDPOINT_FIELDS,
        "query",
        qtype_name="query_type",
        rcode_name=pl.when(is_answered).then(pl.lit("NOERROR")),
        answers=pl.when(is_answered & pl.col("answer").is_not_null()).then(pl.concat_list("answer")),
    )
    return (
        flows.sort(FLOW_END, maintain_order=True),
        dns_records.sort("ts", maintain_order=True),
    )


def encode_logs(flows: pl.DataFrame, dns_records: pl.DataFrame) -> pl.DataFrame:
    """Return each record as a JSON `line`, ordered by the `time` at which a sensor would log it."""
    line = pl.struct(pl.all()).struct.json_encode()
    timed_lines = [
        flows.select(time=FLOW_END, line=line),
        dns_records.select(time="ts", line=line),
    ]
    return pl.concat(timed_lines).sort("time", maintain_order=True)


def _build_conn_records(schedule: pl.DataFrame, rng: np.random.Generator, origin: float) -> pl.DataFrame:
    counters = draw_counters(schedule, rng)
    is_tcp = (schedule["proto"] == "tcp").to_numpy()
    is_failed = is_tcp & (~counters.has_reply | (counters.source_packets < _MIN_ESTABLISHED_PACKETS))
    # A failed TCP connection consists of SYNs, and of a RST for each one if it was refused.
    source_packets = np.where(is_failed, counters.source_packets.clip(max=_MAX_SYN_COUNT), counters.source_packets)
    reply_packets = np.where(is_failed, source_packets * counters.has_reply, counters.reply_packets)
    source_bytes = np.where(is_failed, source_packets * _SYN_BYTES, counters.source_bytes)
    reply_bytes = np.where(is_failed, reply_packets * _TCP_HEADER_BYTES, counters.reply_bytes)
    header_bytes = np.where(is_tcp, _TCP_HEADER_BYTES, _UDP_HEADER_BYTES)
    state_indices = np.select([~counters.has_reply, is_failed, is_tcp & counters.is_reset], [0, 1, 2], 3)
    return pl.DataFrame(
        {
            "_path": "conn",
            "ts": (origin + schedule["start"]).round(6),
            "uid": "C" + pl.Series(rng.integers(2**62, size=schedule.height)).cast(pl.String),
            "id.orig_h": schedule["source"],
            "id.orig_p": rng.integers(*EPHEMERAL_PORT_RANGE, schedule.height),
            "id.resp_h": schedule["destination"],
            "id.resp_p": schedule["port"],
            "proto": schedule["proto"],
            "service": schedule["service"].set(pl.Series(is_failed), "-").replace("-", None),
            "duration": schedule["duration"].fill_null(pl.Series(counters.duration)).round(6),
            "orig_bytes": np.where(is_failed, 0, source_bytes - header_bytes * source_packets),
            "resp_bytes": reply_bytes - header_bytes * reply_packets,
            "conn_state": pl.Series(["S0", "REJ", "RSTO", "SF"]).gather(state_indices),
            "orig_pkts": source_packets,
            "orig_ip_bytes": source_bytes,
            "resp_pkts": reply_packets,
            "resp_ip_bytes": reply_bytes,
            LABEL_FIELD: schedule["label"],
        }
    )
