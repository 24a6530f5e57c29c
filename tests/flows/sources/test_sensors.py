"""The same capture through Suricata, Argus, nfdump and nfstream gives the same portable features."""

import os
import shutil
import subprocess

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.flows.name_samples import read_names
from tests.flows.samples import read_flows, write_file
from tests.flows.sources.captures import (
    ACK,
    FIN,
    PSH,
    REPLY,
    REQUEST,
    SYN,
    make_ethernet_frames,
    make_ipv4_packet,
    make_ipv6_packet,
    make_mixed_segments,
    make_pcap,
    make_tcp_segments,
    make_udp_segments,
)
from tests.flows.sources.encapsulations import TAGS, TUNNELS, clear_ip_length, make_fragments, make_frame

SURICATA_CONFIG = "%YAML 1.1\n---\noutputs:\n  - eve-log: {enabled: yes, filename: flows, types: [flow, dns, http]}\n"
SURICATA_COMMAND = "suricata -c suricata.yaml -r capture -l . -k none -S /dev/null --runmode single"
ARGUS_FIELDS = "stime dur proto saddr sport daddr dport state spkts dpkts sbytes dbytes"
SENSOR_COMMANDS = {
    "suricata": SURICATA_COMMAND,
    "suricata netflow": f"sed -i 's/flow, dns/netflow, dns/' suricata.yaml && {SURICATA_COMMAND}",
    "argus": "argus -X -S 3600 -r capture -w records"
    f" && ra -X -r records -n -u -p 6 -Z b -c , -s {ARGUS_FIELDS} - ip >flows",
    "nfpcapd": "mkdir records && nfpcapd -r capture -w records && nfdump -R records -o json >flows",
}
KEY_COLUMNS = ["@src_ip", "@src_port", "@dst_ip", "flow.dst_port", "flow.proto"]
EXACT_COLUMNS = ["flow.state", "flow.src_packets", "flow.dst_packets", "flow.src_bytes", "flow.dst_bytes"]

CONNECTION_STEPS = [
    *[(REQUEST, SYN, 0), (REPLY, SYN | ACK, 0), (REQUEST, ACK, 0), (REQUEST, PSH | ACK, 100), (REPLY, PSH | ACK, 600)],
    *[(REQUEST, FIN | ACK, 0), (REPLY, FIN | ACK, 0), (REQUEST, ACK, 0)],
]
CONNECTION = ("closed", 5, 3, 300, 720)
SHARED_ENCAPSULATIONS = {
    "suricata": [
        *["802.1Q", "802.1ad", "802.1ah", "VN-Tag", "FabricPath", "MPLS", "pseudowire", "PPPoE"],
        *["ERSPAN I", "ERSPAN II", "GRE", "GRE, options", "GRE, routing", "GRE, NVGRE"],
        *["VXLAN", "Geneve", "Geneve, options", "IP-in-IP, over IPv6"],
    ],
    "argus": [
        *["802.1Q", "MPLS", "pseudowire, no control word", "PPPoE", "LLC/SNAP", "ERSPAN II"],
        *["GRE", "GRE, options", "GRE, routing", "GRE, NVGRE"],
    ],
}
"""Those that each sensor decodes with its default settings."""


def run_sensor(sensor, capture, output_directory):
    if not shutil.which(sensor.split()[0]):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"install {sensor}")
    shutil.copy(capture, output_directory / "capture")
    write_file(output_directory, SURICATA_CONFIG, "suricata.yaml")
    subprocess.run(
        SENSOR_COMMANDS[sensor], shell=True, cwd=output_directory, check=True, capture_output=True, timeout=60
    )
    return sort_flows(read_flows(output_directory / "flows")[0])


def sort_flows(frame):
    return frame.sort(KEY_COLUMNS)


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return write_file(
        tmp_path_factory.mktemp("capture"), make_pcap(make_ethernet_frames(make_mixed_segments())), "no-extension"
    )


@pytest.fixture(scope="module")
def expected_flows(capture):
    return sort_flows(read_flows(capture)[0])


@pytest.fixture(scope="module")
def expected_public_flows(data):
    return sort_flows(read_flows(data / "sensors/wikipedia.pcap")[0])


def test_capture_gives_expected_portable_features(expected_flows):
    assert expected_flows.select(*EXACT_COLUMNS, "flow.duration").rows() == [
        ("open", 1, 1, 84, 84, 0.01),
        ("closed", 4, 3, 260, 1020, 0.06),
        ("reset", 4, 2, 260, 980, 0.05),
        ("open", 3, 2, 220, 980, 0.04),
        ("reset", 1, 1, 40, 40, 0.01),
        ("unanswered", 1, 0, 40, 0, 0),
        ("open", 1, 1, 58, 228, 0.01),
        ("unanswered", 1, 0, 58, 0, 0),
    ]


