"""Functions that wrap one line as each log shipper does.

The rsyslog forms were compared with the output of rsyslog 8.2302. The others follow the shippers' documentation.
"""

import json

SHIPPED_TIME = "2026-03-04T05:06:07.089Z"
SHIPPED_EPOCH = 1772600767.089
LOG_PATH = "/opt/zeek/logs/current/conn.log"


def encode(value):
    return json.dumps(value, separators=(",", ":"))


def make_filebeat_keys(path=LOG_PATH):
    return {
        "@timestamp": SHIPPED_TIME,
        "@metadata": {"beat": "filebeat", "type": "_doc", "version": "8.15.3"},
        "log": {"offset": 18204, "file": {"path": path, "device_id": "64769", "inode": "1835021"}},
        "input": {"type": "filestream"},
        "ecs": {"version": "8.0.0"},
        "host": {"name": "relay"},
        "agent": {
            "ephemeral_id": "5c1f0a52-7d1e-4c0b-9b53-0e6f1d2a3b4c",
            "id": "a9e4d6b8-31c7-4f25-8a60-7b5c4d3e2f10",
            "name": "relay",
            "type": "filebeat",
            "version": "8.15.3",
        },
    }


def make_logstash_keys(path=LOG_PATH):
    return {"@timestamp": SHIPPED_TIME, "@version": "1", "path": path, "type": "normal", "tags": ["beats"], "id": "e1"}


def make_vector_keys(path=LOG_PATH):
    return {"file": path, "host": "relay", "source_type": "file", "timestamp": SHIPPED_TIME}


def wrap_filebeat(line, path=LOG_PATH):
    return encode(make_filebeat_keys(path) | {"message": line})


def wrap_logstash(line, path=LOG_PATH):
    keys = {"@timestamp": SHIPPED_TIME, "@version": "1", "host": {"name": "relay"}, "log": {"file": {"path": path}}}
    return encode(keys | {"event": {"original": line, "type": "connection"}, "message": line})


def wrap_vector(line, path=LOG_PATH):
    return encode(make_vector_keys(path) | {"message": line})


def wrap_fluent_bit(line, path=LOG_PATH):
    return encode({"@timestamp": SHIPPED_EPOCH, "path": path, "log": line})


def wrap_docker(line, path=LOG_PATH):
    return encode({"log": line + "\n", "stream": "stdout", "time": SHIPPED_TIME})


def wrap_rfc3164(line, tag="zeek[812]:"):
    return f"Mar  4 05:06:07 relay {tag} {line}"


def wrap_rfc5424(line):
    return f'<134>1 {SHIPPED_TIME} relay zeek 812 - [meta a="x\\"] {{\\"y" b="1"][origin ip="192.0.2.9"] \ufeff{line}'


def count_octets(line):
    return f"{len(line.encode())} {line}"


