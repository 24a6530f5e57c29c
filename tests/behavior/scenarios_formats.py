"""Simulated traffic as each flow source would export it, with that source's loss of detail.

Each writer takes the traffic and an empty output directory.
"""

import csv
import json
import math
import socket
import struct
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import polars as pl

from tests.behavior.scenarios import Flow, Traffic

FIN, SYN, RST, PSH, ACK = 1, 2, 4, 8, 16
_FLAGS_BY_HISTORY = {"s": SYN, "h": SYN | ACK, "a": ACK, "d": PSH | ACK, "f": FIN, "r": RST}
_FLAG_LETTERS = {"F": FIN, "S": SYN, "R": RST, "P": PSH, "A": ACK}
_ETHERNET_BYTES = 14
_MAX_IP_BYTES = 1500


def get_ip_version(flow: Flow) -> int:
    return 6 if ":" in flow.src_ip else 4


def get_protocol_number(flow: Flow) -> int:
    return {"tcp": 6, "udp": 17, "icmp": 58 if get_ip_version(flow) == 6 else 1}[flow.proto]


def get_tcp_flags(flow: Flow) -> tuple[int, int]:
    """Return the union of the flags that the source sent, and that of the destination's."""
    flags = [0, ACK if flow.state == "REJ" else 0]
    for letter in flow.history if flow.proto == "tcp" else "":
        flags[letter.islower()] |= _FLAGS_BY_HISTORY[letter.lower()]
    return flags[0], flags[1]


def get_transport_ports(flow: Flow) -> tuple[int, int]:
    """Return the ports of TCP and UDP, and zeros for ICMP."""
    return (0, 0) if flow.proto == "icmp" else (flow.src_port, flow.dst_port)


def format_time(time: float, pattern: str = "%Y-%m-%dT%H:%M:%S.%f") -> str:
    return datetime.fromtimestamp(time, UTC).strftime(pattern)


