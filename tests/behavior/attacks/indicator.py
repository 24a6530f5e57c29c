"""Simulated contacts with indicators."""

from tests.behavior.attacks.common import ATTACK_TIME, add_background, add_check_in, add_deadline, register_attack
from tests.behavior.scenarios import Expected


@register_attack
def simulate_contact_with_listed_address(traffic):
    workstation_ip, _ = add_background(traffic)
    server_ip = traffic.create_remote_ip()
    traffic.indicators.append(server_ip)
    add_check_in(traffic, ATTACK_TIME, workstation_ip, server_ip)
    return add_deadline(Expected("Indicator", workstation_ip, server_ip, flows=1))


@register_attack
def simulate_contact_with_listed_range(traffic):
    workstation_ip, _ = add_background(traffic)
    network, server_ip = ("203.0.113.0/25", "203.0.113.9") if traffic.ip_version == 4 else ("3fff:7::/32", "3fff:7::9")
    traffic.indicators.append(network)
    for time in (0, 700, 790):
        add_check_in(traffic, ATTACK_TIME + time, workstation_ip, server_ip)
    return add_deadline(Expected("Indicator", workstation_ip, server_ip, flows=3))


@register_attack
def simulate_query_for_listed_domain(traffic):
    workstation_ip, _ = add_background(traffic)
    traffic.indicators.append("listed.example")
    traffic.add_query(ATTACK_TIME, workstation_ip, "update.listed.example", (traffic.create_remote_ip(),))
    return add_deadline(Expected("Indicator", workstation_ip))
