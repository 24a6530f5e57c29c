"""Name records as Zeek and Suricata write them. CLIENT_IP resolves, and then contacts, `www.example.org`."""

import polars as pl

from flowsieve.flows import DEFAULT_READ_OPTIONS, NAME_SCHEMA, ColumnSelection
from flowsieve.flows.sources import read_batches
from tests.flows.samples import CLIENT_IP, SERVER_IP, START_TIME

NAME_SELECTION = ColumnSelection({}, with_names=True)
RESOLVER_IP = "192.0.2.53"
HOST_NAME = "www.example.org"

ZEEK_ENDPOINTS = {
    "ts": START_TIME,
    "uid": "C1",
    "id.orig_h": CLIENT_IP,
    "id.orig_p": 50000,
    "id.resp_h": SERVER_IP,
    "id.resp_p": 443,
}
ZEEK_DNS = ZEEK_ENDPOINTS | {
    "id.resp_h": RESOLVER_IP,
    "id.resp_p": 53,
    "proto": "udp",
    "trans_id": 7,
    "query": HOST_NAME,
    "qtype_name": "A",
    "answers": ["edge.example.net", SERVER_IP],
    "rejected": False,
}
ZEEK_SSL = ZEEK_ENDPOINTS | {"version": "TLSv13", "server_name": HOST_NAME, "resumed": False, "established": True}
ZEEK_HTTP = ZEEK_ENDPOINTS | {"trans_depth": 1, "method": "GET", "host": HOST_NAME, "uri": "/?token=secret"}
ZEEK_OTHER_RECORDS = {
    "files": ZEEK_ENDPOINTS | {"fuid": "F1", "source": "HTTP", "duration": 0.5, "total_bytes": 90},
    "weird": ZEEK_ENDPOINTS | {"name": "truncated_header", "notice": False, "peer": "zeek"},
    "ssh": ZEEK_ENDPOINTS | {"version": 2, "auth_attempts": 1},
    "plugin": ZEEK_ENDPOINTS | {"register": 40001},
    "notice": {"ts": START_TIME, "note": "CaptureLoss::Too_Much_Loss", "msg": "loss"},
    "x509": {"ts": START_TIME, "id": "F2", "certificate.version": 3, "certificate.subject": "CN=example.org"},
    "software": {"ts": START_TIME, "host": CLIENT_IP, "software_type": "HTTP::BROWSER", "name": "curl"},
}

EVE_ANSWERS = [
    {"rrname": HOST_NAME, "rrtype": "CNAME", "ttl": 60, "rdata": "edge.example.net"},
    {"rrname": "edge.example.net", "rrtype": "A", "ttl": 60, "rdata": SERVER_IP},
]
EVE_GROUPED_ANSWERS = {"CNAME": ["edge.example.net"], "A": [SERVER_IP]}


def make_eve_event(event_type, source=(CLIENT_IP, 50000), destination=(SERVER_IP, 443), **objects):
    return {
        "timestamp": "2026-01-01T02:00:00.250000+0200",
        "event_type": event_type,
        "src_ip": source[0],
        "src_port": source[1],
        "dest_ip": destination[0],
        "dest_port": destination[1],
        **objects,
    }


def make_zeek_tsv(log_name, *records):
    """Return the tab-separated log of `records`, with Zeek's spelling of lists, Booleans and unset values."""

    def format_cell(value):
        if isinstance(value, bool):
            return "T" if value else "F"
        return "-" if value is None else ",".join(value) if isinstance(value, list) else str(value)

    rows = ["#separator \\x09", f"#path\t{log_name}", "\t".join(["#fields", *records[0]])]
    return "\n".join(rows + ["\t".join(map(format_cell, record.values())) for record in records]) + "\n"


def collect_names(batches):
    """Return the name records of `batches` as one frame. Concatenation fails unless each has NAME_SCHEMA."""
    return pl.concat([pl.DataFrame(schema=NAME_SCHEMA), *(batch.names for batch in batches if batch.names is not None)])


def read_names(path, options=DEFAULT_READ_OPTIONS):
    return collect_names(read_batches([path], NAME_SELECTION, options))