LINE_WRAPPERS = {
    "filebeat": wrap_filebeat,
    "filebeat-6": lambda line: encode({"beat": {"name": "relay"}, "source": LOG_PATH, "offset": 0, "message": line}),
    "logstash": wrap_logstash,
    "logstash-7": lambda line: encode(make_logstash_keys() | {"host": "relay", "message": line}),
    "logstash-original": lambda line: encode({"@version": "1", "event": {"original": line}}),
    "logstash-plain": lambda line: f"{SHIPPED_TIME} {{name=relay}} {line}",
    "vector": wrap_vector,
    "vector-syslog": lambda line: encode(
        make_vector_keys() | {"source_ip": "192.0.2.9", "version": 1, "message": line}
    ),
    "fluent-bit": wrap_fluent_bit,
    "fluent-bit-array": lambda line: encode([{"date": SHIPPED_EPOCH, "log": line}]),
    "fluent-bit-event": lambda line: encode([SHIPPED_EPOCH, {"log": line}]),
    "fluent-bit-metadata": lambda line: encode([[SHIPPED_EPOCH, {}], {"log": line}]),
    "fluent-bit-file": lambda line: f"zeek.conn: [{SHIPPED_EPOCH}, {encode({'log': line})}]",
    "fluentd": lambda line: encode({"message": line}),
    "fluentd-event": lambda line: encode(["zeek.conn", SHIPPED_EPOCH, {"message": line}]),
    "fluentd-file": lambda line: f"2026-03-04T05:06:07+00:00\tzeek.conn\t{encode({'message': line})}",
    "docker": wrap_docker,
    "splunk": lambda line: encode({"time": SHIPPED_EPOCH, "sourcetype": "zeek", "index": "main", "event": line}),
    "cloudwatch": lambda line: encode({"logStreamName": "conn", "ingestionTime": 1, "message": line}),
    "cri": lambda line: f"{SHIPPED_TIME} stdout F {line}",
    "rfc3164": wrap_rfc3164,
    "rfc3164-priority": lambda line: f"<13>Oct 14 05:06:07 2001:db8:: zeek: {line}",
    "rfc3164-no-host": lambda line: f"<13>Oct 14 05:06:07 zeek[1]: @cee: {line}",
    "rfc5424": wrap_rfc5424,
    "rfc5424-no-priority": lambda line: f"1 {SHIPPED_TIME} relay zeek - - - {line}",
    "rfc5424-nil": lambda line: f"<134>1 - - - - - - @cee:{line}",
    "octet-count": lambda line: count_octets(wrap_rfc5424(line)),
    "rsyslog-file": lambda line: f"2026-03-04T05:06:07.089123+00:00 relay zeek_conn: {line}",
    "rsyslog-no-colon": lambda line: wrap_rfc3164(line, tag="zeek"),
    "rsyslog-escaped": lambda line: wrap_rfc3164(line.replace("\t", "#011")),
    "rsyslog-json": lambda line: json.dumps({"msg": f" {line}", "syslogtag": "zeek:", "pri": "133", "uuid": None}),
    "syslog-in-filebeat": lambda line: wrap_filebeat(wrap_rfc3164(line)),
    "filebeat-in-logstash": lambda line: wrap_logstash(wrap_filebeat(line)),
    "filebeat-under-a-key": lambda line: encode(make_logstash_keys() | {"doc": json.loads(wrap_filebeat(line))}),
    "docker-in-fluent-bit-in-syslog": lambda line: wrap_rfc5424(wrap_fluent_bit(wrap_docker(line))),
}
"""For a line of any format."""

RECORD_WRAPPERS = {
    "filebeat-json": lambda record: encode(make_filebeat_keys() | {"json": record}),
    "filebeat-merged": lambda record: encode(make_filebeat_keys() | {"event": {"type": "connection"}} | record),
    "logstash-event": lambda record: encode(make_logstash_keys() | {"event": record}),
    "logstash-merged": lambda record: encode(make_logstash_keys() | {"event": {"original": encode(record)}} | record),
    "vector-message": lambda record: encode(make_vector_keys() | {"message": record}),
    "vector-merged": lambda record: encode({"source_type": "file", "timestamp": SHIPPED_TIME} | record),
    "fluent-bit-merged": lambda record: encode({"@timestamp": SHIPPED_EPOCH, "path": LOG_PATH, "tag": "a"} | record),
    "fluent-bit-parsed-event": lambda record: encode([SHIPPED_EPOCH, record]),
    "unknown-shipper": lambda record: encode({"site": "lab", "label": "Benign", "body": {"n": 1, "content": record}}),
    "unknown-string": lambda record: encode({"site": "lab", "label": "Benign", "message": encode(record)}),
    "opentelemetry": lambda record: encode({"attributes": {"log.file.name": "conn.log"}, "body": encode(record)}),
    "kcat": lambda record: encode({"topic": "zeek", "ts": 1, "key": None, "payload": encode(record)}),
    "gelf": lambda record: encode({"version": "1.1", "short_message": "a flow", "full_message": encode(record)}),
    "logread": lambda record: f"Wed Mar  4 05:06:07 2026 daemon.info zeek[812]: {encode(record)}",
    "date-and-time": lambda record: f"2026-03-04 05:06:07 relay zeek: {encode(record)}",
    "solaris": lambda record: wrap_rfc3164(f"[ID 702911 local5.info] {encode(record)}"),
    "cee-only": lambda record: f"@cee: {encode(record)}",
    "no-space-after-tag": lambda record: f"<13>zeek:{encode(record)}",
    "byte-order-mark": lambda record: f"\ufeff{encode(record)}",
}
"""For a JSON record."""


def wrap_lines(text, wrapper):
    """Return `text` with `wrapper` applied to each line."""
    return "".join(wrapper(line) + "\n" for line in text.splitlines())
