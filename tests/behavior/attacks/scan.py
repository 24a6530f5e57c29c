"""Simulated scans."""

import itertools
from dataclasses import replace

from tests.behavior.attacks.common import ATTACK_TIME, add_background, add_deadline, register_attack
from tests.behavior.scenarios import HOUR, Expected, Traffic

_OPEN_PORTS = (22, 80, 443)


def choose_ports(traffic: Traffic, count: int) -> list[int]:
    """Return `count` distinct ports in random order, as Nmap probes them. Three of them are open."""
    ports = [*_OPEN_PORTS, *traffic.random.sample(range(444, 10_000), count - len(_OPEN_PORTS))]
    traffic.random.shuffle(ports)
    return ports


def add_syn_probe(traffic: Traffic, time: float, src_ip: str, dst_ip: str, port: int, is_open: bool) -> None:
    """Add a probe of `nmap -sS`, which uses one source port and resets a connection instead of completing it."""
    if is_open:
        traffic.add_flow(time, src_ip, dst_ip, port, "RSTO", "ShR", (2, 1), duration=0.001, src_port=47_311)
    else:
        traffic.add_refused(time, src_ip, dst_ip, port, src_port=47_311)


def expect_vertical_scan(src_ip: str, dst_ip: str, port_count: int, flow_count: int | None = None) -> Expected:
    return Expected("Scan", src_ip, dst_ip, flows=flow_count or port_count, measurements={"ports": port_count})


def expect_horizontal_scan(src_ip: str, port: int | None, host_count: int) -> Expected:
    return Expected("Scan", src_ip, dst_port=port, flows=host_count, measurements={"hosts": host_count})


@register_attack
def simulate_nmap_syn_scan(traffic):
    scanner_ip, server_ip = add_background(traffic)
    for index, port in enumerate(choose_ports(traffic, 1000)):
        add_syn_probe(traffic, ATTACK_TIME + index * 0.0003, scanner_ip, server_ip, port, port in _OPEN_PORTS)
    return add_deadline(expect_vertical_scan(scanner_ip, server_ip, 1000))


@register_attack
def simulate_nmap_scan_of_firewalled_host(traffic):
    """Nmap repeats each unanswered probe from the next source port."""
    scanner_ip, server_ip = add_background(traffic)
    for index, port in enumerate(choose_ports(traffic, 500)):
        for attempt in range(2):
            time = ATTACK_TIME + index * 0.02 + attempt * 1.1
            traffic.add_unanswered(time, scanner_ip, server_ip, port, src_port=47_311 + attempt)
    return add_deadline(expect_vertical_scan(scanner_ip, server_ip, 500, flow_count=1000))


@register_attack
def simulate_nmap_connect_scan(traffic):
    """`nmap -sT -F`."""
    scanner_ip, server_ip = add_background(traffic)
    for index, port in enumerate(choose_ports(traffic, 100)):
        time = ATTACK_TIME + index * 0.001
        if port in _OPEN_PORTS:
            traffic.add_flow(time, scanner_ip, server_ip, port, "RSTO", "ShAR", (3, 1), duration=0.001)
        else:
            traffic.add_refused(time, scanner_ip, server_ip, port)
    return add_deadline(expect_vertical_scan(scanner_ip, server_ip, 100))


@register_attack
def simulate_nmap_fin_scan(traffic):
    """`nmap -sF` sends no SYN. A closed port answers with a reset."""
    scanner_ip, server_ip = add_background(traffic)
    for index, port in enumerate(choose_ports(traffic, 300)):
        state, history, packets = ("SH", "F", (1, 0)) if port in _OPEN_PORTS else ("RSTRH", "Fr", (1, 1))
        traffic.add_flow(
            ATTACK_TIME + index * 0.002, scanner_ip, server_ip, port, state, history, packets, src_port=47_311
        )
    return add_deadline(expect_vertical_scan(scanner_ip, server_ip, 300))


@register_attack
def simulate_nmap_udp_scan(traffic):
    """Linux sends one "port unreachable" a second, and `nmap -sU` slows down to that rate."""
    scanner_ip, server_ip = add_background(traffic)
    for index, port in enumerate(choose_ports(traffic, 200)):
        traffic.add_datagrams(
            ATTACK_TIME + index * 0.9, scanner_ip, server_ip, port, 0, packets=(1, 0), src_port=47_311
        )
    icmp_type, icmp_code = (3, 3) if traffic.ip_version == 4 else (1, 4)
    traffic.add_flow(
        ATTACK_TIME, server_ip, scanner_ip, icmp_code, "OTH", "-", (200, 0), (5600, 0), 180, "icmp", icmp_type
    )
    return add_deadline(expect_vertical_scan(scanner_ip, server_ip, 200))


@register_attack
def simulate_scan_of_open_ports(traffic):
    """A SYN proxy or a tarpit accepts nine connections in ten."""
    scanner_ip, server_ip = add_background(traffic)
    for index, port in enumerate(choose_ports(traffic, 500)):
        add_syn_probe(traffic, ATTACK_TIME + index * 0.002, scanner_ip, server_ip, port, is_open=index % 10 > 0)
    return add_deadline(expect_vertical_scan(scanner_ip, server_ip, 500))


@register_attack
def simulate_connect_scan_of_open_ports(traffic):
    """`nc -z` completes and closes each connection without sending data."""
    scanner_ip, server_ip = add_background(traffic)
    for port in range(1, 401):
        traffic.add_flow(ATTACK_TIME + port * 0.01, scanner_ip, server_ip, port, "SF", "ShAFf", (4, 2), duration=0.003)
    return add_deadline(expect_vertical_scan(scanner_ip, server_ip, 400))


