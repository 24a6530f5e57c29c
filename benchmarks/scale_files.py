"""Flow files of any length in each format: a real file repeated where one exists, and otherwise synthetic flows."""

import itertools
import json
import struct

from reference import get_data_path

from flowsieve.demo import simulate_flows

UTF8_BOM = b"\xef\xbb\xbf"
SAMPLE_FILES = {
    "zeek-tsv": ("sensors/zeek-conn.log", lambda line: not line.startswith(b"#")),
    "zeek-json": ("sensors/zeek-conn.json", bool),
    "iot23": ("iot23/conn.log.labeled", lambda line: not line.startswith(b"#")),
    "suricata": ("sensors/suricata-eve.json", lambda line: b'"event_type":"flow"' in line),
    "argus": ("sensors/argus.binetflow", lambda line: line[:1].isdigit() and b",man," not in line),
    "nfdump": ("sensors/nfdump.csv", lambda line: line.startswith(b"20")),
    "cicflowmeter": ("cicids2017/train.csv", lambda line: line[:1].isdigit()),
    "unsw-nb15": ("unsw-nb15/raw-20000.csv", lambda line: line.lstrip(UTF8_BOM)[:1].isdigit()),
    "nsl-kdd": ("nsl-kdd/KDDTrain+.txt", bool),
}
"""By format, a real file and a predicate that identifies its flow lines."""
START_TIME = 1_767_225_600
"""2026-01-01, in seconds since the epoch."""

# Magic number, version 2.4, time zone, accuracy, snapshot length and the Ethernet link type.
PCAP_HEADER = struct.pack("<IHHIIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)
MAC_ADDRESSES = bytes(12)
IPV4_ETHERTYPE = 0x0800
IPV4_VERSION_AND_HEADER_LENGTH = 0x45
IPV4_HEADER_BYTES = 20
TIME_TO_LIVE = 64
UDP_PROTOCOL = 17
UDP_HEADER_BYTES = 8


def repeat_sample_file(format_name, row_count):
    """Yield the header lines of the format's sample file, then cycle through its flows for `row_count` lines."""
    file_name, is_flow = SAMPLE_FILES[format_name]
    lines = get_data_path(file_name).read_bytes().splitlines(keepends=True)
    if not file_name.endswith(".json"):
        yield from itertools.takewhile(lambda line: not is_flow(line), lines)
    flow_lines = (line.removeprefix(UTF8_BOM) for line in lines if is_flow(line))
    yield from itertools.islice(itertools.cycle(flow_lines), row_count)


def generate_nfdump_json(row_count):
    """Yield one JSON array, with a line for each field."""
    records = json.loads(get_data_path("sensors/nfdump.json").read_bytes())
    encoded_records = [json.dumps(record, indent="\t").encode() for record in records]
    for index, encoded_record in zip(range(row_count), itertools.cycle(encoded_records)):
        yield (b",\n" if index else b"[\n") + encoded_record
    yield b"\n]\n"


def get_endpoints(flow_index, is_reply=False):
    """Return `(address, port)` for the source and for the destination of one direction of a synthetic flow."""
    client = f"10.1.{flow_index % 200}.{flow_index % 251}", 1024 + flow_index % 60_000
    server = f"192.0.2.{flow_index % 97}", 443
    return (server, client) if is_reply else (client, server)


def generate_goflow2(row_count):
    """Yield JSON lines in which records 2n and 2n + 1 are the two directions of flow n."""
    for record_index in range(row_count):
        flow_index, is_reply = divmod(record_index, 2)
        start_ns = START_TIME * 10**9 + flow_index * 10**6 + is_reply * 10**7
        (src_addr, src_port), (dst_addr, dst_port) = get_endpoints(flow_index, is_reply)
        record = {
            "sampler_address": "10.0.0.1",
            "time_flow_start_ns": start_ns,
            "time_flow_end_ns": start_ns + 10**8,
            "src_addr": src_addr,
            "src_port": src_port,
            "dst_addr": dst_addr,
            "dst_port": dst_port,
            "proto": "TCP",
            "tcp_flags": 27,
            "packets": 5 + flow_index % 9,
            "bytes": 900 + record_index % 999,
        }
        yield json.dumps(record).encode() + b"\n"


def generate_netflow_nf(row_count):
    yield b"IPV4_SRC_ADDR,L4_SRC_PORT,IPV4_DST_ADDR,L4_DST_PORT,PROTOCOL,L7_PROTO,IN_BYTES,OUT_BYTES,IN_PKTS,OUT_PKTS,"
    yield b"TCP_FLAGS,FLOW_DURATION_MILLISECONDS,Label,Attack\n"
    for index in range(row_count):
        (src_addr, src_port), (dst_addr, dst_port) = get_endpoints(index)
        counters = f"{900 + index % 999},{700 + index % 4001},{5 + index % 9},{4 + index % 7},27,{index % 5000}"
        yield f"{src_addr},{src_port},{dst_addr},{dst_port},6,91.0,{counters},0,Benign\n".encode()


def build_udp_frame(source, destination, payload_size):
    """Return an Ethernet frame between two `(address, port)` endpoints, with zeros as payload and checksums."""
    source_ip, destination_ip = (bytes(map(int, address.split("."))) for address, _ in (source, destination))
    udp_length = UDP_HEADER_BYTES + payload_size
    ip_header = struct.pack(
        "!BxH4xBB2x4s4s",
        IPV4_VERSION_AND_HEADER_LENGTH,
        IPV4_HEADER_BYTES + udp_length,
        TIME_TO_LIVE,
        UDP_PROTOCOL,
        source_ip,
        destination_ip,
    )
    udp_header = struct.pack("!HHH2x", source[1], destination[1], udp_length)
    return MAC_ADDRESSES + struct.pack("!H", IPV4_ETHERTYPE) + ip_header + udp_header + bytes(payload_size)


def generate_capture(row_count):
    """Yield a pcap file with a UDP request and its reply for each flow, at 1,000 flows per second."""
    yield PCAP_HEADER
    for flow_index in range(row_count):
        seconds, milliseconds = divmod(flow_index, 1000)
        for is_reply, payload_size in enumerate((30 + flow_index % 9, 60 + flow_index % 99)):
            frame = build_udp_frame(*get_endpoints(flow_index, is_reply), payload_size)
            microseconds = 1000 * milliseconds + is_reply
            yield struct.pack("<IIII", START_TIME + seconds, microseconds, len(frame), len(frame)) + frame


GENERATORS = {
    "nfdump-json": generate_nfdump_json,
    "goflow2": generate_goflow2,
    "netflow-nf": generate_netflow_nf,
    "capture": generate_capture,
}
FORMATS = ("csv", "parquet", *SAMPLE_FILES, *GENERATORS)


def write_flow_file(format_name, row_count, output_directory, seed=1):
    """Write `row_count` rows in one of FORMATS, and return the path. `seed` applies to csv and parquet."""
    path = output_directory / f"{row_count}.{format_name}"
    if format_name == "csv":
        simulate_flows(row_count, seed).write_csv(path)
    elif format_name == "parquet":
        simulate_flows(row_count, seed).write_parquet(path)
    else:
        generator = GENERATORS.get(format_name)
        with path.open("wb") as file:
            file.writelines(generator(row_count) if generator else repeat_sample_file(format_name, row_count))
    return path
