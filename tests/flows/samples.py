"""One connection as each source format writes it, and helpers to write and read flow files.

The connection is TCP from CLIENT_IP port 50000 to SERVER_IP port 80, and lasts 1.5 s from START_TIME. The client sends
6 packets and 500 IP bytes, the server 4 packets and 2,000, and both sides close.
"""

import base64
import ipaddress
import json
from datetime import UTC, datetime

import polars as pl

from flowsieve.features import select_portable_features
from flowsieve.flows import DEFAULT_READ_OPTIONS, FINGERPRINT
from flowsieve.flows.sources import read_batches

PORTABLE_SELECTION = select_portable_features(destination_port=True)
START_TIME = 1767225600.25
CLIENT_IP = "192.0.2.1"
SERVER_IP = "198.51.100.2"

EXPECTED_FLOW = {
    "flow.proto": "tcp",
    "flow.state": "closed",
    "flow.duration": 1.5,
    "flow.dst_port": 80,
    "flow.src_packets": 6,
    "flow.dst_packets": 4,
    "flow.src_bytes": 500,
    "flow.dst_bytes": 2000,
    "flow.dst_mean_bytes": 500,
    "flow.src_packet_share": 0.6,
    "flow.src_byte_share": 0.2,
    "@src_ip": CLIENT_IP,
    "@src_port": 50000,
    "@dst_ip": SERVER_IP,
    "@dst_port": 80,
    "@proto": "tcp",
    "@time": datetime.fromtimestamp(START_TIME, UTC),
}
"""The connection as a row of the flow table."""

ZEEK_RECORD = {
    "ts": START_TIME,
    "uid": "C1",
    "id.orig_h": CLIENT_IP,
    "id.orig_p": 50000,
    "id.resp_h": SERVER_IP,
    "id.resp_p": 80,
    "proto": "tcp",
    "service": "http",
    "duration": 1.5,
    "conn_state": "SF",
    "orig_pkts": 6,
    "orig_ip_bytes": 500,
    "resp_pkts": 4,
    "resp_ip_bytes": 2000,
}
EVE_FLOW = {
    "timestamp": "2026-01-01T03:00:00.000000+0200",
    "flow_id": 9007199254740993,
    "event_type": "flow",
    "src_ip": CLIENT_IP,
    "src_port": 50000,
    "dest_ip": SERVER_IP,
    "dest_port": 80,
    "proto": "TCP",
    "flow": {
        "pkts_toserver": 6,
        "pkts_toclient": 4,
        "bytes_toserver": 584,
        "bytes_toclient": 2056,
        "age": 1,
        "start": "2026-01-01T02:00:00.250000+0200",
        "end": "2026-01-01T02:00:01.750000+0200",
    },
    "tcp": {"tcp_flags": "1b", "tcp_flags_ts": "1b", "tcp_flags_tc": "1b"},
}
EVE_ALERT = EVE_FLOW | {"event_type": "alert", "alert": {"signature": "x"}}


def to_json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def make_zeek_log(*records):
    """Return a tab-separated conn.log whose columns are the keys of the first record."""
    rows = ["#separator \\x09", "#path\tconn", "\t".join(["#fields", *records[0]])]
    return "\n".join(rows + ["\t".join(map(str, record.values())) for record in records]) + "\n"


def make_goflow_record(
    src_ip, src_port, dst_ip, dst_port, start=0.0, end=0.0, packets=1, size=60, flags=2, **extra_fields
):
    """Return a one-way record. `start` and `end` are seconds after START_TIME, and `size` is in IP bytes."""
    return {
        "type": "NETFLOW_V9",
        "sampler_address": "10.0.0.1",
        "proto": "TCP",
        "tcp_flags": flags,
        "time_flow_start_ns": round((START_TIME + start) * 1e3) * 10**6,
        "time_flow_end_ns": round((START_TIME + end) * 1e3) * 10**6,
        "src_addr": src_ip,
        "src_port": src_port,
        "dst_addr": dst_ip,
        "dst_port": dst_port,
        "packets": packets,
        "bytes": size,
        **extra_fields,
    }