@register_attack
def simulate_ping_sweep(traffic):
    scanner_ip, _ = add_background(traffic)
    for host in range(1, 255):
        traffic.add_ping(ATTACK_TIME + host * 0.01, scanner_ip, traffic.get_home_ip(host, 3), host % 9 == 0, size=0)
    return add_deadline(expect_horizontal_scan(scanner_ip, None, 254))


@register_attack
def simulate_smb_sweep(traffic):
    scanner_ip, _ = add_background(traffic)
    for host in range(1, 255):
        time, target_ip = ATTACK_TIME + host * 0.05, traffic.get_home_ip(host, 3)
        if host % 8:
            traffic.add_unanswered(time, scanner_ip, target_ip, 445, syn_count=2)
        else:
            traffic.add_session(time, scanner_ip, target_ip, 445, 390, 520, 0.05, exchanges=3)
    return add_deadline(
        replace(expect_horizontal_scan(scanner_ip, 445, 254), flows=None, measurements={"hosts": (223, 254)})
    )


@register_attack
def simulate_snmp_sweep(traffic):
    scanner_ip, _ = add_background(traffic)
    for host in range(1, 255):
        traffic.add_datagrams(
            ATTACK_TIME + host * 0.01, scanner_ip, traffic.get_home_ip(host, 3), 161, 43, src_port=50_000
        )
    return add_deadline(expect_horizontal_scan(scanner_ip, 161, 254))


@register_attack
def simulate_scan_of_few_ports_on_few_hosts(traffic):
    """An intruder probes twelve administrative ports on fifteen servers."""
    scanner_ip, _ = add_background(traffic)
    ports = (21, 22, 23, 80, 135, 139, 443, 445, 1433, 3306, 3389, 5985)
    for index, (port, host) in enumerate(itertools.product(ports, range(1, 16))):
        add_syn_probe(traffic, ATTACK_TIME + index * 0.01, scanner_ip, traffic.get_home_ip(host, 3), port, port == 22)
    return add_deadline(Expected("Scan", scanner_ip))


@register_attack
def simulate_mirai_sweep(traffic):
    """Mirai probes random addresses on port 23, and on 2323 one time in ten."""
    add_background(traffic)
    camera_ip = traffic.get_home_ip(77)
    for index, target_ip in enumerate(traffic.create_remote_ips(2000)):
        traffic.add_unanswered(
            ATTACK_TIME + index / 30, camera_ip, target_ip, 23 if index % 10 else 2323, src_port=9511
        )
    return add_deadline(Expected("Scan", camera_ip, measurements={"hosts": (1700, 2100)}))


@register_attack
def simulate_web_port_sweep(traffic):
    """A worm probes random addresses on port 443 while the user browses."""
    workstation_ip, _ = add_background(traffic)
    traffic.add_browsing(workstation_ip, traffic.create_remote_ips(200), ATTACK_TIME - 300, ATTACK_TIME + 300, 20)
    for index, target_ip in enumerate(traffic.create_remote_ips(1000)):
        traffic.add_unanswered(ATTACK_TIME + index / 10, workstation_ip, target_ip, 443)
    return add_deadline(Expected("Scan", workstation_ip, dst_port=443, measurements={"hosts": (950, 1150)}))


@register_attack
def simulate_slow_port_scan(traffic):
    """`nmap -T0 -F` waits five minutes between probes."""
    scanner_ip, server_ip = add_background(traffic, end=19 * HOUR)
    for index, port in enumerate(choose_ports(traffic, 100)):
        add_syn_probe(traffic, ATTACK_TIME + index * 300, scanner_ip, server_ip, port, port in _OPEN_PORTS)
    return expect_vertical_scan(scanner_ip, server_ip, 100)


@register_attack
def simulate_slow_sweep(traffic):
    scanner_ip, _ = add_background(traffic, end=19 * HOUR)
    for host in range(1, 255):
        time = ATTACK_TIME + host * 120 + traffic.random.uniform(0, 100)
        traffic.add_unanswered(time, scanner_ip, traffic.get_home_ip(host, 3), 3389)
    return expect_horizontal_scan(scanner_ip, 3389, 254)


@register_attack
def simulate_spam_bot(traffic):
    """A workstation contacts hundreds of mail servers, of which two in three block it."""
    workstation_ip, _ = add_background(traffic)
    for index, target_ip in enumerate(traffic.create_remote_ips(600)):
        time = ATTACK_TIME + index * 3 + traffic.random.random()
        if index % 3:
            traffic.add_unanswered(time, workstation_ip, target_ip, 25, syn_count=3)
        else:
            traffic.add_session(time, workstation_ip, target_ip, 25, traffic.vary_value(900, 0.8), 400, 3, 6)
    return Expected("Scan", workstation_ip, dst_port=25)


@register_attack
def simulate_sweep_of_live_servers(traffic):
    """An intruder who has the list of servers from the directory probes SMB on each, and all of them answer."""
    scanner_ip, _ = add_background(traffic)
    for host in range(1, 201):
        add_syn_probe(traffic, ATTACK_TIME + host * 0.02, scanner_ip, traffic.get_home_ip(host, 3), 445, is_open=True)
    return add_deadline(expect_horizontal_scan(scanner_ip, 445, 200))
