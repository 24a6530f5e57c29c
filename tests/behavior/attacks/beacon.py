"""Simulated beacons."""

import itertools
import statistics
from dataclasses import replace

from tests.behavior.attacks.common import ATTACK_TIME, add_background, add_check_in, add_deadline, register_attack
from tests.behavior.scenarios import DAY, HOUR, MINUTE, Expected, Traffic


def prepare_beacon(
    traffic: Traffic, period: float, hours: float, jitter: float = 0.0, distribution: str = "uniform"
) -> tuple[str, str, list[float], Expected]:
    """Add the office's traffic; return the infected host, its server, the times of contact and the expected finding."""
    end = ATTACK_TIME + hours * HOUR
    workstation_ip, _ = add_background(traffic, end=end)
    server_ip = traffic.create_remote_ip()
    times = list(traffic.generate_periodic_times(period, ATTACK_TIME, end, jitter, distribution))
    interval = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
    measurements = {"interval_seconds": (0.9 * interval, 1.1 * interval), "check_ins": (len(times), 1.02 * len(times))}
    expected = Expected("Beacon", workstation_ip, server_ip, flows=len(times), measurements=measurements)
    return workstation_ip, server_ip, times, expected


def add_https_beacon(traffic: Traffic, period: float, hours: float, jitter: float = 0.0, distribution: str = "uniform"):
    src_ip, dst_ip, times, expected = prepare_beacon(traffic, period, hours, jitter, distribution)
    for time in times:
        add_check_in(traffic, time, src_ip, dst_ip)
    return replace(expected, dst_port=443)


@register_attack
def simulate_one_minute_beacon(traffic):
    return add_deadline(add_https_beacon(traffic, MINUTE, hours=4), 2 * HOUR)


@register_attack
def simulate_jittered_one_minute_beacon(traffic):
    """Cobalt Strike's `sleep 60 50`."""
    return add_deadline(add_https_beacon(traffic, MINUTE, 4, jitter=0.5, distribution="shorter"), 2 * HOUR)


@register_attack
def simulate_five_second_beacon(traffic):
    """Empire's default."""
    return add_https_beacon(traffic, 5, hours=2)


@register_attack
def simulate_half_hour_beacon(traffic):
    return add_https_beacon(traffic, 30 * MINUTE, hours=14, jitter=0.1)


@register_attack
def simulate_beacon_with_commands(traffic):
    """One contact in ten carries a command or its output, and the others have random padding."""
    src_ip, dst_ip, times, expected = prepare_beacon(traffic, 90, hours=8, jitter=0.2)
    for time in times:
        if traffic.random.random() < 0.1:
            sent, received = traffic.sample_lognormal(9000, 1.5), traffic.sample_lognormal(20_000, 1.5)
        else:
            sent, received = traffic.vary_value(1200, 0.2), traffic.vary_value(2200, 0.3)
        traffic.add_session(time, src_ip, dst_ip, 443, sent, received, traffic.sample_lognormal(0.3, 0.5), 3)
    return expected


@register_attack
def simulate_beacon_on_suspended_laptop(traffic):
    """The laptop is suspended over lunch and overnight."""
    workstation_ip, _ = add_background(traffic, end=DAY + 12 * HOUR)
    server_ip = traffic.create_remote_ip()
    for start_hour, end_hour in ((9, 12), (13, 17), (33, 36)):
        for time in traffic.generate_periodic_times(300, start_hour * HOUR, end_hour * HOUR, jitter=0.2):
            add_check_in(traffic, time, workstation_ip, server_ip)
    return Expected("Beacon", workstation_ip, server_ip, measurements={"interval_seconds": (270, 330)})


