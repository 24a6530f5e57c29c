"""Simulated DNS tunnels."""

from tests.behavior.attacks.common import ATTACK_TIME, add_background, register_attack
from tests.behavior.scenarios import BASE32_ALPHABET, Expected, Traffic


def add_tunnel(
    traffic: Traffic, domain: str, subdomains: list[str], query_types: tuple[str, ...], gap: float
) -> Expected:
    workstation_ip, _ = add_background(traffic)
    for index, subdomain in enumerate(subdomains):
        time = ATTACK_TIME + index * gap + traffic.random.uniform(0, gap / 5)
        traffic.add_query(time, workstation_ip, f"{subdomain}.{domain}", query_type=traffic.random.choice(query_types))
    count = len(subdomains)
    return Expected(
        "DNS tunnel", workstation_ip, flows=count, measurements={"subdomains": (0.95 * count, 1.05 * count)}
    )


@register_attack
def simulate_idle_dnscat2_tunnel(traffic):
    """dnscat2 polls once a second with 18 hexadecimal digits: a packet id, and a session's constant header."""
    subdomains = [f"{traffic.create_label(4)}01a7c3{traffic.create_label(8)}" for _ in range(900)]
    return add_tunnel(traffic, "tunnel.example", subdomains, ("TXT", "CNAME", "MX"), gap=1)


@register_attack
def simulate_iodine_tunnel(traffic):
    subdomains = [".".join(traffic.create_label(57, BASE32_ALPHABET) for _ in range(3)) for _ in range(600)]
    return add_tunnel(traffic, "t.tunnel.co.uk", subdomains, ("NULL",), gap=0.1)


@register_attack
def simulate_slow_tunnel_over_address_queries(traffic):
    subdomains = [f"{index}.{traffic.create_label(48)}" for index in range(400)]
    return add_tunnel(traffic, "tunnel.example", subdomains, ("A",), gap=30)
