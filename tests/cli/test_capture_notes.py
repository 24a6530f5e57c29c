"""Every command reports a capture's undecoded packets and tunnels, and takes --tunnel-endpoint."""

import pytest

from flowsieve.common import InputError
from flowsieve.flows.sources import parse_tunnel_endpoints
from tests.flows.samples import CLIENT_IP, write_file
from tests.flows.sources.captures import make_ipv4_packet, make_mixed_segments, make_pcap
from tests.flows.sources.encapsulations import ARP_FRAME, TUNNEL_IPV4, make_frame, wrap_vxlan
from tests.support import call_cli, read_records

TUNNEL_NOTE = "26 packets decapsulated from the VXLAN tunnel 203.0.113.1 > 203.0.113.2"


@pytest.fixture
def capture(tmp_path):
    frames = [make_frame(wrap_vxlan(make_frame(make_ipv4_packet(segment)))) for segment in make_mixed_segments()]
    return write_file(tmp_path, make_pcap([ARP_FRAME, *frames, ARP_FRAME, ARP_FRAME])[:-1], "mirror.pcap")


@pytest.mark.parametrize("command", ["inspect", "score", "analyze", "replay"])
@pytest.mark.parametrize("endpoints", [None, "203.0.113.0/24", "none"])
def test_command_reports_undecoded_packets_and_tunnels(command, endpoints, capture, request, capfd):
    arguments = [command, capture, *(["--tunnel-endpoint", endpoints] if endpoints else [])]
    if command == "score":
        arguments.insert(1, request.getfixturevalue("probe_model"))
    if command == "replay":
        arguments += request.getfixturevalue("kafka")
    call_cli(*arguments)
    output = " ".join("".join(capfd.readouterr()).split())
    assert "2 packets not decoded: ARP" in output
    assert "1 packets not decoded: the file ends within the last packet" in output
    assert (TUNNEL_NOTE in output) == (endpoints != "none")


@pytest.mark.parametrize(("endpoints", "expected_ip"), [("", CLIENT_IP), ("203.0.113.2,10.0.0.0/8", TUNNEL_IPV4[0])])
def test_replay_takes_the_endpoints_from_the_environment(endpoints, expected_ip, capture, broker, kafka, monkeypatch):
    monkeypatch.setenv("FLOWSIEVE_TUNNEL_ENDPOINT", endpoints)
    call_cli("replay", capture, *kafka)
    assert {record["src_ip"] for record in read_records(broker, "flows")} == {expected_ip}


@pytest.mark.parametrize("values", [["10.0.0.1/8"], ["none", "10.0.0.0/8"], ["example.org"]])
def test_invalid_endpoint_is_refused(values):
    with pytest.raises(InputError, match="--tunnel-endpoint takes addresses or CIDR ranges"):
        parse_tunnel_endpoints(values)