def apply_active_timeout(flows: Iterable[Flow], timeout: float) -> list[Flow]:
    """Return `flows` in order of end time, with each that lasts over `timeout` seconds as several records."""
    records = []
    for flow in flows:
        count = min(math.ceil(flow.duration / timeout), flow.src_packets)
        if count <= 1:
            records.append(flow)
            continue
        counters = ("src_packets", "dst_packets", "src_payload", "dst_payload", "src_bytes", "dst_bytes")
        part = flow._replace(
            duration=flow.duration / count, **{name: getattr(flow, name) // count for name in counters}
        )
        for index in range(count):
            record = part._replace(time=flow.time + index * part.duration)
            if flow.proto == "tcp":
                history = "Sh" * (index == 0) + "ADad" + "Ff" * (index == count - 1 and flow.state == "SF")
                record = record._replace(history=history, state="SF" if "F" in history else "OTH")
            records.append(record)
    return sorted(records, key=lambda record: record.end_time)


def split_directions(flows: Iterable[Flow]) -> Iterator[tuple[Flow, int]]:
    """Yield a one-way record and its TCP flags for each direction that has packets. ICMP's type is its source port."""
    for flow in flows:
        src_flags, dst_flags = get_tcp_flags(flow)
        yield flow, src_flags
        if flow.dst_packets:
            delay = min(flow.duration, 0.02)
            reply = flow._replace(
                time=flow.time + delay,
                duration=flow.duration - delay,
                src_ip=flow.dst_ip,
                src_port=flow.dst_port,
                dst_ip=flow.src_ip,
                dst_port=flow.src_port,
                src_packets=flow.dst_packets,
                src_bytes=flow.dst_bytes,
            )
            yield reply, dst_flags


def write_json_lines(path: Path, records: Iterable[dict]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_csv(path: Path, header: str | None, rows: Iterable[Iterable]) -> None:
    with path.open("w", newline="") as file:
        file.write(f"{header}\n" if header else "")
        csv.writer(file, lineterminator="\n").writerows(rows)


# Zeek and Suricata


def build_conn_frame(flows: list[Flow]) -> pl.DataFrame:
    """Return `flows` with the columns of Zeek's conn.log. A flow's `uid` depends only on its content."""
    schema = {
        name: {float: pl.Float64, int: pl.Int64, str: pl.String}[kind] for name, kind in Flow.__annotations__.items()
    }
    columns = {
        "ts": "time",
        "uid": "C" + pl.struct(pl.all()).hash().cast(pl.String),
        "id.orig_h": "src_ip",
        "id.orig_p": "src_port",
        "id.resp_h": "dst_ip",
        "id.resp_p": "dst_port",
        "proto": "proto",
        "duration": "duration",
        "orig_bytes": "src_payload",
        "resp_bytes": "dst_payload",
        "conn_state": "state",
        "history": "history",
        "orig_pkts": "src_packets",
        "orig_ip_bytes": "src_bytes",
        "resp_pkts": "dst_packets",
        "resp_ip_bytes": "dst_bytes",
    }
    return pl.DataFrame(flows, schema=schema, orient="row").select(**columns)


def build_dns_frame(traffic: Traffic) -> pl.DataFrame:
    """Return the queries with the columns of Zeek's dns.log."""
    rows = [
        (
            query.time,
            f"D{index}",
            query.src_ip,
            50_000,
            query.dst_ip,
            53,
            "udp",
            query.name,
            query.query_type,
            query.answers,
        )
        for index, query in enumerate(traffic.queries)
    ]
    names = ("ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto", "query", "qtype_name", "answers")
    return pl.DataFrame(rows, schema=names, orient="row", schema_overrides={"answers": pl.List(pl.String)})


def write_zeek_table(path: Path, frame: pl.DataFrame) -> None:
    with path.open("wb") as file:
        file.write("\t".join([f"#separator \\x09\n#path\t{path.stem}\n#fields", *frame.columns]).encode() + b"\n")
        frame.write_csv(file, include_header=False, separator="\t", null_value="-", float_precision=6)


def write_zeek_tsv(traffic: Traffic, output_directory: Path) -> None:
    write_zeek_table(output_directory / "conn.log", build_conn_frame(traffic.flows))
    if traffic.queries:
        answers = pl.col("answers").list.join(",").replace("", None)
        write_zeek_table(output_directory / "dns.log", build_dns_frame(traffic).with_columns(answers))


def write_zeek_json(traffic: Traffic, output_directory: Path) -> None:
    build_conn_frame(traffic.flows).write_ndjson(output_directory / "conn.log")
    build_dns_frame(traffic).write_ndjson(output_directory / "dns.log")


def build_eve_flow(flow: Flow) -> dict:
    event = {"timestamp": format_time(flow.end_time) + "+0000", "event_type": "flow"}
    event |= {"src_ip": flow.src_ip, "dest_ip": flow.dst_ip, "proto": flow.proto.upper()}
    if flow.proto == "icmp":
        event |= {
            "proto": "IPv6-ICMP" if get_ip_version(flow) == 6 else "ICMP",
            "icmp_type": flow.src_port,
            "icmp_code": 0,
        }
    else:
        event |= {"src_port": flow.src_port, "dest_port": flow.dst_port}
    event["flow"] = {
        "pkts_toserver": flow.src_packets,
        "pkts_toclient": flow.dst_packets,
        "bytes_toserver": flow.src_bytes + _ETHERNET_BYTES * flow.src_packets,
        "bytes_toclient": flow.dst_bytes + _ETHERNET_BYTES * flow.dst_packets,
        "start": format_time(flow.time) + "+0000",
        "end": event["timestamp"],
    }
    if flow.proto == "tcp":
        src_flags, dst_flags = get_tcp_flags(flow)
        flags = {"tcp_flags": src_flags | dst_flags, "tcp_flags_ts": src_flags, "tcp_flags_tc": dst_flags}
        event["tcp"] = {name: f"{value:02x}" for name, value in flags.items()}
    return event


def write_suricata(traffic: Traffic, output_directory: Path) -> None:
    events = list(map(build_eve_flow, traffic.flows))
    for query in traffic.queries:
        event = {"timestamp": format_time(query.time) + "+0000", "event_type": "dns", "proto": "UDP"}
        event |= {"src_ip": query.src_ip, "src_port": 50_000, "dest_ip": query.dst_ip, "dest_port": 53}
        question = {"rrname": query.name, "rrtype": query.query_type}
        answers = [question | {"rdata": address} for address in query.answers]
        events.append(event | {"dns": {"type": "query", **question}})
        events.append(event | {"dns": {"version": 2, "type": "answer", **question, "answers": answers}})
    write_json_lines(output_directory / "eve.json", sorted(events, key=lambda event: event["timestamp"]))


def write_ton_iot(traffic: Traffic, output_directory: Path) -> None:
    """ToN_IoT has Zeek's fields, with times in whole seconds."""
    write_csv(
        output_directory / "flows.csv",
        "ts,src_ip,src_port,dst_ip,dst_port,proto,duration,src_bytes,dst_bytes,conn_state,src_pkts,src_ip_bytes,"
        "dst_pkts,dst_ip_bytes,label,type",
        (
            (
                *(int(flow.time), flow.src_ip, flow.src_port, flow.dst_ip, flow.dst_port, flow.proto, flow.duration),
                *(flow.src_payload, flow.dst_payload, flow.state, flow.src_packets, flow.src_bytes),
                *(flow.dst_packets, flow.dst_bytes, 0, "normal"),
            )
            for flow in traffic.flows
        ),
    )


# Argus


def format_argus_state(flow: Flow) -> str:
    if flow.proto == "icmp":
        return "ECO"
    if flow.proto == "udp":
        return "CON" if flow.dst_packets else "INT"
    src_flags, dst_flags = get_tcp_flags(flow)
    if (src_flags | dst_flags) & (RST | FIN):
        return "RST" if (src_flags | dst_flags) & RST else "FIN"
    return "CON" if flow.dst_packets else "REQ"


def format_argus_flags(flow: Flow) -> str:
    """Return the state as `ra -Z b` prints it."""
    if flow.proto != "tcp":
        return format_argus_state(flow)
    return "_".join(
        "".join(letter for letter, bit in _FLAG_LETTERS.items() if flags & bit) for flags in get_tcp_flags(flow)
    )


def format_argus_key(flow: Flow) -> tuple:
    ports = (f"0x{flow.src_port:04x}", "0x0001") if flow.proto == "icmp" else (flow.src_port, flow.dst_port)
    proto = "ipv6-icmp" if get_protocol_number(flow) == 58 else flow.proto
    start_time = format_time(flow.time, "%Y/%m/%d %H:%M:%S.%f")
    return start_time, f"{flow.duration:.6f}", proto, flow.src_ip, ports[0], "   ->", flow.dst_ip, ports[1]


def count_frame_bytes(flow: Flow) -> tuple[int, int]:
    return flow.src_bytes + _ETHERNET_BYTES * flow.src_packets, flow.dst_bytes + _ETHERNET_BYTES * flow.dst_packets


def write_argus(traffic: Traffic, output_directory: Path) -> None:
    write_csv(
        output_directory / "flows.csv",
        "StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,SrcPkts,DstPkts,SrcBytes,DstBytes",
        (
            (
                *format_argus_key(flow),
                format_argus_state(flow),
                flow.src_packets,
                flow.dst_packets,
                *count_frame_bytes(flow),
            )
            for flow in apply_active_timeout(traffic.flows, 60)
        ),
    )


def write_argus_totals(traffic: Traffic, output_directory: Path) -> None:
    """CTU-13's layout has no packet count for each direction, a record an hour, and is sorted by start time."""
    write_csv(
        output_directory / "flows.binetflow",
        "StartTime,Dur,Proto,SrcAddr,Sport,Dir,DstAddr,Dport,State,TotPkts,TotBytes,SrcBytes",
        (
            (
                *(*format_argus_key(flow), format_argus_flags(flow), flow.src_packets + flow.dst_packets),
                *(sum(count_frame_bytes(flow)), count_frame_bytes(flow)[0]),
            )
            for flow in sorted(apply_active_timeout(traffic.flows, 3600))
        ),
    )


def write_unsw_raw(traffic: Traffic, output_directory: Path) -> None:
    """UNSW-NB15's 49 columns, without a header, and with times in whole seconds."""
    write_csv(
        output_directory / "flows.csv",
        None,
        (
            (
                *(flow.src_ip, get_transport_ports(flow)[0], flow.dst_ip, get_transport_ports(flow)[1], flow.proto),
                *(format_argus_state(flow), flow.duration, flow.src_bytes, flow.dst_bytes, 31, 29, 0, 0, "-", 0, 0),
                *(flow.src_packets, flow.dst_packets, *[0] * 10, int(flow.time), int(flow.end_time), *[0] * 17, "", 0),
            )
            for flow in apply_active_timeout(traffic.flows, 60)
        ),
    )


# NetFlow and IPFIX


def write_nfdump_json(traffic: Traffic, output_directory: Path) -> None:
    records = []
    for flow, flags in split_directions(apply_active_timeout(traffic.flows, 1800)):
        version = get_ip_version(flow)
        record = {"type": "FLOW", "first": format_time(flow.time)[:-3], "last": format_time(flow.end_time)[:-3]}
        record |= {"in_packets": flow.src_packets, "in_bytes": flow.src_bytes, "proto": get_protocol_number(flow)}
        record |= {f"src{version}_addr": flow.src_ip, f"dst{version}_addr": flow.dst_ip}
        if flow.proto == "icmp":
            record |= {"icmp_type": flow.src_port, "icmp_code": 0}
        else:
            letters = "".join(letter if flags & _FLAG_LETTERS[letter] else "." for letter in "APRSF")
            record |= {"src_port": flow.src_port, "dst_port": flow.dst_port, "tcp_flags": f"...{letters}"}
        records.append(record)
    (output_directory / "flows.json").write_text(json.dumps(records))


def write_nfdump_csv(traffic: Traffic, output_directory: Path) -> None:
    """nfdump's default CSV has no TCP flags."""
    write_csv(
        output_directory / "flows.csv",
        "firstSeen,duration,proto,srcAddr,srcPort,dstAddr,dstPort,packets,bytes,flows",
        (
            (
                *(
                    format_time(flow.time, "%Y-%m-%d %H:%M:%S.%f")[:-3],
                    f"{flow.duration:.3f}",
                    get_protocol_number(flow),
                ),
                *(flow.src_ip, get_transport_ports(flow)[0], flow.dst_ip),
                *(flow.src_port * 256 if flow.proto == "icmp" else flow.dst_port, flow.src_packets, flow.src_bytes, 1),
            )
            for flow, _ in split_directions(apply_active_timeout(traffic.flows, 300))
        ),
    )


def write_goflow2(traffic: Traffic, output_directory: Path) -> None:
    records = (
        {
            "type": "IPFIX",
            "sampler_address": "10.0.0.1",
            "time_flow_start_ns": round(flow.time * 1e3) * 10**6,
            "time_flow_end_ns": round(flow.end_time * 1e3) * 10**6,
            "proto": {6: "TCP", 17: "UDP", 1: "ICMP", 58: "IPv6-ICMP"}[get_protocol_number(flow)],
            "src_addr": flow.src_ip,
            "dst_addr": flow.dst_ip,
            "src_port": get_transport_ports(flow)[0],
            "dst_port": get_transport_ports(flow)[1],
            "icmp_type": flow.src_port if flow.proto == "icmp" else 0,
            "tcp_flags": flags,
            "packets": flow.src_packets,
            "bytes": flow.src_bytes,
        }
        for flow, flags in split_directions(apply_active_timeout(traffic.flows, 60))
    )
    write_json_lines(output_directory / "flows.json", records)


def write_netflow_nf(traffic: Traffic, output_directory: Path) -> None:
    """Version 3 of the NF-* data sets, from nProbe with its default timeout."""
    write_csv(
        output_directory / "flows.csv",
        "FLOW_START_MILLISECONDS,FLOW_END_MILLISECONDS,IPV4_SRC_ADDR,L4_SRC_PORT,IPV4_DST_ADDR,L4_DST_PORT,PROTOCOL,"
        "IN_BYTES,OUT_BYTES,IN_PKTS,OUT_PKTS,CLIENT_TCP_FLAGS,SERVER_TCP_FLAGS,FLOW_DURATION_MILLISECONDS",
        (
            (
                *(round(flow.time * 1e3), round(flow.end_time * 1e3), flow.src_ip, get_transport_ports(flow)[0]),
                *(flow.dst_ip, get_transport_ports(flow)[1], get_protocol_number(flow), flow.src_bytes, flow.dst_bytes),
                *(flow.src_packets, flow.dst_packets, *get_tcp_flags(flow), round(flow.duration * 1e3)),
            )
            for flow in apply_active_timeout(traffic.flows, 120)
        ),
    )


# CICFlowMeter


def write_cicflowmeter(traffic: Traffic, output_directory: Path, time_pattern: str = "%d/%m/%Y %I:%M:%S %p") -> None:
    """CICFlowMeter ends a flow after two minutes, and has no protocol number for ICMP."""
    rows = []
    for flow in apply_active_timeout(traffic.flows, 120):
        flags = get_tcp_flags(flow)[0] | get_tcp_flags(flow)[1]
        header_bytes = {"tcp": 32, "udp": 8, "icmp": 0}[flow.proto]
        src_port, dst_port = get_transport_ports(flow)
        rows.append(
            (
                *(flow.src_ip, src_port, flow.dst_ip, dst_port, get_protocol_number(flow) * (flow.proto != "icmp")),
                *(format_time(flow.time, time_pattern), round(flow.duration * 1e6), flow.src_packets, flow.dst_packets),
                *(flow.src_payload, flow.dst_payload, header_bytes * flow.src_packets, header_bytes * flow.dst_packets),
                *(int(flags & FIN > 0), int(flags & RST > 0), 0, "BENIGN"),
            )
        )
    header = (
        " Source IP, Source Port, Destination IP, Destination Port, Protocol, Timestamp, Flow Duration,"
        " Total Fwd Packets, Total Backward Packets,Total Length of Fwd Packets, Total Length of Bwd Packets,"
        " Fwd Header Length, Bwd Header Length,FIN Flag Count, RST Flag Count, Flow IAT Mean, Label"
    )
    write_csv(output_directory / "flows.csv", header, rows)


def write_cicflowmeter_minutes(traffic: Traffic, output_directory: Path) -> None:
    """Most files of CICIDS2017 have times in whole minutes."""
    write_cicflowmeter(traffic, output_directory, "%d/%m/%Y %H:%M")


# Packet captures


def build_frame_headers(flow: Flow, flags: int, ip_bytes: int) -> bytes:
    """Return the Ethernet, IP and transport headers of a packet of `ip_bytes` from the source of `flow`."""
    family = socket.AF_INET6 if get_ip_version(flow) == 6 else socket.AF_INET
    addresses = socket.inet_pton(family, flow.src_ip) + socket.inet_pton(family, flow.dst_ip)
    if get_ip_version(flow) == 4:
        network = struct.pack("!HBBHHHBBH", 0x0800, 0x45, 0, ip_bytes, 0, 0, 64, get_protocol_number(flow), 0)
        segment_bytes = ip_bytes - 20
    else:
        segment_bytes = ip_bytes - 40
        network = struct.pack("!HIHBB", 0x86DD, 6 << 28, segment_bytes, get_protocol_number(flow), 64)
    if flow.proto == "tcp":
        transport = struct.pack("!HHIIBBHHH12x", flow.src_port, flow.dst_port, 1, 1, 8 << 4, flags, 65_535, 0, 0)
    elif flow.proto == "udp":
        transport = struct.pack("!HHHH", flow.src_port, flow.dst_port, segment_bytes, 0)
    else:
        transport = struct.pack("!B7x", flow.src_port)
    return bytes(12) + network + addresses + transport


def write_pcap(traffic: Traffic, output_directory: Path) -> None:
    """Write each direction's packets evenly over the flow's duration. Payloads are zeros, so there are no names."""
    packets = []
    for flow, flags in split_directions(traffic.flows):
        ip_bytes = min(round(flow.src_bytes / flow.src_packets), _MAX_IP_BYTES)
        is_reply = flow.src_port < flow.dst_port
        for index in range(flow.src_packets):
            packet_flags = flags & ~SYN if flags != SYN else SYN
            if index < flow.src_packets - 1:
                packet_flags &= ~(FIN | RST)
            if index == 0 and flags & SYN:
                packet_flags = flags & (SYN | ACK) if is_reply else SYN
            time = flow.time + flow.duration * index / max(flow.src_packets - 1, 1)
            packets.append(
                (time, build_frame_headers(flow, packet_flags, ip_bytes).ljust(_ETHERNET_BYTES + ip_bytes, b"\0"))
            )
    with (output_directory / "flows.pcap").open("wb") as file:
        file.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65_535, 1))
        for time, frame in sorted(packets, key=lambda packet: packet[0]):
            file.write(struct.pack("<IIII", *divmod(round(time * 1e6), 10**6), len(frame), len(frame)) + frame)


WRITERS = {
    writer.__name__.removeprefix("write_"): writer
    for writer in (
        write_zeek_tsv,
        write_zeek_json,
        write_suricata,
        write_ton_iot,
        write_argus,
        write_argus_totals,
        write_unsw_raw,
        write_nfdump_json,
        write_nfdump_csv,
        write_goflow2,
        write_netflow_nf,
        write_cicflowmeter,
        write_cicflowmeter_minutes,
        write_pcap,
    )
}
