"""The portable features of Zeek and Suricata records without flowsieve, for well-formed records only."""

from datetime import datetime

_ETHERNET_HEADER_BYTES = 14
_TCP_FIN = 0x01
_TCP_RST = 0x04
_ZEEK_STATES = {
    **dict.fromkeys(("S0", "S1", "OTH"), "open"),
    **dict.fromkeys(("SF", "S2", "S3", "SH", "SHR"), "closed"),
}


def read_sensor_flows(records):
    """Return the id and the features of each flow among `records`, which are all of Zeek or all of Suricata."""
    if "uid" in records[0]:
        return list(map(_read_zeek_flow, records))
    return [_read_suricata_flow(record) for record in records if record["event_type"] == "flow"]


def _read_zeek_flow(record):
    state = _ZEEK_STATES.get(record["conn_state"], "reset")
    counters = record["orig_pkts"], record["resp_pkts"], record["orig_ip_bytes"], record["resp_ip_bytes"]
    return _build_flow(record["uid"], record["proto"], state, record.get("duration", 0), *counters)


def _read_suricata_flow(record):
    flow = record["flow"]
    state = "open"
    if tcp := record.get("tcp"):
        src_flags, dst_flags = int(tcp["tcp_flags_ts"], 16), int(tcp["tcp_flags_tc"], 16)
        if (src_flags | dst_flags) & _TCP_RST and not src_flags & dst_flags & _TCP_FIN:
            state = "reset"
        elif (src_flags | dst_flags) & _TCP_FIN:
            state = "closed"
    duration = (datetime.fromisoformat(flow["end"]) - datetime.fromisoformat(flow["start"])).total_seconds()
    src_packets, dst_packets = flow["pkts_toserver"], flow["pkts_toclient"]
    src_bytes = flow["bytes_toserver"] - _ETHERNET_HEADER_BYTES * src_packets
    dst_bytes = flow["bytes_toclient"] - _ETHERNET_HEADER_BYTES * dst_packets
    counters = src_packets, dst_packets, src_bytes, dst_bytes
    return _build_flow(record["flow_id"], record["proto"].lower(), state, duration, *counters)


def _build_flow(flow_id, protocol, state, duration, src_packets, dst_packets, src_bytes, dst_bytes):
    if protocol != "tcp":
        state = "open"
    duration = round(duration, 3)
    rate_seconds = duration or 0.001
    packet_count = src_packets + dst_packets
    byte_count = src_bytes + dst_bytes
    return {
        "id": flow_id,
        "flow.proto": "icmp" if "icmp" in protocol else protocol,
        "flow.state": "unanswered" if state == "open" and not dst_packets else state,
        "flow.duration": duration,
        "flow.src_packets": src_packets,
        "flow.dst_packets": dst_packets,
        "flow.src_bytes": src_bytes,
        "flow.dst_bytes": dst_bytes,
        "flow.src_mean_bytes": src_packets and src_bytes / src_packets,
        "flow.dst_mean_bytes": dst_packets and dst_bytes / dst_packets,
        "flow.packets_per_second": packet_count / rate_seconds,
        "flow.bytes_per_second": byte_count / rate_seconds,
        "flow.src_packet_share": packet_count and src_packets / packet_count,
        "flow.src_byte_share": byte_count and src_bytes / byte_count,
    }
