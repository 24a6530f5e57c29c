"""The connection of `samples.py` as the CICFlowMeter versions, research data sets and ECS pipelines write it."""

from tests.flows.samples import CLIENT_IP, EVE_FLOW, SERVER_IP, START_TIME, to_json_lines

ISO_START_TIME = "2026-01-01T00:00:00.250Z"
FLAG_NAMES = ("FIN", "SYN", "RST", "PSH", "ACK", "URG", "CWR", "ECE")
"""In the order of CICFlowMeter's headers."""


def to_csv(*records):
    """Return a table whose columns are the keys of the first record."""
    return "".join(",".join(map(str, row)) + "\n" for row in [records[0], *(record.values() for record in records)])


def nest_keys(record):
    """Return `record` with an object for each prefix of its dotted keys."""
    root = {}
    for key, value in record.items():
        *parents, name = key.split(".")
        node = root
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    return root


def remove_keys(record, *keys):
    return {key: value for key, value in record.items() if key not in keys}


def make_flag_columns(flags, suffix, cwr_name, order=FLAG_NAMES):
    """Return CICFlowMeter's eight flag columns, holding the counts of the list `flags` in `order`."""
    headers = [cwr_name if name == "CWR" else f"{name} Flag {suffix}" for name in FLAG_NAMES]
    return {header: flags.count(name) for header, name in zip(headers, order, strict=True)}


_HASH_ORDER = ("RST", "PSH", "ECE", "SYN", "ACK", "FIN", "URG", "CWR")
_CICFLOWMETER_CONTEXT = {
    "Flow ID": "1",
    "Src IP": CLIENT_IP,
    "Src Port": 50000,
    "Dst IP": SERVER_IP,
    "Dst Port": 80,
    "Protocol": 6,
    "Timestamp": "2026-01-01 00:00:00.25",
    "Flow Duration": 1_500_000,
    "Flow IAT Mean": 9,
}
_ABBREVIATED_COUNTERS = {
    "Tot Fwd Pkts": 6,
    "Tot Bwd Pkts": 4,
    "TotLen Fwd Pkts": 188,
    "TotLen Bwd Pkts": 1792,
    "Fwd Header Len": 192,
    "Bwd Header Len": 128,
    "Flow Pkts/s": 10 / 1.5,
    "Pkt Size Avg": 198,
    "Fwd Blk Rate Avg": 0,
}


def make_cicids2017_record(flags):
    counters = {
        " Total Fwd Packets": 6,
        " Total Backward Packets": 4,
        "Total Length of Fwd Packets": 188,
        " Total Length of Bwd Packets": 1792,
        " Fwd Header Length": 192,
        " Bwd Header Length": 128,
        "Init_Win_bytes_forward": 8192,
    }
    return _CICFLOWMETER_CONTEXT | counters | make_flag_columns(flags, "Count", "CWE Flag Count", _HASH_ORDER)


def make_cicids2018_record(flags):
    first_packet = {"Fwd PSH Flags": flags.count("PSH"), "Init Fwd Win Byts": 8192}
    flag_columns = make_flag_columns(flags, "Cnt", "CWE Flag Count", _HASH_ORDER)
    return _CICFLOWMETER_CONTEXT | _ABBREVIATED_COUNTERS | first_packet | flag_columns


def make_iotid20_record(flags):
    first_packet = {"Fwd PSH Flags": 0, "Init Fwd Win Byts": -1}
    return make_cicids2018_record(flags) | first_packet | make_flag_columns(flags, "Cnt", "CWE Flag Count")


def make_current_cicflowmeter_record(flags, cwr_name="CWR Flag Count"):
    counters = {
        "Total Fwd Packet": 6,
        "Total Bwd packets": 4,
        "Total Length of Fwd Packet": 188,
        "Total Length of Bwd Packet": 1792,
        "Fwd Header Length": 192,
        "Bwd Header Length": 128,
        "FWD Init Win Bytes": 8192,
    }
    return _CICFLOWMETER_CONTEXT | counters | make_flag_columns(flags, "Count", cwr_name)


def make_python_cicflowmeter_record(flags, duration=1.5, cwr_name="CWR Flag Count"):
    record = remove_keys(make_iotid20_record(flags), "Flow ID", "CWE Flag Count") | {
        "Timestamp": ISO_START_TIME,
        "Flow Duration": duration,
        "TotLen Fwd Pkts": 584,
        "TotLen Bwd Pkts": 2056,
        "Init Fwd Win Byts": 8192,
        cwr_name: 0,
    }
    return {key.lower().replace(" ", "_").replace("/", "_"): value for key, value in record.items()}


