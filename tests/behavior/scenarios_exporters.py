"""Simulated traffic as routers, firewalls and clouds export it. The writers are like those of scenarios_formats.py."""

import ipaddress
import random
import zlib
from collections import defaultdict
from pathlib import Path

from tests.behavior.scenarios import HOME_NETWORKS, Flow, Traffic
from tests.behavior.scenarios_formats import (
    ACK,
    FIN,
    RST,
    SYN,
    apply_active_timeout,
    build_eve_flow,
    format_time,
    get_ip_version,
    get_protocol_number,
    get_transport_ports,
    split_directions,
    write_json_lines,
)

_HOME_NETWORKS = list(map(ipaddress.ip_network, HOME_NETWORKS))
_PUBLIC_ADDRESS = "203.0.113.1"
_AGGREGATION_SECONDS = 60
_DELIVERY_SECONDS = 300


def is_home(address: str) -> bool:
    return any(ipaddress.ip_address(address) in network for network in _HOME_NETWORKS)


def write_suricata_netflow(traffic: Traffic, output_directory: Path) -> None:
    """Both directions have the times of the whole flow."""
    events = []
    for flow_id, flow in enumerate(traffic.flows):
        whole_flow = build_eve_flow(flow)
        times = {name: whole_flow["flow"][name] for name in ("start", "end")}
        for record, flags in split_directions([flow]):
            event = build_eve_flow(record) | {"event_type": "netflow", "flow_id": flow_id}
            counters = event.pop("flow")
            event["netflow"] = {"pkts": counters["pkts_toserver"], "bytes": counters["bytes_toserver"], **times}
            events.append(event | ({"tcp": {"tcp_flags": f"{flags:02x}"}} if "tcp" in event else {}))
    write_json_lines(output_directory / "eve.json", events)


def write_goflow(traffic: Traffic, output_directory: Path) -> None:
    """GoFlow has whole seconds, and here the reply comes first."""
    records = (
        {"Type": "NETFLOW_V9", "TimeFlowStart": int(flow.time), "TimeFlowEnd": int(flow.end_time)}
        | {"SrcAddr": flow.src_ip, "DstAddr": flow.dst_ip, "Proto": get_protocol_number(flow), "TCPFlags": flags}
        | dict(zip(("SrcPort", "DstPort"), get_transport_ports(flow), strict=True))
        | {"IcmpType": flow.src_port * (flow.proto == "icmp"), "Packets": flow.src_packets, "Bytes": flow.src_bytes}
        for whole_flow in apply_active_timeout(traffic.flows, 60)
        for flow, flags in reversed(list(split_directions([whole_flow])))
    )
    write_json_lines(output_directory / "flows.json", records)


def write_pmacct_behind_nat(traffic: Traffic, output_directory: Path) -> None:
    """The router translates the address and the port of every IPv4 connection that leaves the home network."""
    records = []
    for index, whole_flow in enumerate(apply_active_timeout(traffic.flows, 300)):
        is_outbound = get_ip_version(whole_flow) == 4 and is_home(whole_flow.src_ip) and not is_home(whole_flow.dst_ip)
        public_endpoint = (_PUBLIC_ADDRESS, 0 if whole_flow.proto == "icmp" else 1024 + index % 64000)
        for is_reply, (flow, flags) in enumerate(split_directions([whole_flow])):
            src_port, dst_port = get_transport_ports(flow)
            source, destination, nat_source, nat_destination = (
                (flow.src_ip, src_port),
                (flow.dst_ip, dst_port),
                ("", 0),
                ("", 0),
            )
            if is_outbound and is_reply:
                destination, nat_destination = public_endpoint, destination
            elif is_outbound:
                nat_source = public_endpoint
            record = {"event_type": "purge", "ip_proto": str(get_protocol_number(flow)), "tcp_flags": str(flags)}
            for template, endpoint in (
                *(("{}_src", source), ("{}_dst", destination)),
                *(("post_nat_{}_src", nat_source), ("post_nat_{}_dst", nat_destination)),
            ):
                record |= {template.format("ip"): endpoint[0], template.format("port"): endpoint[1]}
            record |= {"timestamp_start": f"{flow.time:.6f}", "timestamp_end": f"{flow.end_time:.6f}"}
            records.append(record | {"packets": flow.src_packets, "bytes": flow.src_bytes})
    write_json_lines(output_directory / "flows.json", records)


