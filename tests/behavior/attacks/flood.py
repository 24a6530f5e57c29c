"""Simulated floods."""

import itertools

from tests.behavior.attacks.common import ATTACK_TIME, add_background, add_deadline, register_attack
from tests.behavior.scenarios import HOUR, MINUTE, Expected, Traffic

SPOOFED_FLOOD_MEASUREMENTS = {"sources": (11_400, 12_600), "peak_flows_per_second": (900, 1100)}
"""12,000 sources in 12 seconds. A distinct count of that size is an estimate."""


def add_web_server(traffic: Traffic) -> str:
    """Add an hour in which a home web server has a visitor every few seconds, and return its address."""
    _, server_ip = add_background(traffic)
    visitor_ips = traffic.create_remote_ips(300)
    for time in traffic.generate_poisson_times(5, ATTACK_TIME - HOUR, ATTACK_TIME + MINUTE):
        received = traffic.sample_lognormal(30_000)
        traffic.add_session(time, traffic.random.choice(visitor_ips), server_ip, 80, 600, received, 0.4)
    return server_ip


def generate_flood_times(rate: float, seconds: float) -> list[float]:
    return [ATTACK_TIME + index / rate for index in range(round(rate * seconds))]


@register_attack
def simulate_spoofed_syn_flood(traffic):
    """`hping3 -S --rand-source`. The server answers until its backlog is full."""
    server_ip = add_web_server(traffic)
    for index, time in enumerate(generate_flood_times(1000, 12)):
        if index < 512:
            traffic.add_flow(time, traffic.create_remote_ip(), server_ip, 80, "S1", "Sh", (1, 3), duration=3)
        else:
            traffic.add_unanswered(time, traffic.create_remote_ip(), server_ip, 80)
    return add_deadline(Expected("Flood", None, server_ip, measurements=SPOOFED_FLOOD_MEASUREMENTS, spoofable=True))


@register_attack
def simulate_single_source_syn_flood(traffic):
    server_ip, attacker_ip = add_web_server(traffic), traffic.create_remote_ip()
    for time in generate_flood_times(1000, 12):
        traffic.add_unanswered(time, attacker_ip, server_ip, 80)
    return add_deadline(Expected("Flood", attacker_ip, server_ip, spoofable=True))


@register_attack
def simulate_spoofed_udp_flood(traffic):
    server_ip = add_web_server(traffic)
    for time in generate_flood_times(1000, 12):
        traffic.add_datagrams(time, traffic.create_remote_ip(), server_ip, traffic.random.randrange(1, 65_536), 512)
    return add_deadline(Expected("Flood", None, server_ip, measurements=SPOOFED_FLOOD_MEASUREMENTS, spoofable=True))


@register_attack
def simulate_ntp_reflection(traffic):
    """Few flows and many packets: 400 amplifiers send 100,000 packets a second between them."""
    server_ip = add_web_server(traffic)
    for amplifier_ip in traffic.create_remote_ips(400):
        packet_count = round(traffic.vary_value(10_000, 0.5))
        time = ATTACK_TIME + traffic.random.random()
        traffic.add_datagrams(time, amplifier_ip, server_ip, 80, 440 * packet_count, 0, 40, (packet_count, 0), 123)
    return add_deadline(Expected("Flood", None, server_ip, spoofable=True))


@register_attack
def simulate_http_flood(traffic):
    server_ip, bot_ips = add_web_server(traffic), traffic.create_remote_ips(300)
    for time in generate_flood_times(400, 30):
        traffic.add_session(time, traffic.random.choice(bot_ips), server_ip, 80, traffic.vary_value(350), 11_600, 0.8)
    return add_deadline(
        Expected("Flood", None, server_ip, measurements={"sources": (290, 330), "peak_flows_per_second": (360, 440)})
    )


