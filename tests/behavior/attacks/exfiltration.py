"""Simulated exfiltration."""

from tests.behavior.attacks.common import ATTACK_TIME, add_background, register_attack
from tests.behavior.scenarios import DAY, HOUR, MINUTE, Expected, Traffic


def add_uploads(traffic: Traffic, port: int, sizes: list[float], seconds: float) -> Expected:
    """Add a working day and then, spread over `seconds`, uploads of `sizes` bytes to one new destination."""
    workstation_ip, _ = add_background(traffic, start=HOUR, end=ATTACK_TIME + seconds)
    server_ip, time, flows = traffic.create_remote_ip(), ATTACK_TIME, []
    for size in sizes:
        duration = seconds * size / sum(sizes)
        flows.append(traffic.add_session(time, workstation_ip, server_ip, port, size, 5000, min(duration, size / 2e5)))
        time += duration
    sent_bytes = sum(flow.src_bytes for flow in flows)
    measurements = {"sent_bytes": (0.99 * sent_bytes, 1.01 * sent_bytes)}
    return Expected("Exfiltration", workstation_ip, server_ip, flows=len(sizes), measurements=measurements)


@register_attack
def simulate_exfiltration_in_one_flow(traffic):
    return add_uploads(traffic, 22, [2e9], seconds=15 * MINUTE)


@register_attack
def simulate_exfiltration_in_many_flows(traffic):
    """rclone copies a directory, a connection for each file."""
    return add_uploads(traffic, 443, [traffic.sample_lognormal(2e6) for _ in range(500)], seconds=HOUR)


@register_attack
def simulate_throttled_exfiltration(traffic):
    return add_uploads(traffic, 443, [traffic.vary_value(5e6, 0.8) for _ in range(300)], seconds=10 * HOUR)


@register_attack
def simulate_exfiltration_over_three_days(traffic):
    """The destination is new, after a day in which the host uploads nothing."""
    workstation_ip, _ = add_background(traffic, start=0, end=4 * DAY)
    server_ip = traffic.create_remote_ip()
    for time in traffic.generate_poisson_times(10 * MINUTE, DAY + ATTACK_TIME, 4 * DAY + ATTACK_TIME):
        traffic.add_session(time, workstation_ip, server_ip, 443, traffic.sample_lognormal(2e7), 5000, 100)
    return Expected("Exfiltration", workstation_ip, server_ip)