@register_attack
def simulate_beacon_from_two_hosts(traffic):
    """A second infection must not make the server look like a popular service."""
    expected = add_https_beacon(traffic, MINUTE, hours=6, jitter=0.1)
    for time in traffic.generate_periodic_times(MINUTE, ATTACK_TIME + HOUR, ATTACK_TIME + 6 * HOUR, jitter=0.1):
        add_check_in(traffic, time, traffic.get_home_ip(101), expected.dst_ip)
    return replace(expected, measurements={"local_hosts": 2})


@register_attack
def simulate_udp_beacon(traffic):
    src_ip, dst_ip, times, expected = prepare_beacon(traffic, 120, hours=6, jitter=0.1)
    for time in times:
        traffic.add_datagrams(time, src_ip, dst_ip, 8443, 96, 48, 0.08)
    return expected


@register_attack
def simulate_icmp_beacon(traffic):
    src_ip, dst_ip, times, expected = prepare_beacon(traffic, 120, hours=6, jitter=0.1)
    for time in times:
        traffic.add_ping(time, src_ip, dst_ip, is_answered=True, size=212)
    return expected


@register_attack
def simulate_refused_beacon(traffic):
    src_ip, dst_ip, times, expected = prepare_beacon(traffic, 30, hours=4, jitter=0.3)
    for time in times:
        traffic.add_windows_refused(time, src_ip, dst_ip, 443)
    return replace(expected, flows=3 * len(times))


@register_attack
def simulate_unanswered_beacon(traffic):
    src_ip, dst_ip, times, expected = prepare_beacon(traffic, 100, hours=5, jitter=0.1)
    for time in times:
        traffic.add_unanswered(time, src_ip, dst_ip, 6667, syn_count=3)
    return expected


@register_attack
def simulate_beacon_seen_in_one_direction(traffic):
    """Asymmetric routing hides the server's packets."""
    src_ip, dst_ip, times, expected = prepare_beacon(traffic, MINUTE, hours=4, jitter=0.1)
    for time in times:
        traffic.add_flow(time, src_ip, dst_ip, 80, "SH", "SADF", (6, 0), (420, 0), 0.2)
    return expected


@register_attack
def simulate_inbound_beacon(traffic):
    """An implant elsewhere reports to a compromised home server."""
    _, remote_ip, times, expected = prepare_beacon(traffic, MINUTE, hours=8, jitter=0.1)
    server_ip = traffic.get_home_ip(10, subnet=2)
    for time in times:
        add_check_in(traffic, time, remote_ip, server_ip)
    return replace(expected, src_ip=remote_ip, dst_ip=server_ip)


@register_attack
def simulate_beacon_with_round_robin_servers(traffic):
    """Cobalt Strike's `round-robin` host rotation over four redirectors."""
    src_ip, _, times, _ = prepare_beacon(traffic, MINUTE, hours=6, jitter=0.2)
    for time, server_ip in zip(times, itertools.cycle(traffic.create_remote_ips(4))):
        add_check_in(traffic, time, src_ip, server_ip)
    return Expected("Beacon", src_ip)


@register_attack
def simulate_beacon_with_random_servers(traffic):
    """Cobalt Strike's `random` host rotation, under which no single pair is periodic."""
    src_ip, _, times, _ = prepare_beacon(traffic, MINUTE, hours=8, jitter=0.1)
    server_ips = traffic.create_remote_ips(4)
    for time in times:
        add_check_in(traffic, time, src_ip, traffic.random.choice(server_ips))
    return Expected("Beacon", src_ip)


@register_attack
def simulate_beacon_with_dead_servers(traffic):
    """A bot tries each server of its list a few times, as Emotet does. Most are down."""
    src_ip, _, times, _ = prepare_beacon(traffic, 45, hours=10, jitter=0.1)
    servers = [
        (address, traffic.random.choice((443, 447, 449, 7080, 8080))) for address in traffic.create_remote_ips(24)
    ]
    for index, time in enumerate(times):
        server_index = index // 5 % len(servers)
        if server_index % 8:
            traffic.add_unanswered(time, src_ip, *servers[server_index], syn_count=3)
        else:
            add_check_in(traffic, time, src_ip, *servers[server_index])
    return Expected("Beacon", src_ip)


