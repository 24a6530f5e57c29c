"""One-way records as each collector writes them, from one description, for the tests of NAT, events and duplicates."""

from tests.flows.samples import EVE_FLOW, make_goflow_record, read_flows, to_json_lines, write_file

INSIDE = ("10.0.0.5", 50001)
PUBLIC = ("203.0.113.1", 61001)
SERVER = ("198.51.100.20", 443)
BACKEND = ("172.16.0.9", 8443)
UNSET = ("0.0.0.0", 0)
ENDPOINT_COLUMNS = ("@src_ip", "@src_port", "@dst_ip", "@dst_port")
COUNTER_COLUMNS = ("flow.src_packets", "flow.dst_packets", "flow.src_bytes", "flow.dst_bytes")
REQUEST = {"start": "00.000", "packets": 8, "size": 924}
REPLY = {"start": "00.020", "packets": 7, "size": 4372}
COUNTERS = (8, 7, 924, 4372)


def _name_endpoints(names, *endpoints):
    """Return the addresses and ports of `endpoints` under the space-separated `names`. None leaves one out."""
    values = [value for endpoint in endpoints for value in endpoint or (None, None)]
    return {name: value for name, value in zip(names.split(), values, strict=True) if value is not None}


def make_nfdump_record(*endpoints, start="00.000", packets=8, size=924, **extra_fields):
    """`endpoints` are the source, the destination, and optionally both after translation."""
    version = 6 if ":" in endpoints[0][0] else 4
    names = "src{0}_addr src_port dst{0}_addr dst_port src{0}_xlt_ip src_xlt_port dst{0}_xlt_ip dst_xlt_port"
    record = {"type": "FLOW", "first": f"2026-01-05T10:00:{start}", "last": "2026-01-05T10:00:01.500", "proto": 6}
    record |= {"in_packets": packets, "in_bytes": size, "tcp_flags": "...AP.SF"}
    return record | _name_endpoints(names.format(version), *(*endpoints, None, None)[:4]) | extra_fields


def make_nfdump_csv_record(*endpoints, start, packets, size):
    names = "srcAddr srcPort dstAddr dstPort srcXIP srcXPort dstXIP dstXPort"
    record = {"firstSeen": f"2026-01-05 10:00:{start}", "duration": 1, "proto": 6, "packets": packets, "bytes": size}
    return record | _name_endpoints(names, *endpoints)


def make_mapped_goflow_record(source, destination, *translated, start, packets, size):
    names = "postNATSourceIPv4Address postNAPTSourceTransportPort"
    names += " postNATDestinationIPv4Address postNAPTDestinationTransportPort"
    record = make_goflow_record(*source, *destination, float(start), 1.5, packets, size, flags=27)
    return record | _name_endpoints(names, *translated)


def make_pmacct_record(*endpoints, start, packets, size):
    names = "ip_src port_src ip_dst port_dst post_nat_ip_src post_nat_port_src post_nat_ip_dst post_nat_port_dst"
    record = {"event_type": "purge", "ip_proto": "tcp", "packets": packets, "bytes": size}
    record |= {"timestamp_start": f"2026-01-05 10:00:{start}000", "timestamp_end": "2026-01-05 10:00:01.500000"}
    return record | _name_endpoints(names, *endpoints)


def make_nprobe_record(*endpoints, start, packets, size):
    names = "IPV4_SRC_ADDR L4_SRC_PORT IPV4_DST_ADDR L4_DST_PORT POST_NAT_SRC_IPV4_ADDR POST_NAPT_SRC_TRANSPORT_PORT"
    names += " POST_NAT_DST_IPV4_ADDR POST_NAPT_DST_TRANSPORT_PORT"
    record = {"PROTOCOL": 6, "IN_PKTS": packets, "IN_BYTES": size, "OUT_PKTS": 0, "OUT_BYTES": 0}
    record |= {"FIRST_SWITCHED": 1767607200 + int(float(start)), "LAST_SWITCHED": 1767607201}
    return record | _name_endpoints(names, *endpoints)


def make_eve_events(flow_id, client=INSIDE, server=SERVER):
    """Return a `flow` event and its two `netflow` events."""
    names = "src_ip src_port dest_ip dest_port"
    flow_event = EVE_FLOW | {"flow_id": flow_id} | _name_endpoints(names, client, server)
    counters = flow_event["flow"]
    events = [flow_event]
    for endpoints, direction in (((client, server), "toserver"), ((server, client), "toclient")):
        netflow = {"pkts": counters[f"pkts_{direction}"], "bytes": counters[f"bytes_{direction}"]}
        netflow |= {"start": counters["start"], "end": counters["end"]}
        event = {"timestamp": EVE_FLOW["timestamp"], "flow_id": flow_id, "event_type": "netflow", "proto": "TCP"}
        events.append(event | _name_endpoints(names, *endpoints) | {"netflow": netflow, "tcp": {"tcp_flags": "1b"}})
    return events


def make_vpc_record(source, destination, interface="eni-a", start=0, packets=8, size=924, **extra_fields):
    """Return a record of a one-minute window that begins `start` seconds after 10:00."""
    record = {"version": 2, "account-id": "000000000000", "interface-id": interface}
    record |= {"srcaddr": source[0], "dstaddr": destination[0], "srcport": source[1], "dstport": destination[1]}
    record |= {"protocol": 6, "packets": packets, "bytes": size, "start": 1767607200 + start, "end": 1767607259 + start}
    return record | {"action": "ACCEPT", "log-status": "OK"} | extra_fields


def to_table(records, delimiter=" ", has_header=True):
    rows = [*[records[0]] * has_header, *(record.values() for record in records)]
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def read_rows(directory, records, columns=(*ENDPOINT_COLUMNS, *COUNTER_COLUMNS)):
    """Return `columns` of each flow in `records`, which are text or dictionaries. None may be rejected."""
    frame, rejections = read_flows(
        write_file(directory, records if isinstance(records, str) else to_json_lines(*records))
    )
    assert rejections == []
    return frame.select(columns).rows()