@pytest.mark.parametrize("sensor", SENSOR_COMMANDS)
def test_sensor_matches_nfstream_on_synthetic_capture(sensor, capture, expected_flows, tmp_path):
    features = pl.col("^flow[.].*$")
    assert_frame_equal(run_sensor(sensor, capture, tmp_path).select(features), expected_flows.select(features))


@pytest.mark.parametrize("sensor", SENSOR_COMMANDS)
def test_sensor_matches_nfstream_on_public_capture(sensor, data, expected_public_flows, tmp_path):
    flows = run_sensor(sensor, data / "sensors/wikipedia.pcap", tmp_path)
    joined = expected_public_flows.join(flows, on=KEY_COLUMNS)
    assert flows.height == expected_public_flows.height == 34
    assert joined.height == 34
    for name in EXACT_COLUMNS:
        assert joined[name].to_list() == joined[f"{name}_right"].to_list()
    assert (joined["flow.duration"] - joined["flow.duration_right"]).abs().max() <= 0.00101


def test_suricata_gives_one_query_per_dns_flow(data, tmp_path):
    flows = run_sensor("suricata", data / "sensors/wikipedia.pcap", tmp_path)
    names = read_names(tmp_path / "flows")
    dns_flows = flows.filter(pl.col("flow.dst_port") == 53)
    dns_names = names.filter(protocol="dns")
    assert dns_names["query_type"].count() == dns_flows.height > 0
    assert set(dns_names.select("@src_ip", "@dst_ip").rows()) == set(dns_flows.select("@src_ip", "@dst_ip").rows())
    answers = set(dns_names.explode("answers").drop_nulls("answers").select("name", "answers").rows())
    assert answers and answers <= set(names.filter(protocol="http").select("name", "@dst_ip").rows())


def make_connection(client_port):
    return list(map(make_ipv4_packet, make_tcp_segments(client_port, *CONNECTION_STEPS)))


@pytest.mark.parametrize("sensor", SHARED_ENCAPSULATIONS)
def test_sensor_finds_the_same_flows_under_tags_and_in_tunnels(sensor, tmp_path):
    """Bytes are not compared: both sensors count a part of the encapsulation."""
    frames = [
        TAGS[name](packet) if name in TAGS else make_frame(TUNNELS[name](packet))
        for client_port, name in enumerate(SHARED_ENCAPSULATIONS[sensor], 41000)
        for packet in make_connection(client_port)
    ]
    capture = write_file(tmp_path, make_pcap(frames), "encapsulated.pcap")
    flows = sort_flows(read_flows(capture)[0])
    assert flows.select(EXACT_COLUMNS).rows() == [CONNECTION] * len(SHARED_ENCAPSULATIONS[sensor])
    columns = [*KEY_COLUMNS, "flow.state", "flow.src_packets", "flow.dst_packets", "flow.duration"]
    inner_flows = run_sensor(sensor, capture, tmp_path).filter(pl.col("flow.proto") == "tcp")
    assert_frame_equal(inner_flows.select(columns), flows.select(columns))


def test_sensors_differ_only_as_documented_on_fragments_offload_and_one_sided_tags(tmp_path):
    request, reply = map(make_ipv4_packet, make_udp_segments(41000, 32, 3000))
    is_reply_flags = [is_reply for is_reply, _, _ in CONNECTION_STEPS]
    frames = [
        *map(make_frame, [request, *reversed(make_fragments(reply, 1480))]),
        *map(make_frame, make_connection(41001), ["8100 000a" * is_reply for is_reply in is_reply_flags]),
        *(make_frame(clear_ip_length(packet) if len(packet) > 40 else packet) for packet in make_connection(41002)),
        *(make_frame(clear_ip_length(make_ipv6_packet(segment))) for segment in make_udp_segments(41003, 32, 92)),
    ]
    capture = write_file(tmp_path, make_pcap(frames), "mirror.pcap")

    def list_counters(flows):
        return flows.sort("@src_port").filter(pl.col("@src_port") >= 41000).select(EXACT_COLUMNS).rows()

    fragmented, offloaded_ipv6 = ("open", 1, 3, 60, 3068), ("open", 1, 1, 80, 140)
    assert list_counters(read_flows(capture)[0]) == [fragmented, CONNECTION, CONNECTION, offloaded_ipv6]
    without_offloaded = ("closed", 4, 2, 160, 80)
    with_tag_bytes = ("closed", 5, 3, 300, 732)
    argus_counters = list_counters(run_sensor("argus", capture, tmp_path))
    assert argus_counters == [fragmented, with_tag_bytes, without_offloaded, offloaded_ipv6]
    reassembled, untagged_side = ("open", 1, 1, 60, 3028), ("closed", 5, 0, 300, 0)
    assert list_counters(run_sensor("suricata", capture, tmp_path)) == [reassembled, untagged_side, without_offloaded]