@register_attack
def simulate_single_source_http_flood(traffic):
    """HULK, at about the rate that it has in CICIDS2017."""
    server_ip, attacker_ip = add_web_server(traffic), traffic.create_remote_ip()
    for time in generate_flood_times(200, 60):
        traffic.add_session(time, attacker_ip, server_ip, 80, traffic.vary_value(350), 11_600, 0.8)
    return add_deadline(Expected("Flood", attacker_ip, server_ip, spoofable=False))


@register_attack
def simulate_outbound_syn_flood(traffic):
    add_background(traffic)
    camera_ip, victim_ip = traffic.get_home_ip(77), traffic.create_remote_ip()
    for time in generate_flood_times(1000, 12):
        traffic.add_unanswered(time, camera_ip, victim_ip, 80)
    return add_deadline(Expected("Flood", camera_ip, victim_ip))


@register_attack
def simulate_udp_flood_in_one_flow(traffic):
    add_background(traffic)
    camera_ip, victim_ip = traffic.get_home_ip(77), traffic.create_remote_ip()
    traffic.add_datagrams(ATTACK_TIME, camera_ip, victim_ip, 80, 512 * 3_000_000, 0, 120, (3_000_000, 0))
    return Expected(
        "Flood", camera_ip, victim_ip, measurements={"peak_unanswered_packets_per_second": (24_000, 26_000)}
    )


@register_attack
def simulate_ping_flood_in_one_flow(traffic):
    server_ip, attacker_ip = add_web_server(traffic), traffic.create_remote_ip()
    traffic.add_ping(ATTACK_TIME, attacker_ip, server_ip, is_answered=True, count=4_000_000, gap=1 / 40_000)
    return Expected("Flood", attacker_ip, server_ip, spoofable=True)


def add_short_capture(traffic: Traffic, src_port: int, size: int, proto: str = "udp") -> Expected:
    """Add what a victim saves of a reflection attack: 6,000 inbound packets in half a second, and nothing else."""
    victim_ip, reflector_ips = traffic.get_home_ip(10, subnet=2), traffic.create_remote_ips(2000)
    state, history = ("S0", "D") if proto == "udp" else ("OTH", "H")
    for reflector_ip in reflector_ips:
        time = ATTACK_TIME + traffic.random.uniform(0, 0.3)
        port, payload = traffic.random.randrange(1024, 65_536), (3 * size, 0)
        traffic.add_flow(time, reflector_ip, victim_ip, port, state, history, (3, 0), payload, 0.2, proto, src_port)
    return Expected("Flood", None, victim_ip, spoofable=True)


@register_attack
def simulate_short_capture_of_dns_reflection(traffic):
    return add_short_capture(traffic, 53, 1400)


@register_attack
def simulate_short_capture_of_syn_ack_reflection(traffic):
    return add_short_capture(traffic, 443, 0, "tcp")


@register_attack
def simulate_sustained_dns_reflection(traffic):
    """The flows look like replies, since they come from port 53 to ephemeral ports."""
    server_ip, resolver_ips = add_web_server(traffic), traffic.create_remote_ips(3000)
    for time in generate_flood_times(1000, 12):
        resolver_ip = traffic.random.choice(resolver_ips)
        traffic.add_datagrams(time, resolver_ip, server_ip, traffic.allocate_port(), 4000, src_port=53)
    return add_deadline(Expected("Flood", None, server_ip, spoofable=True))


@register_attack
def simulate_syn_flood_from_few_ports(traffic):
    """A small device sends 2,000 SYNs a second from two source ports, and Zeek starts a new flow every five seconds."""
    add_background(traffic)
    camera_ip, victim_ip = traffic.get_home_ip(77), traffic.create_remote_ip()
    for index, src_port in itertools.product(range(60), (40_001, 40_002)):
        time = ATTACK_TIME + index * 5
        traffic.add_flow(time, camera_ip, victim_ip, 80, "S0", "S", (5000, 0), duration=4.9, src_port=src_port)
    return add_deadline(Expected("Flood", camera_ip, victim_ip))