def write_firewall_events(traffic: Traffic, output_directory: Path) -> None:
    """nfdump's JSON of NSEL. The firewall denies every connection that would be unanswered."""
    records = []
    for flow in traffic.flows:
        version = get_ip_version(flow)
        record = {"type": "EVENT", "first": format_time(flow.time)[:-3], "last": "1970-01-01T00:00:00.000"}
        record |= {"in_packets": 0, "in_bytes": 0, "proto": get_protocol_number(flow)}
        record |= {f"src{version}_addr": flow.src_ip, f"dst{version}_addr": flow.dst_ip, "t_event": record["first"]}
        port_names = ("icmp_type", "icmp_code") if flow.proto == "icmp" else ("src_port", "dst_port")
        record |= dict(zip(port_names, (flow.src_port, flow.dst_port), strict=True))
        if not flow.dst_packets:
            records.append(record | {"event": "DENIED", "first": record["last"]})
            continue
        counters = {"in_packets": flow.src_packets, "in_bytes": flow.src_bytes, "out_packets": flow.dst_packets}
        counters |= {"out_bytes": flow.dst_bytes, "t_event": format_time(flow.end_time)[:-3]}
        records += [record | {"event": "CREATE"}, record | counters | {"event": "DELETE"}]
    write_json_lines(output_directory / "flows.json", records)


def write_aws_vpc(traffic: Traffic, output_directory: Path, has_flags: bool = False) -> None:
    """Each home host's interface logs its traffic in windows of its own, and each delivery is in random order."""
    totals: defaultdict[tuple, list[int]] = defaultdict(lambda: [0, 0, 0])
    for flow, flags in split_directions(apply_active_timeout(traffic.flows, _AGGREGATION_SECONDS)):
        for host in filter(is_home, (flow.src_ip, flow.dst_ip)):
            interface = zlib.crc32(host.encode())
            start = int(flow.time - (flow.time - interface) % _AGGREGATION_SECONDS)
            counters = totals[
                start, interface, flow.src_ip, flow.dst_ip, *get_transport_ports(flow), get_protocol_number(flow)
            ]
            counters[:] = (
                counters[0] + flow.src_packets,
                counters[1] + flow.src_bytes,
                counters[2] | _get_vpc_flags(flow, flags),
            )
    generator = random.Random(0)
    lines = ["version account-id interface-id srcaddr dstaddr srcport dstport protocol packets bytes start end action"]
    lines[0] += " log-status" + " tcp-flags" * has_flags
    for key in sorted(totals, key=lambda key: (key[0] // _DELIVERY_SECONDS, generator.random())):
        start, interface, *five_tuple = key
        packets, size, flags = totals[key]
        cells = [2, "0" * 12, f"eni-{interface:x}", *five_tuple, packets, size, start, start + _AGGREGATION_SECONDS - 1]
        lines.append(" ".join(map(str, [*cells, "ACCEPT", "OK", *[flags] * has_flags])))
    (output_directory / "flows.log").write_text("\n".join(lines) + "\n")


def write_aws_vpc_with_flags(traffic: Traffic, output_directory: Path) -> None:
    write_aws_vpc(traffic, output_directory, has_flags=True)


def _get_vpc_flags(flow: Flow, flags: int) -> int:
    """Return `flags` as AWS reports them: ACK only for a SYN-ACK, which the lower port sends here."""
    return flags & (FIN | SYN | RST | (ACK if flags & SYN and flow.src_port < flow.dst_port else 0))


EXPORTER_WRITERS = {
    writer.__name__.removeprefix("write_"): writer
    for writer in (
        write_suricata_netflow,
        write_goflow,
        write_pmacct_behind_nat,
        write_firewall_events,
        write_aws_vpc,
        write_aws_vpc_with_flags,
    )
}