def _make_nfdump_record(src_ip, src_port, dst_ip, dst_port, first, last, packets, size):
    return {
        "type": "FLOW",
        "first": f"2026-01-01T00:00:{first}",
        "last": f"2026-01-01T00:00:{last}",
        "proto": 6,
        "in_packets": packets,
        "in_bytes": size,
        "tcp_flags": "...AP.SF",
        "label": "<none>",
        "src4_addr": src_ip,
        "src_port": src_port,
        "dst4_addr": dst_ip,
        "dst_port": dst_port,
    }


def _encode_address(address):
    return base64.b64encode(ipaddress.ip_address(address).packed).decode()


def _format_directions(template):
    return "".join(template.format(*direction) for direction in _DIRECTIONS)


_DIRECTIONS = [(SERVER_IP, 80, CLIENT_IP, 50000, 4, 2000), (CLIENT_IP, 50000, SERVER_IP, 80, 6, 500)]
"""The endpoints, packets and bytes of the connection's one-way records."""
_EVE_TIMES = {name: EVE_FLOW["flow"][name] for name in ("start", "end")}
_VPC_LINE = "2 000000000000 eni-0a {0} {2} {1} {3} 6 {4} {5} 1767225600.25 1767225601.75 ACCEPT OK\n"
"""AWS itself writes whole seconds."""
_NESTED_ZEEK_RECORD = {key: value for key, value in ZEEK_RECORD.items() if "." not in key} | {
    "id": {key.removeprefix("id."): value for key, value in ZEEK_RECORD.items() if "." in key}
}
_CICFLOWMETER_ROW = (
    f"{CLIENT_IP},50000,{SERVER_IP},80,6,2026-01-01 00:00:00.25,1500000,6,4,188,1792,192,128,1,0,9,BENIGN\n"
)

