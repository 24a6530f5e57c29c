"""Simulated long connections."""

from dataclasses import replace

from tests.behavior.attacks.common import ATTACK_TIME, add_background, register_attack
from tests.behavior.scenarios import HOUR, MINUTE, Expected, Traffic


def prepare_long_connection(traffic: Traffic, hours: float) -> tuple[str, str, Expected]:
    workstation_ip, _ = add_background(traffic, end=ATTACK_TIME + hours * HOUR)
    server_ip = traffic.create_remote_ip()
    measurements = {"longest_seconds": (0.95 * hours * HOUR, 1.01 * hours * HOUR)}
    return workstation_ip, server_ip, Expected("Long connection", workstation_ip, server_ip, measurements=measurements)


@register_attack
def simulate_reverse_shell(traffic):
    src_ip, dst_ip, expected = prepare_long_connection(traffic, hours=14)
    traffic.add_session(ATTACK_TIME, src_ip, dst_ip, 4444, 410_000, 38_000, 14 * HOUR, exchanges=900)
    return replace(expected, dst_port=4444, flows=1)


@register_attack
def simulate_day_long_tls_session(traffic):
    """Meterpreter's session, with a keep-alive every ten seconds, is still open when the log ends."""
    src_ip, dst_ip, expected = prepare_long_connection(traffic, hours=23)
    traffic.add_flow(
        ATTACK_TIME, src_ip, dst_ip, 443, "S1", "ShADad", (16_600, 8300), (1_300_000, 1_200_000), 23 * HOUR
    )
    return replace(expected, dst_port=443, flows=1)


@register_attack
def simulate_quiet_tls_session(traffic):
    """Without names, such a session cannot be told from one host's push service, so low severity is enough."""
    src_ip, dst_ip, expected = prepare_long_connection(traffic, hours=23)
    traffic.add_flow(ATTACK_TIME, src_ip, dst_ip, 443, "S1", "ShADad", (2900, 1500), (240_000, 390_000), 23 * HOUR)
    return replace(expected, min_severity="low")


@register_attack
def simulate_long_connection_split_by_active_timeout(traffic):
    """A NetFlow exporter reports an open connection every 30 minutes. Only the first record has the handshake."""
    src_ip, dst_ip, expected = prepare_long_connection(traffic, hours=14)
    for index in range(28):
        state, history = ("OTH", "DadA") if index else ("S1", "ShADad")
        payload = (traffic.vary_value(9000, 0.5), traffic.vary_value(2000, 0.5))
        time = ATTACK_TIME + index * 1800
        traffic.add_flow(time, src_ip, dst_ip, 4444, state, history, (120, 70), payload, 1785, src_port=50_123)
    return replace(expected, flows=28)


@register_attack
def simulate_icmp_tunnel(traffic):
    """An echo request every five seconds never lets the flow time out."""
    src_ip, dst_ip, expected = prepare_long_connection(traffic, hours=20)
    traffic.add_ping(ATTACK_TIME, src_ip, dst_ip, is_answered=True, size=340, count=20 * HOUR // 5, gap=5)
    return expected


@register_attack
def simulate_remote_access_trojan_that_reconnects(traffic):
    """AsyncRAT's connection drops every two or three hours, and is reopened at once."""
    src_ip, dst_ip, expected = prepare_long_connection(traffic, hours=22)
    time = ATTACK_TIME
    while time < ATTACK_TIME + 20 * HOUR:
        duration = traffic.random.uniform(2, 3) * HOUR
        traffic.add_session(time, src_ip, dst_ip, 6606, 9 * duration, 7 * duration, duration, round(duration / 12))
        time += duration + 5
    return replace(expected, measurements={"total_seconds": (20 * HOUR - MINUTE, 23 * HOUR)})