BOT_IOT_RECORD = {
    "pkSeqID": 1,
    "stime": START_TIME,
    "flgs": "e",
    "proto": "tcp",
    "saddr": CLIENT_IP,
    "sport": 50000,
    "daddr": SERVER_IP,
    "dport": 80,
    "pkts": 10,
    "bytes": 2640,
    "state": "FIN",
    "ltime": START_TIME + 1.5,
    "seq": 9,
    "dur": 1.5,
    "mean": 1.5,
    "stddev": 0,
    "smac": "",
    "dmac": "",
    "sum": 1.5,
    "min": 1.5,
    "max": 1.5,
    "soui": "",
    "doui": "",
    "sco": "ZZ",
    "dco": "ZZ",
    "spkts": 6,
    "dpkts": 4,
    "sbytes": 584,
    "dbytes": 2056,
    "rate": 6,
    "srate": 3.3,
    "drate": 2,
    "attack": 1,
    "category": "Theft",
    "subcategory ": "Keylogging",
}
CIDDS_HEADER = (
    "Date first seen,Duration,Proto,Src IP Addr,Src Pt,Dst IP Addr,Dst Pt,Packets,Bytes,Flows,Flags,Tos,"
    "class,attackType,attackID,attackDescription\n"
)
UWF_RECORD = {
    "resp_pkts": 4,
    "service": "http",
    "orig_ip_bytes": 500,
    "proto": "tcp",
    "duration": 1.5,
    "conn_state": "SF",
    "dest_ip_zeek": SERVER_IP,
    "orig_pkts": 6,
    "resp_ip_bytes": 2000,
    "dest_port_zeek": 80,
    "datetime": ISO_START_TIME,
    "uid": "C1",
    "src_port_zeek": 50000,
    "ts": "1.76722560025E9",
    "src_ip_zeek": CLIENT_IP,
    "label_tactic": "Discovery",
    "label_technique": "T1046",
    "label_binary": True,
}
_EARLY_UWF_RECORD = {
    {"label_tactic": "mitre_attack_tactics", "proto": "protocol"}.get(key, key.removesuffix("_zeek")): value
    for key, value in remove_keys(UWF_RECORD, "label_technique", "label_binary").items()
}

ECS_CONTEXT = {
    "@timestamp": ISO_START_TIME,
    "agent.version": "8.17.0",
    "ecs.version": "8.17.0",
    "event.type": ["connection", "info"],
    "event.kind": "event",
    "log.offset": 4096,
    "source.ip": CLIENT_IP,
    "source.port": 50000,
    "destination.ip": SERVER_IP,
    "destination.port": 80,
    "destination.as.number": 64496,
    "destination.geo.location.lat": 37.75,
    "network.transport": "tcp",
}
ZEEK_ECS_RECORD = ECS_CONTEXT | {
    "event.dataset": "zeek.connection",
    "event.duration": 1_500_000_000,
    "source.packets": 6,
    "source.bytes": 500,
    "destination.packets": 4,
    "destination.bytes": 2000,
    "zeek.session_id": "C1",
    "zeek.connection.state": "SF",
    "zeek.connection.state_message": "Normal establishment and termination.",
}
_UNPROCESSED_ZEEK_ECS_RECORD = remove_keys(ZEEK_ECS_RECORD, "event.duration") | {
    "@timestamp": "2026-01-01T00:05:00.000Z",
    "zeek.connection.ts": START_TIME,
    "temp.duration": 1.5,
}
_CORELIGHT_RECORD = ECS_CONTEXT | {
    "event.duration": 1_500_000_000,
    "log.id.uid": "C1",
    "network.connection.state": "SF",
    "source.packets": 6,
    "source.bytes": 188,
    "source.ip_bytes": 500,
    "labels.corelight.ecs_version": "8.11.0.1",
    "destination.packets": 4,
    "destination.bytes": 1792,
    "destination.ip_bytes": 2000,
}
_SECURITY_ONION_RECORD = ECS_CONTEXT | {
    "event.duration": 1.5,
    "log.id.uid": "C1",
    "connection.state": "SF",
    "client.packets": 6,
    "client.bytes": 188,
    "client.ip_bytes": 500,
    "client.port": "50000",
    "server.packets": 4,
    "server.bytes": 1792,
    "server.ip_bytes": 2000,
    "server.port": "80",
}
_SURICATA_ECS_CONTEXT = ECS_CONTEXT | {
    "@timestamp": "2026-01-01T00:05:00.000Z",
    "suricata.eve.event_type": "flow",
    "suricata.eve.flow_id": "7",
    "suricata.eve.tcp": EVE_FLOW["tcp"],
}
SURICATA_ECS_RECORD = _SURICATA_ECS_CONTEXT | {
    "event.start": ISO_START_TIME,
    "event.end": "2026-01-01T00:00:01.750Z",
    "event.duration": 1_500_000_000,
    "source.packets": 6,
    "source.bytes": 584,
    "destination.packets": 4,
    "destination.bytes": 2056,
}