@register_attack
def simulate_hourly_beacon(traffic):
    return add_https_beacon(traffic, HOUR, hours=23.5, jitter=0.05)


@register_attack
def simulate_four_hour_beacon_over_four_days(traffic):
    return add_https_beacon(traffic, 4 * HOUR, hours=96, jitter=0.1)


@register_attack
def simulate_quarter_hour_beacon_in_office_hours(traffic):
    return add_https_beacon(traffic, 15 * MINUTE, hours=8, jitter=0.1)


@register_attack
def simulate_beacon_in_short_capture(traffic):
    """PoshC2's default, five seconds with 20% jitter, for a quarter of an hour."""
    return add_https_beacon(traffic, 5, hours=0.25, jitter=0.2)


@register_attack
def simulate_beacon_with_several_connections(traffic):
    """Each contact is a GET, and a POST or two some seconds later."""
    src_ip, dst_ip, times, _ = prepare_beacon(traffic, 5 * MINUTE, hours=12, jitter=0.2)
    for time in times:
        add_check_in(traffic, time, src_ip, dst_ip)
        for _ in range(traffic.random.randrange(3)):
            post_time = time + traffic.random.uniform(1, 12)
            traffic.add_session(post_time, src_ip, dst_ip, 443, traffic.sample_lognormal(3000), 1500, 0.4, 3)
    return Expected("Beacon", src_ip, dst_ip, measurements={"interval_seconds": (270, 330)})


@register_attack
def simulate_beacon_with_split_syn_retries(traffic):
    """Linux retries a SYN for two minutes, and Zeek logs each retry after its five-second timeout as a new flow."""
    src_ip, dst_ip, times, _ = prepare_beacon(traffic, 135, hours=6, jitter=0.02)
    for time in times:
        src_port = traffic.allocate_port()
        for delay in (0, 7, 15, 31, 63):
            traffic.add_unanswered(time + delay, src_ip, dst_ip, 6667, 1 if delay else 3, src_port)
    return Expected("Beacon", src_ip, dst_ip, measurements={"interval_seconds": (125, 145)})


@register_attack
def simulate_reconnecting_irc_bot(traffic):
    """An overloaded server accepts one attempt in four and closes it; the bot gives an attempt ten seconds."""
    workstation_ip, _ = add_background(traffic, end=16 * HOUR)
    server_ip, time = traffic.create_remote_ip(), ATTACK_TIME
    while time < 16 * HOUR:
        if traffic.random.random() < 0.25:
            duration = traffic.random.uniform(1, 5)
            traffic.add_flow(time, workstation_ip, server_ip, 6667, "S3", "ShAdDaf", (7, 6), (75, 240), duration)
            time += duration
        else:
            src_port = traffic.add_unanswered(time, workstation_ip, server_ip, 6667, syn_count=3).src_port
            traffic.add_unanswered(time + 7.2, workstation_ip, server_ip, 6667, src_port=src_port)
            time += 10
    return Expected("Beacon", workstation_ip, server_ip)


@register_attack
def simulate_beacon_on_ntp_port(traffic):
    """NTP's packets have 48 bytes and its clients poll at most every 64 seconds. This has neither property."""
    src_ip, dst_ip, times, expected = prepare_beacon(traffic, 20, hours=4, jitter=0.2)
    for time in times:
        traffic.add_datagrams(time, src_ip, dst_ip, 123, 310, 180, 0.08)
    return expected


@register_attack
def simulate_beacon_on_dns_port(traffic):
    """The workstation's other queries go to the home resolver."""
    src_ip, dst_ip, times, expected = prepare_beacon(traffic, MINUTE, hours=8, jitter=0.2)
    for time in times:
        traffic.add_datagrams(time, src_ip, dst_ip, 53, 61, 81, 0.07)
    return expected