SOURCE_SAMPLES = {
    "zeek/tsv": make_zeek_log(ZEEK_RECORD),
    "zeek/json": to_json_lines(ZEEK_RECORD),
    "zeek/underscores": to_json_lines({key.replace(".", "_"): value for key, value in ZEEK_RECORD.items()}),
    "zeek/nested": to_json_lines(_NESTED_ZEEK_RECORD),
    "zeek/wrapped": to_json_lines({"conn": ZEEK_RECORD}),
    "zeek/milliseconds": to_json_lines(ZEEK_RECORD | {"ts": int(START_TIME * 1000)}),
    "zeek/iso": to_json_lines(ZEEK_RECORD | {"ts": "2026-01-01T00:00:00.250000Z"}),
    "zeek/array": json.dumps([ZEEK_RECORD]),
    "zeek/plain-header": make_zeek_log(ZEEK_RECORD).split("#fields\t")[1],
    "zeek/labelled": make_zeek_log(ZEEK_RECORD | {"tunnel_parents   label   detailed-label": "-   Malicious   C&C"}),
    "suricata/eve": to_json_lines(
        EVE_ALERT, EVE_FLOW, {"timestamp": EVE_FLOW["timestamp"], "event_type": "stats", "stats": {"uptime": 1}}
    ),
    "argus/csv": "StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,SrcPkts,DstPkts,SrcBytes,DstBytes\n"
    f"{START_TIME},0,man,0,0,,0,0,STA,0,0,0,0\n"
    f"{START_TIME},1.5,6,{CLIENT_IP},50000,   ->,{SERVER_IP},80,FIN,6,4,584,2056\n",
    "argus/binetflow": "StartTime,Dur,Proto,SrcAddr,Sport,DstAddr,Dport,State,TotPkts,TotBytes,SrcBytes,SrcPkts,Label\n"
    f"2026/01/01 00:00:00.250000,1.5,tcp,{CLIENT_IP},50000,{SERVER_IP},80,FSPA_FSRPA,"
    "10,2640,584,6,flow=From-Botnet-V42-TCP\n",
    "nfdump/json": json.dumps(
        [
            _make_nfdump_record(SERVER_IP, 80, CLIENT_IP, 50000, "00.300", "01.750", 4, 2000),
            _make_nfdump_record(CLIENT_IP, 50000, SERVER_IP, 80, "00.250", "01.700", 6, 500),
        ],
        indent=1,
    ),
    "nfdump/csv": "firstSeen,duration,proto,srcAddr,srcPort,dstAddr,dstPort,packets,bytes,flows\n"
    f"2026-01-01 00:00:00.250,1.450,6,{CLIENT_IP},50000,{SERVER_IP},80,6,500,1\n"
    f"2026-01-01 00:00:00.300,1.450,6,{SERVER_IP},80,{CLIENT_IP},50000,4,2000,1\n",
    "nfdump/older-csv": "ts,te,td,sa,da,sp,dp,pr,flg,ipkt,ibyt,opkt,obyt\n"
    f"2026-01-01 00:00:00.250,2026-01-01 00:00:01.750,1.500,{CLIENT_IP},{SERVER_IP},50000,80,TCP,"
    "...AP.SF,6,500,4,2000\n"
    "Summary\nflows,bytes,packets,avg_bps,avg_pps,avg_bpp\n1,2500,10,0,0,0\n",
    "goflow2/json": to_json_lines(
        make_goflow_record(CLIENT_IP, 50000, SERVER_IP, 80, 0, 1.5, 6, 500, 27),
        make_goflow_record(SERVER_IP, 80, CLIENT_IP, 50000, 0.1, 1.4, 4, 2000, 27),
    ),
    "goflow2/version-1": to_json_lines(
        *(
            {"Type": 3, "SamplerAddress": "CgAAAQ==", "TimeFlowStartMs": int(START_TIME * 1000), "Proto": 6}
            | {"TimeFlowEndMs": int(START_TIME * 1000) + 1500, "SrcAddr": _encode_address(src_ip), "SrcPort": src_port}
            | {
                "DstAddr": _encode_address(dst_ip),
                "DstPort": dst_port,
                "Packets": packets,
                "Bytes": size,
                "TCPFlags": 27,
            }
            for src_ip, src_port, dst_ip, dst_port, packets, size in _DIRECTIONS
        )
    ),
    "pmacct/json": to_json_lines(
        {"event_type": "purge_init", "writer_id": "default_kafka/1"},
        *(
            {"event_type": "purge", "ip_src": src_ip, "ip_dst": dst_ip, "port_src": src_port, "port_dst": dst_port}
            | {"tcp_flags": "27", "ip_proto": "tcp", "timestamp_start": "2026-01-01 00:00:00.250000"}
            | {"timestamp_end": "2026-01-01 00:00:01.750000", "packets": packets, "bytes": size}
            for src_ip, src_port, dst_ip, dst_port, packets, size in _DIRECTIONS
        ),
    ),
    "pmacct/csv": "SRC_IP,SRC_PORT,DST_IP,DST_PORT,PACKETS,BYTES,TCP_FLAGS,PROTOCOL,TIMESTAMP_MIN,TIMESTAMP_MAX\n"
    + _format_directions("{},{},{},{},{},{},27,tcp,1767225600.250000,1767225601.750000\n"),
    "suricata-netflow/eve": to_json_lines(
        *(
            {"timestamp": EVE_FLOW["timestamp"], "flow_id": 7, "event_type": "netflow", "proto": "TCP"}
            | {"src_ip": src_ip, "src_port": src_port, "dest_ip": dst_ip, "dest_port": dst_port}
            | {"netflow": {"pkts": packets, "bytes": size + 14 * packets, **_EVE_TIMES}, "tcp": {"tcp_flags": "1b"}}
            for src_ip, src_port, dst_ip, dst_port, packets, size in _DIRECTIONS
        )
    ),
    "aws-vpc/default": _format_directions(_VPC_LINE),
    "aws-vpc/custom": "pkt-srcaddr srcport pkt-dstaddr dstport packets bytes protocol start end tcp-flags\n"
    + _format_directions("{} {} {} {} {} {} 6 1767225600.25 1767225601.75 19\n"),
    "aws-vpc-export/default": _format_directions("2026-01-01T00:00:00.000Z " + _VPC_LINE),
    "nprobe/text": "IPV4_SRC_ADDR|L4_SRC_PORT|IPV4_DST_ADDR|L4_DST_PORT|IN_PKTS|IN_BYTES|PROTOCOL|TCP_FLAGS|"
    "FLOW_START_MILLISECONDS|FLOW_END_MILLISECONDS\n"
    + _format_directions("{}|{}|{}|{}|{}|{}|6|27|1767225600250|1767225601750\n"),
    "netflow-nf/v3": "FLOW_START_MILLISECONDS,IPV4_SRC_ADDR,L4_SRC_PORT,IPV4_DST_ADDR,L4_DST_PORT,PROTOCOL,L7_PROTO,"
    "IN_BYTES,OUT_BYTES,IN_PKTS,OUT_PKTS,TCP_FLAGS,FLOW_DURATION_MILLISECONDS,Label,Attack\n"
    f"{int(START_TIME * 1000)},{CLIENT_IP},50000,{SERVER_IP},80,6,7.0,500,2000,6,4,27,1500,1,Exploits\n",
    "cicflowmeter/2017": " Source IP, Source Port, Destination IP, Destination Port, Protocol, Timestamp,"
    " Flow Duration,"
    " Total Fwd Packets, Total Backward Packets,Total Length of Fwd Packets, Total Length of Bwd Packets,"
    " Fwd Header Length, Bwd Header Length,FIN Flag Count, RST Flag Count, Flow IAT Mean, Label\n" + _CICFLOWMETER_ROW,
    "cicflowmeter/iotid20": "Src_IP,Src_Port,Dst_IP,Dst_Port,Protocol,Timestamp,Flow_Duration,"
    "Tot_Fwd_Pkts,Tot_Bwd_Pkts,"
    "TotLen_Fwd_Pkts,TotLen_Bwd_Pkts,Fwd_Header_Len,Bwd_Header_Len,FIN_Flag_Cnt,RST_Flag_Cnt,Flow_IAT_Mean,Label,Cat,"
    "Sub_Cat\n" + _CICFLOWMETER_ROW.replace("BENIGN", "Anomaly,Mirai,Mirai-Hostbruteforceg"),
    "unsw-nb15/raw": f"\ufeff{CLIENT_IP},50000,{SERVER_IP},0x0050,tcp,FIN,1.5,500,2000,31,29,0,0,http,0,0,6,4,"
    f"{'0,' * 10}"
    f"{START_TIME},{START_TIME + 1.5},{'0,' * 7} ,,,{'1,' * 7},0\n",
    "ton-iot/csv": "ts,src_ip,src_port,dst_ip,dst_port,proto,duration,src_bytes,conn_state,src_pkts,src_ip_bytes,"
    "dst_pkts,dst_ip_bytes,label,type\n"
    f"{START_TIME},{CLIENT_IP},50000,{SERVER_IP},80,tcp,1.5,"
    "188,SF,6,500,4,2000,1,xss\n",
}


def write_file(directory, content, name="flows.txt"):
    """Write `content`, text or bytes, to a file in `directory`, and return its path."""
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def concatenate_batches(batches):
    """Return the flows of `batches` as one frame, and their rejections. FINGERPRINT depends on the file: drop it."""
    batches = list(batches)
    frames = [batch.frame.drop(FINGERPRINT, strict=False) for batch in batches if batch.frame.height]
    return pl.concat(frames, how="diagonal"), [rejection for batch in batches for rejection in batch.rejections]


def read_flows(path, selection=PORTABLE_SELECTION, options=DEFAULT_READ_OPTIONS):
    """Return the frame and the rejections of the file at `path`."""
    return concatenate_batches(read_batches([path], selection, options))