_CLOSING_FLAGS = ["SYN", "SYN", "ACK", "ACK", "FIN", "FIN"]
MORE_SOURCE_SAMPLES = {
    "cicflowmeter/2017-flags": to_csv(make_cicids2017_record(["FIN", "ACK"])),
    "cicflowmeter/2018": to_csv(make_cicids2018_record(["FIN", "ACK"])),
    "cicflowmeter/2019": to_csv(make_cicids2017_record(["RST"]) | {"SimillarHTTP": 0, " Inbound": 1}),
    "cicflowmeter/current": to_csv(make_current_cicflowmeter_record(_CLOSING_FLAGS)),
    "cicflowmeter-python/seconds": to_csv(make_python_cicflowmeter_record(_CLOSING_FLAGS)),
    "cicflowmeter-python/microseconds": to_csv(make_python_cicflowmeter_record(_CLOSING_FLAGS, 1.5e6)),
    "cicflowmeter/early-python": to_csv(
        make_python_cicflowmeter_record(["FIN"], 1.5e6, "CWE Flag Count") | {"pkt_len_mean": 264, "pkt_size_avg": 264}
    ),
    "cicflowmeter/without-flow-id": to_csv(
        remove_keys(make_cicids2018_record(["FIN", "ACK"]), "Flow ID") | {"Pkt Len Mean": 180, "Pkt Size Avg": 198}
    ),
    "argus-short/bot-iot": to_csv(BOT_IOT_RECORD),
    "argus-short/headerless": to_csv(BOT_IOT_RECORD).split("\n")[1] + "\n",
    "argus-short/totals": to_csv(remove_keys(BOT_IOT_RECORD, "dpkts", "dbytes", "dur")),
    "cidds/csv": CIDDS_HEADER
    + f"2026-01-01 00:00:00.300,  1.450,TCP  ,{SERVER_IP},  80,{CLIENT_IP},50000,4, 2000,1,.AP.SF,0,victim,dos,1,---\n"
    + f"2026-01-01 00:00:00.250,  1.450,TCP  ,{CLIENT_IP},50000,{SERVER_IP},80,6,  500,1,0xdb,0,attacker,dos,1,---\n",
    "uwf-zeekdata/csv": to_csv(UWF_RECORD),
    "uwf-zeekdata/early": to_csv(_EARLY_UWF_RECORD),
    "zeek-ecs/nested": to_json_lines(nest_keys(ZEEK_ECS_RECORD)),
    "zeek-ecs/dotted": to_json_lines(ZEEK_ECS_RECORD),
    "zeek-ecs/csv": to_csv(ZEEK_ECS_RECORD | {"event.type": "connection"}),
    "zeek-ecs/before-pipeline": to_json_lines(nest_keys(_UNPROCESSED_ZEEK_ECS_RECORD)),
    "zeek-ecs/corelight": to_json_lines(nest_keys(_CORELIGHT_RECORD)),
    "zeek-security-onion/json": to_json_lines(nest_keys(_SECURITY_ONION_RECORD)),
    "suricata-ecs/json": to_json_lines(nest_keys(SURICATA_ECS_RECORD)),
    "suricata-ecs/before-pipeline": to_json_lines(
        nest_keys(_SURICATA_ECS_CONTEXT | {"suricata.eve.flow": EVE_FLOW["flow"]})
    ),
}
"""As `SOURCE_SAMPLES`: each key begins with the name of the format."""
MORE_EXPECTED_LABELS = {
    **dict.fromkeys(["argus-short/bot-iot", "argus-short/headerless", "argus-short/totals"], "Theft"),
    **dict.fromkeys(["uwf-zeekdata/csv", "uwf-zeekdata/early"], "Discovery"),
    "cidds/csv": "dos",
}
