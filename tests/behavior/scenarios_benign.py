"""Simulated benign traffic that resembles an attack. No scenario may cause a finding of medium severity or above."""

import itertools

from tests.behavior.scenarios import BASE32_ALPHABET, DAY, HOUR, MINUTE, ScenarioRegistry, Traffic

BENIGN = ScenarioRegistry()
register_benign = BENIGN.register_scenario


def add_workstations(traffic: Traffic, count: int = 6, start: float = 0, end: float = DAY) -> list[str]:
    """Add the web browsing of `count` workstations, and return their addresses."""
    traffic.add_office(start, end, count)
    return [traffic.get_home_ip(100 + index) for index in range(count)]


def generate_schedule(traffic: Traffic, period: float, hours: float, jitter: float = 0.0):
    """Return the times of a periodic job with a random phase."""
    return traffic.generate_periodic_times(period, traffic.random.uniform(0, period), hours * HOUR, jitter)


# Like a scan


@register_benign
def simulate_heavy_web_browsing(traffic):
    traffic.add_browsing(traffic.get_home_ip(100), traffic.create_remote_ips(3000), 9 * HOUR, 13 * HOUR, page_gap=30)


@register_benign
def simulate_browsing_with_blocked_trackers(traffic):
    """A firewall refuses a quarter of the connections that pages cause."""
    workstation_ip, tracker_ips = traffic.get_home_ip(100), traffic.create_remote_ips(120)
    traffic.add_browsing(workstation_ip, traffic.create_remote_ips(1000), 9 * HOUR, 12 * HOUR, page_gap=60)
    for flow in traffic.flows[::5]:
        time = flow.time % DAY + traffic.random.random()
        traffic.add_refused(time, workstation_ip, traffic.random.choice(tracker_ips), 443)


@register_benign
def simulate_recursive_resolver(traffic):
    """It asks thousands of authoritative servers, of which one in twelve is down."""
    server_ips = traffic.create_remote_ips(2400)
    for time in traffic.generate_poisson_times(1, 9 * HOUR, 10.5 * HOUR):
        index = int(len(server_ips) ** traffic.random.random())
        received = traffic.vary_value(300, 0.7) if index % 12 else 0
        traffic.add_datagrams(
            time, traffic.resolver_ip, server_ips[index], 53, traffic.vary_value(50, 0.3), received, 0.04
        )


@register_benign
def simulate_bittorrent(traffic):
    """Most peers are unreachable. They listen on random ports, or on a client's default."""
    workstation_ip = traffic.get_home_ip(100)
    for time in traffic.generate_poisson_times(1.5, 9 * HOUR, 11 * HOUR):
        peer_ip, outcome = traffic.create_remote_ip(), traffic.random.random()
        port = (
            traffic.random.choice((6881, 51_413))
            if traffic.random.random() < 0.25
            else traffic.random.randrange(1025, 65_536)
        )
        if outcome < 0.6:
            traffic.add_datagrams(time, workstation_ip, peer_ip, port, 103, 300 * (outcome < 0.3), 0.1, src_port=51_413)
        elif outcome < 0.85:
            traffic.add_unanswered(time, workstation_ip, peer_ip, port, syn_count=3)
        elif outcome < 0.92:
            traffic.add_windows_refused(time, workstation_ip, peer_ip, port)
        else:
            sent, received = traffic.sample_lognormal(20_000, 2), traffic.sample_lognormal(300_000, 2)
            traffic.add_session(time, workstation_ip, peer_ip, port, sent, received, traffic.sample_lognormal(60))


@register_benign
def simulate_multicast_discovery(traffic):
    """SSDP, mDNS, LLMNR and NetBIOS announcements are periodic and never answered."""
    if traffic.ip_version == 4:
        groups = (("239.255.255.250", 1900), ("224.0.0.251", 5353), ("224.0.0.252", 5355), ("255.255.255.255", 17_500))
        groups += (("10.0.1.255", 137),)
    else:
        groups = (("ff02::c", 1900), ("ff02::fb", 5353), ("ff02::1:3", 5355), ("ff02::1:2", 547))
    for workstation_ip, (group_ip, port) in itertools.product(add_workstations(traffic, 2), groups):
        for time in generate_schedule(traffic, 120, hours=8):
            traffic.add_datagrams(time, workstation_ip, group_ip, port, 4 * 170, duration=3, packets=(4, 0))


@register_benign
def simulate_uplink_outage(traffic):
    """For half an hour nothing outside answers, and every program retries."""
    workstation_ip, site_ips = traffic.get_home_ip(100), traffic.create_remote_ips(400)
    traffic.add_browsing(workstation_ip, site_ips, 8 * HOUR, 10 * HOUR, page_gap=60)
    for site_ip in site_ips[:80]:
        for time in traffic.generate_poisson_times(200, 10 * HOUR, 10.5 * HOUR):
            traffic.add_unanswered(time, workstation_ip, site_ip, 443, syn_count=5)
    traffic.add_browsing(workstation_ip, site_ips, 10.5 * HOUR, 11 * HOUR, page_gap=60)


@register_benign
def simulate_waking_laptop(traffic):
    """A browser restores its tabs before the captive portal lets it through, and again afterwards."""
    laptop_ip, site_ips = traffic.get_home_ip(100), traffic.create_remote_ips(60)
    for site_ip in site_ips:
        traffic.add_unanswered(9 * HOUR + traffic.random.uniform(0, 5), laptop_ip, site_ip, 443, syn_count=4)
        time = 9 * HOUR + traffic.random.uniform(40, 50)
        traffic.add_session(time, laptop_ip, site_ip, 443, 1800, traffic.sample_lognormal(40_000), 5, exchanges=3)
    traffic.add_browsing(laptop_ip, site_ips, 9 * HOUR + MINUTE, 10 * HOUR, page_gap=60)


@register_benign
def simulate_mail_server(traffic):
    """It delivers to hundreds of servers, a few of which are down and are retried every 15 minutes."""
    mail_ip, peer_ips = traffic.get_home_ip(25, subnet=2), traffic.create_remote_ips(600)
    for time in traffic.generate_poisson_times(20, 0, 10 * HOUR):
        peer_ip, size = (
            peer_ips[int(len(peer_ips) ** traffic.random.random()) - 1],
            traffic.sample_lognormal(30_000, 1.5),
        )
        endpoints = (mail_ip, peer_ip) if traffic.random.random() < 0.5 else (peer_ip, mail_ip)
        traffic.add_session(time, *endpoints, 25, size, 4500, traffic.sample_lognormal(1.5, 0.5), exchanges=8)
    for peer_ip in traffic.create_remote_ips(3):
        for time in generate_schedule(traffic, 15 * MINUTE, hours=10, jitter=0.2):
            traffic.add_unanswered(time, mail_ip, peer_ip, 25, syn_count=5)


@register_benign
def simulate_passive_ftp(traffic):
    """Each file takes a connection to another port of the server."""
    workstation_ip, server_ip = traffic.get_home_ip(100), traffic.create_remote_ip()
    traffic.add_session(9 * HOUR, workstation_ip, server_ip, 21, 14_000, 40_000, 320, exchanges=900)
    for index, port in enumerate(traffic.random.sample(range(50_000, 60_000), 300)):
        traffic.add_session(
            9 * HOUR + 1 + index, workstation_ip, server_ip, port, 0, traffic.sample_lognormal(50_000), 0.4
        )


@register_benign
def simulate_traceroute(traffic):
    """Each probe goes to the next UDP port, and the destination answers none."""
    workstation_ip, server_ip = traffic.get_home_ip(100), traffic.create_remote_ip()
    for index in range(90):
        traffic.add_datagrams(9 * HOUR + index * 0.3, workstation_ip, server_ip, 33_434 + index, 32)


@register_benign
def simulate_replies_without_requests(traffic):
    """The sensor sees only a DNS server's replies, so the server appears to contact its clients' ephemeral ports."""
    client_ips = [traffic.get_home_ip(host) for host in range(100, 140)]
    for time in traffic.generate_poisson_times(1, 9 * HOUR, 10 * HOUR):
        client_ip, size = traffic.random.choice(client_ips), traffic.vary_value(120, 0.5)
        traffic.add_datagrams(time, traffic.resolver_ip, client_ip, traffic.allocate_port(), size, src_port=53)


@register_benign
def simulate_internet_background_scans(traffic):
    """Strangers sweep the public addresses, and a few try some passwords."""
    add_workstations(traffic)
    for time in traffic.generate_poisson_times(HOUR, 0, DAY):
        scanner_ip, port = traffic.create_remote_ip(), traffic.random.choice((22, 23, 80, 445, 3389, 8080))
        for host in range(1, 129):
            traffic.add_unanswered(time + host * 0.2, scanner_ip, traffic.get_home_ip(host, 2), port)
    for time in traffic.generate_poisson_times(2 * HOUR, 0, DAY):
        guesser_ip = traffic.create_remote_ip()
        for attempt in range(4):
            traffic.add_session(time + attempt * 6, guesser_ip, traffic.get_home_ip(200, 2), 22, 1200, 2100, 4, 8)


@register_benign
def simulate_peer_to_peer_updates(traffic):
    """Windows Delivery Optimization tries the peers that its tracker names, and host firewalls drop most attempts."""
    workstation_ip = add_workstations(traffic)[0]
    peer_ips = [traffic.get_home_ip(host, 4) for host in traffic.random.sample(range(1, 255), 30)]
    for time in traffic.generate_poisson_times(3 * MINUTE, 9 * HOUR, 17 * HOUR):
        peer_index = traffic.random.randrange(len(peer_ips))
        if peer_index % 4:
            traffic.add_unanswered(time, workstation_ip, peer_ips[peer_index], 7680, syn_count=5)
        else:
            traffic.add_session(
                time, workstation_ip, peer_ips[peer_index], 7680, 900, traffic.sample_lognormal(2e6), 20
            )


@register_benign
def simulate_call_setup(traffic):
    """ICE checks every candidate address and port of each participant. Few of them answer."""
    workstation_ip = add_workstations(traffic)[0]
    for time in traffic.generate_poisson_times(HOUR, 9 * HOUR, 17 * HOUR):
        for peer_ip, candidate in itertools.product(traffic.create_remote_ips(4), range(4)):
            port = traffic.random.randrange(49_152, 65_536)
            traffic.add_datagrams(
                time, workstation_ip, peer_ip, port, 700, 0 if candidate else 600, 5, (7, 6 * (not candidate))
            )


@register_benign
def simulate_game_server_browser(traffic):
    """A game asks 1,500 listed servers for their status. One in five is gone."""
    workstation_ip = add_workstations(traffic)[0]
    for index, server_ip in enumerate(traffic.create_remote_ips(1500)):
        received = traffic.vary_value(140, 0.3) if index % 5 else 0
        traffic.add_datagrams(19 * HOUR + index / 80, workstation_ip, server_ip, 27_015 + index % 3, 25, received, 0.08)


@register_benign
def simulate_browser_preconnections(traffic):
    """A browser opens connections that it may need, and closes or resets a third of them unused."""
    workstation_ip, site_ips = traffic.get_home_ip(100), traffic.create_remote_ips(1500)
    traffic.add_browsing(workstation_ip, site_ips, 9 * HOUR, 11 * HOUR, page_gap=30)
    for flow in traffic.flows[::3]:
        state, history, packets = traffic.random.choice((("SF", "ShAFf", (4, 2)), ("RSTO", "ShR", (2, 1))))
        traffic.add_flow(flow.time % DAY, workstation_ip, traffic.random.choice(site_ips), 443, state, history, packets)


@register_benign
def simulate_late_resets_and_keep_alives(traffic):
    """Packets that arrive after the sensor has forgotten a connection become flows of their own, without a reply."""
    workstation_ip = traffic.get_home_ip(100)
    traffic.add_browsing(workstation_ip, traffic.create_remote_ips(1500), 9 * HOUR, 11 * HOUR, page_gap=30)
    for flow in [flow for flow in traffic.flows[::2] if flow.proto == "tcp"]:
        state, history = traffic.random.choice((("RSTOS0", "R"), ("OTH", "A"), ("SH", "F")))
        time = flow.end_time % DAY + 310
        traffic.add_flow(time, workstation_ip, flow.dst_ip, 443, state, history, (1, 0), src_port=flow.src_port)


@register_benign
def simulate_workstation_behind_proxy_firewall(traffic):
    """The firewall drops direct connections all day. Programs try them anyway, and then use the proxy."""
    proxy_ip, service_ips = traffic.get_home_ip(8, subnet=2), traffic.create_remote_ips(90)
    for workstation_ip in (traffic.get_home_ip(host) for host in range(100, 106)):
        for time in traffic.generate_poisson_times(3 * MINUTE, 9 * HOUR, 17 * HOUR):
            traffic.add_unanswered(time, workstation_ip, traffic.random.choice(service_ips), 443, syn_count=3)
        for time in traffic.generate_poisson_times(MINUTE, 9 * HOUR, 17 * HOUR):
            sent, received = traffic.sample_lognormal(2000), traffic.sample_lognormal(30_000, 1.5)
            traffic.add_session(time, workstation_ip, proxy_ip, 3128, sent, received, traffic.sample_lognormal(5), 4)


# Like password guessing


@register_benign
def simulate_monitoring_poller(traffic):
    """It checks ping, SNMP and the SSH banner of 40 servers every five minutes. Three of them are down."""
    poller_ip = traffic.get_home_ip(5, subnet=2)
    for host in range(1, 41):
        server_ip, is_up = traffic.get_home_ip(host, 3), host > 3
        for time in generate_schedule(traffic, 5 * MINUTE, hours=4):
            traffic.add_ping(time, poller_ip, server_ip, is_up, count=3)
            traffic.add_datagrams(time + 1, poller_ip, server_ip, 161, 90, 400 * is_up, 0.01)
            if is_up:
                traffic.add_session(time + 2, poller_ip, server_ip, 22, 25, 41, 0.02)
            else:
                traffic.add_unanswered(time + 2, poller_ip, server_ip, 22, syn_count=3)


@register_benign
def simulate_load_balancer_health_checks(traffic):
    """HAProxy checks a web server, a database and a mail server every two seconds."""
    balancer_ip = traffic.get_home_ip(5, subnet=2)
    for host, (port, sent, received) in enumerate(((8080, 40, 150), (3306, 45, 90), (25, 30, 120)), 1):
        for time in generate_schedule(traffic, 2, hours=0.75):
            traffic.add_session(time, balancer_ip, traffic.get_home_ip(host, 3), port, sent, received, 0.004, 2)


@register_benign
def simulate_checks_over_ssh(traffic):
    """Nagios logs in every minute to run one command."""
    poller_ip, server_ip = traffic.get_home_ip(5, subnet=2), traffic.get_home_ip(1, 3)
    for time in generate_schedule(traffic, MINUTE, hours=12):
        traffic.add_session(time, poller_ip, server_ip, 22, 3100, traffic.vary_value(3600, 0.01), 0.4, exchanges=14)


@register_benign
def simulate_mail_polling(traffic):
    """Every workstation asks the provider for new mail every two minutes."""
    provider_ip = traffic.create_remote_ip()
    for workstation_ip in add_workstations(traffic):
        for time in generate_schedule(traffic, 2 * MINUTE, hours=9):
            traffic.add_session(time, workstation_ip, provider_ip, 993, 900, traffic.vary_value(5200, 0.02), 0.8, 8)


@register_benign
def simulate_http_api_client(traffic):
    """A batch job makes 3,000 similar requests without keep-alive."""
    client_ip, server_ip = traffic.get_home_ip(100), traffic.get_home_ip(10, subnet=2)
    for time in traffic.generate_poisson_times(0.2, 9 * HOUR, 9 * HOUR + 600):
        traffic.add_session(time, client_ip, server_ip, 80, traffic.vary_value(300), traffic.vary_value(900), 0.03)


@register_benign
def simulate_database_client_without_pool(traffic):
    """A web application opens a MySQL connection for each page."""
    application_ip, database_ip = traffic.get_home_ip(10, subnet=2), traffic.get_home_ip(11, subnet=2)
    page_sizes = ((420, 1900), (420, 1900), (610, 5200), (1500, 48_000), (380, 700))
    for time in traffic.generate_poisson_times(1, 9 * HOUR, 10 * HOUR):
        sent, received = map(traffic.vary_value, traffic.random.choice(page_sizes))
        traffic.add_session(time, application_ip, database_ip, 3306, sent, received, traffic.sample_lognormal(0.03), 6)


@register_benign
def simulate_domain_logons(traffic):
    """Windows opens a short connection for every Kerberos ticket and LDAP search."""
    controller_ip = traffic.get_home_ip(10, subnet=2)
    for workstation_ip in add_workstations(traffic):
        for burst_time in generate_schedule(traffic, 90 * MINUTE, hours=10, jitter=0.3):
            for index in range(25):
                port, sent, received = (88, 1700, 1750) if index % 3 else (389, 2600, 3100)
                sizes = (traffic.vary_value(sent, 0.05), traffic.vary_value(received, 0.05))
                traffic.add_session(burst_time + index * 0.2, workstation_ip, controller_ip, port, *sizes, 0.01, 2)


@register_benign
def simulate_dead_internal_server(traffic):
    """Every client retries a file server that refuses it, and a print server that is off."""
    for workstation_ip in add_workstations(traffic):
        for time in generate_schedule(traffic, 2 * MINUTE, hours=5):
            traffic.add_windows_refused(time, workstation_ip, traffic.get_home_ip(10, subnet=2), 445)
            traffic.add_unanswered(time + 7, workstation_ip, traffic.get_home_ip(11, subnet=2), 9100, syn_count=3)


@register_benign
def simulate_configuration_management(traffic):
    """Ansible without connection sharing logs in for each of 80 tasks, and copies a module of its own size."""
    controller_ip = traffic.get_home_ip(5, subnet=2)
    module_sizes = [traffic.sample_lognormal(110_000, 0.3) if task % 3 == 1 else 2900 for task in range(80)]
    for host, (task, size) in itertools.product(range(1, 6), enumerate(module_sizes)):
        time, received = 9 * HOUR + task * 1.5 + host * 0.01, traffic.vary_value(3800)
        traffic.add_session(time, controller_ip, traffic.get_home_ip(host, 3), 22, size, received, 0.6, 14)


@register_benign
def simulate_git_fetches(traffic):
    """A script fetches 60 repositories over SSH, most of them unchanged."""
    workstation_ip, server_ip = add_workstations(traffic)[0], traffic.create_remote_ip()
    for index in range(60):
        received = traffic.sample_lognormal(4500, 0.15) + (index % 5 == 0) * traffic.sample_lognormal(90_000)
        traffic.add_session(
            9 * HOUR + index * 1.6, workstation_ip, server_ip, 22, traffic.vary_value(3400, 0.02), received, 1.4, 14
        )


@register_benign
def simulate_tls_api_on_unusual_port(traffic):
    """A script makes 400 similar requests to Elasticsearch, each on a new connection."""
    client_ip, server_ip = traffic.get_home_ip(100), traffic.get_home_ip(10, subnet=2)
    for time in traffic.generate_poisson_times(0.5, 9 * HOUR, 9 * HOUR + 200):
        traffic.add_session(
            time, client_ip, server_ip, 9200, traffic.vary_value(900), traffic.vary_value(3300), 0.04, 3
        )


@register_benign
def simulate_newsletter(traffic):
    """An application submits one message for each of 500 subscribers to the home mail server."""
    application_ip, mail_ip = traffic.get_home_ip(10, subnet=2), traffic.get_home_ip(25, subnet=2)
    for time in traffic.generate_periodic_times(0.5, 9 * HOUR, 9 * HOUR + 250, jitter=0.3):
        traffic.add_session(time, application_ip, mail_ip, 587, traffic.vary_value(18_000, 0.01), 3900, 0.3, 9)


@register_benign
def simulate_directory_binds(traffic):
    """A web application checks each request's credentials with a new LDAP connection, all day."""
    application_ip, directory_ip = traffic.get_home_ip(10, subnet=2), traffic.get_home_ip(11, subnet=2)
    for time in traffic.generate_poisson_times(10, 8 * HOUR, 17 * HOUR):
        traffic.add_session(time, application_ip, directory_ip, 389, traffic.vary_value(210), 460, 0.02, 3)


@register_benign
def simulate_cache_client_without_pool(traffic):
    """A web application opens a Redis connection to read the session of each request."""
    application_ip, cache_ip = traffic.get_home_ip(10, subnet=2), traffic.get_home_ip(11, subnet=2)
    for time in traffic.generate_poisson_times(1, 9 * HOUR, 10 * HOUR):
        traffic.add_session(time, application_ip, cache_ip, 6379, 110, traffic.vary_value(420, 0.2), 0.003, 3)


# Like a flood


@register_benign
def simulate_busy_web_server(traffic):
    """The log begins with the server already at 150 connections a second."""
    server_ip, visitor_ips = traffic.get_home_ip(10, subnet=2), traffic.create_remote_ips(4000)
    for time in traffic.generate_poisson_times(1 / 150, 9 * HOUR, 9 * HOUR + 130):
        sent, received = traffic.sample_lognormal(1500, 0.5), traffic.sample_lognormal(25_000, 1.5)
        visitor_ip = traffic.random.choice(visitor_ips)
        traffic.add_session(time, visitor_ip, server_ip, 443, sent, received, traffic.sample_lognormal(1), 3)


@register_benign
def simulate_busy_dns_server(traffic):
    client_ips = [traffic.get_home_ip(host, subnet) for host in range(1, 200) for subnet in (4, 5)]
    for time in traffic.generate_poisson_times(1 / 300, 9 * HOUR, 9 * HOUR + 65):
        sent, received = traffic.vary_value(45, 0.3), traffic.vary_value(150, 0.6)
        traffic.add_datagrams(time, traffic.random.choice(client_ips), traffic.resolver_ip, 53, sent, received, 0.002)


@register_benign
def simulate_syslog_and_video_streams(traffic):
    """Both are one-way UDP that lasts all day."""
    collector_ip = traffic.get_home_ip(10, subnet=2)
    for host, (port, packet_rate, size) in enumerate(((514, 300, 200), (5004, 900, 1300), (2055, 100, 1400)), 1):
        packet_count = packet_rate * DAY
        sender_ip = traffic.get_home_ip(host, 3)
        traffic.add_datagrams(0, sender_ip, collector_ip, port, packet_count * size, 0, DAY, (packet_count, 0))


@register_benign
def simulate_start_of_working_day(traffic):
    """An intranet server that was idle overnight gets 60 connections a second as 300 employees log in."""
    server_ip = traffic.get_home_ip(10, subnet=2)
    client_ips = [traffic.get_home_ip(host, subnet) for host in range(1, 151) for subnet in (4, 5)]
    for mean_gap, start, end in ((60, 0, 9 * HOUR), (1 / 60, 9 * HOUR, 9 * HOUR + 120)):
        for time in traffic.generate_poisson_times(mean_gap, start, end):
            received = traffic.sample_lognormal(25_000, 1.5)
            traffic.add_session(time, traffic.random.choice(client_ips), server_ip, 443, 1500, received, 0.5, 3)


# Like a beacon


@register_benign
def simulate_ntp_clients(traffic):
    """Each host has four servers of its own from the pool."""
    for workstation_ip in add_workstations(traffic, 3):
        for server_ip, period in zip(traffic.create_remote_ips(4), (64, 256, 1024, 1024), strict=True):
            for time in generate_schedule(traffic, period, hours=12):
                traffic.add_datagrams(time, workstation_ip, server_ip, 123, 48, 48, 0.03, src_port=123)


@register_benign
def simulate_forwarding_resolver(traffic):
    """It forwards its clients' queries to two upstreams, and probes both every minute."""
    add_workstations(traffic)
    for upstream_ip in traffic.create_remote_ips(2):
        for time in generate_schedule(traffic, MINUTE, hours=12):
            traffic.add_query(time, traffic.resolver_ip, "probe.site0.example", resolver_ip=upstream_ip)
        for time in traffic.generate_poisson_times(40, 0, 12 * HOUR):
            name = f"www.site{traffic.random.randrange(500)}.example"
            traffic.add_query(time, traffic.resolver_ip, name, resolver_ip=upstream_ip)


@register_benign
def simulate_operating_system_telemetry(traffic):
    services = list(zip(traffic.create_remote_ips(3), (5 * MINUTE, 15 * MINUTE, HOUR), strict=True))
    for workstation_ip, (server_ip, period) in itertools.product(add_workstations(traffic), services):
        for time in generate_schedule(traffic, period, hours=24, jitter=0.02):
            traffic.add_session(time, workstation_ip, server_ip, 443, traffic.vary_value(2400), 4700, 0.5, 3)


@register_benign
def simulate_telemetry_behind_many_addresses(traffic):
    """Every host uses one service, but DNS gives each host another of its addresses."""
    for workstation_ip in add_workstations(traffic):
        server_ip = traffic.create_remote_ip()
        for time in generate_schedule(traffic, 5 * MINUTE, hours=16, jitter=0.02):
            traffic.add_query(time - 0.03, workstation_ip, "events.vendor.example", (server_ip,))
            traffic.add_session(time, workstation_ip, server_ip, 443, traffic.vary_value(2400), 4700, 0.5, 3)


@register_benign
def simulate_metrics_scraping(traffic):
    for host in range(1, 4):
        for time in generate_schedule(traffic, 30, hours=8):
            server_ip, size = traffic.get_home_ip(host, 3), traffic.vary_value(14_000, 0.01)
            traffic.add_session(time, traffic.get_home_ip(5, subnet=2), server_ip, 9100, 250, size, 0.05)


@register_benign
def simulate_video_streaming(traffic):
    """A player fetches a segment every six seconds for the length of a film."""
    workstation_ip, server_ip = add_workstations(traffic)[0], traffic.create_remote_ip()
    for time in traffic.generate_periodic_times(6, 19 * HOUR, 21.5 * HOUR, jitter=0.05):
        traffic.add_session(time, workstation_ip, server_ip, 443, 1400, traffic.vary_value(3e6, 0.4), 1.2, 3)


@register_benign
def simulate_browser_tab_that_polls(traffic):
    """A news page refreshes its ticker every 30 seconds while the user reads it for 40 minutes."""
    workstation_ip, server_ip = add_workstations(traffic)[0], traffic.create_remote_ip()
    for _ in range(6):
        size = traffic.sample_lognormal(200_000)
        traffic.add_session(12 * HOUR + traffic.random.random(), workstation_ip, server_ip, 443, 3000, size, 9, 5)
    for time in traffic.generate_periodic_times(30, 12 * HOUR + 30, 12 * HOUR + 40 * MINUTE):
        traffic.add_session(time, workstation_ip, server_ip, 443, 1300, traffic.vary_value(6000, 0.05), 0.3, 3)


@register_benign
def simulate_uptime_monitor(traffic):
    """A monitoring service requests a public server's front page every minute, among its visitors."""
    server_ip, monitor_ip = traffic.get_home_ip(10, subnet=2), traffic.create_remote_ip()
    for time in traffic.generate_poisson_times(30, 0, 12 * HOUR):
        traffic.add_session(
            time, traffic.create_remote_ip(), server_ip, 443, 1500, traffic.sample_lognormal(60_000), 2, 3
        )
    for time in generate_schedule(traffic, MINUTE, hours=12):
        traffic.add_session(time, monitor_ip, server_ip, 443, 800, 19_000, 0.3, 3)


@register_benign
def simulate_uplink_check(traffic):
    """The router pings a public resolver once a minute. The office also sends its DNS queries there."""
    add_workstations(traffic)
    router_ip, upstream_ip = traffic.get_home_ip(1), traffic.create_remote_ip()
    for time in generate_schedule(traffic, MINUTE, hours=12):
        traffic.add_ping(time, router_ip, upstream_ip, is_answered=True)
    for time in traffic.generate_poisson_times(40, 0, 12 * HOUR):
        traffic.add_query(
            time, traffic.resolver_ip, f"www.site{traffic.random.randrange(500)}.example", resolver_ip=upstream_ip
        )


@register_benign
def simulate_stun_keep_alives(traffic):
    """A mesh VPN client measures its latency to twelve relays every five minutes."""
    workstation_ip = add_workstations(traffic)[0]
    relay_ips = traffic.create_remote_ips(12)
    for time, relay_ip in itertools.product(generate_schedule(traffic, 5 * MINUTE, hours=12), relay_ips):
        traffic.add_datagrams(time, workstation_ip, relay_ip, 3478, 40, 32, 0.05, src_port=41_641)


@register_benign
def simulate_resolver_over_tls(traffic):
    """The home resolver forwards over TLS, on connections that close after ten idle seconds."""
    add_workstations(traffic)
    upstream_ip = traffic.create_remote_ip()
    for time in traffic.generate_poisson_times(30, 0, 12 * HOUR):
        query_count = int(traffic.sample_lognormal(1)) + 1
        sizes = (500 + 150 * query_count, 3400 + 490 * query_count)
        traffic.add_session(time, traffic.resolver_ip, upstream_ip, 853, *sizes, 10 + query_count, 2 + query_count)


# Like a long connection or exfiltration


@register_benign
def simulate_push_service(traffic):
    server_ip = traffic.create_remote_ip()
    for workstation_ip in add_workstations(traffic):
        start = traffic.random.uniform(0, HOUR)
        traffic.add_session(start, workstation_ip, server_ip, 5228, 30_000, 45_000, 22 * HOUR, exchanges=300)


@register_benign
def simulate_push_service_behind_many_addresses(traffic):
    """Each host holds a connection to another address of one provider's subnet."""
    prefix = "203.0.113." if traffic.ip_version == 4 else "3fff:7::"
    for index, workstation_ip in enumerate(add_workstations(traffic), 1):
        start = traffic.random.uniform(0, HOUR)
        traffic.add_session(start, workstation_ip, f"{prefix}{index}", 443, 30_000, 45_000, 22 * HOUR, exchanges=300)


@register_benign
def simulate_long_internal_sessions(traffic):
    workstation_ip = add_workstations(traffic)[0]
    for host, port in enumerate((22, 445, 5432), 1):
        traffic.add_session(HOUR, workstation_ip, traffic.get_home_ip(host, 3), port, 2e6, 9e6, 22 * HOUR, 9000)


@register_benign
def simulate_large_downloads(traffic):
    """Acknowledgements alone add up to hundreds of megabytes outbound."""
    workstation_ip = add_workstations(traffic)[0]
    traffic.add_session(10 * HOUR, workstation_ip, traffic.create_remote_ip(), 443, 2000, 40e9, 400)
    packets = (700_000, 7_000_000)
    traffic.add_datagrams(12 * HOUR, workstation_ip, traffic.create_remote_ip(), 443, 3e7, 9e9, 150, packets)


@register_benign
def simulate_backup_to_internal_server(traffic):
    for index, workstation_ip in enumerate(add_workstations(traffic)):
        traffic.add_session(22 * HOUR + index * 600, workstation_ip, traffic.get_home_ip(10, 2), 445, 50e9, 4e6, 500)


@register_benign
def simulate_video_calls(traffic):
    """In the second call the user presents, and sends three times what arrives."""
    workstation_ip = add_workstations(traffic)[0]
    for start, sent, received in ((10 * HOUR, 900e6, 1100e6), (14 * HOUR, 1200e6, 400e6)):
        packets = (round(sent / 1000), round(received / 700))
        traffic.add_datagrams(start, workstation_ip, traffic.create_remote_ip(), 8801, sent, received, HOUR, packets)


@register_benign
def simulate_vpn_for_a_working_day(traffic):
    workstation_ip = add_workstations(traffic)[0]
    packets = (900_000, 1_700_000)
    traffic.add_datagrams(9 * HOUR, workstation_ip, traffic.create_remote_ip(), 4500, 3e8, 2e9, 8 * HOUR, packets, 4500)


@register_benign
def simulate_quic_browsing(traffic):
    workstation_ip, site_ips = traffic.get_home_ip(100), traffic.create_remote_ips(400)
    for time in traffic.generate_poisson_times(8, 9 * HOUR, 13 * HOUR):
        index = int(len(site_ips) ** traffic.random.random())
        received = traffic.sample_lognormal(40_000, 1.8) if index % 10 else 0
        sent, duration = traffic.sample_lognormal(5000, 0.5), traffic.sample_lognormal(5)
        traffic.add_datagrams(time, workstation_ip, site_ips[index], 443, sent, received, duration)


@register_benign
def simulate_public_download_server(traffic):
    """A home server sends gigabytes, on connections that its visitors open."""
    add_workstations(traffic)
    for time in traffic.generate_poisson_times(10 * MINUTE, 0, DAY):
        size = traffic.sample_lognormal(5e8)
        traffic.add_session(time, traffic.create_remote_ip(), traffic.get_home_ip(10, 2), 443, 900, size, size / 5e6)


@register_benign
def simulate_speed_test(traffic):
    workstation_ip, server_ip = add_workstations(traffic)[0], traffic.create_remote_ip()
    for _ in range(6):
        traffic.add_session(12 * HOUR, workstation_ip, server_ip, 8080, 2000, traffic.vary_value(1e8), 15)
        traffic.add_session(12 * HOUR + 16, workstation_ip, server_ip, 8080, traffic.vary_value(9e7), 2000, 15)


@register_benign
def simulate_shared_cloud_storage(traffic):
    """Every workstation synchronizes with the company's provider, and one uploads a video."""
    workstation_ips, provider_ip = add_workstations(traffic), traffic.create_remote_ip()
    for workstation_ip in workstation_ips:
        for time in traffic.generate_poisson_times(20 * MINUTE, 8 * HOUR, 17 * HOUR):
            sent, received = traffic.sample_lognormal(200_000, 2), traffic.sample_lognormal(200_000, 2)
            traffic.add_session(time, workstation_ip, provider_ip, 443, sent, received, 20, 5)
    traffic.add_session(15 * HOUR, workstation_ips[0], provider_ip, 443, 6e8, 90_000, 200)


@register_benign
def simulate_site_to_site_vpn(traffic):
    add_workstations(traffic)
    gateway_ip, packets = traffic.get_home_ip(1), (9_000_000, 11_000_000)
    traffic.add_datagrams(0, gateway_ip, traffic.create_remote_ip(), 4500, 6e9, 8e9, DAY, packets, src_port=4500)


# Like a DNS tunnel or an indicator


@register_benign
def simulate_content_delivery_names(traffic):
    """Content delivery networks put generated labels in their names, and clients then connect to the answers."""
    edge_ips = traffic.create_remote_ips(40)
    for workstation_ip in add_workstations(traffic, 3, 9 * HOUR, 17 * HOUR):
        for time in traffic.generate_poisson_times(45, 9 * HOUR, 17 * HOUR):
            name = traffic.random.choice(
                (
                    f"d{traffic.create_label(13, 'abcdefghijklmnopqrstuvwxyz0123456789')}.cloudfront.net",
                    f"rr{traffic.random.randrange(9)}---sn-{traffic.create_label(8)}.video-cdn.example",
                    f"{traffic.create_label(32)}.safeframe.advertising.example",
                )
            )
            edge_ip = traffic.random.choice(edge_ips)
            traffic.add_query(time, workstation_ip, name, (edge_ip,))
            traffic.add_session(time + 0.03, workstation_ip, edge_ip, 443, 1500, traffic.sample_lognormal(60_000), 2, 3)


@register_benign
def simulate_reverse_and_block_list_lookups(traffic):
    """A mail server looks up each client's address, in reverse DNS and in a block list."""
    mail_ip = traffic.get_home_ip(25, subnet=2)
    for time in traffic.generate_poisson_times(15, 9 * HOUR, 13 * HOUR):
        octets = ".".join(str(traffic.random.randrange(256)) for _ in range(4))
        traffic.add_query(time, mail_ip, f"{octets}.in-addr.arpa", query_type="PTR")
        traffic.add_query(time, mail_ip, f"{'.'.join(traffic.create_label(32))}.ip6.arpa", query_type="PTR")
        traffic.add_query(time + 0.1, mail_ip, f"{octets}.zen.blocklist.example", query_type="A")


@register_benign
def simulate_near_matches_of_indicators(traffic):
    workstation_ip = add_workstations(traffic)[0]
    network, server_ip = (
        ("203.0.113.0/25", "203.0.113.128") if traffic.ip_version == 4 else ("3fff:7::/32", "3fff:8::1")
    )
    traffic.indicators += [network, "listed.example"]
    for name in ("unlisted.example", "listed.example.org"):
        traffic.add_query(10 * HOUR, workstation_ip, name, (server_ip,))
    traffic.add_session(10 * HOUR + 1, workstation_ip, server_ip, 443, 900, 5000, 1)


@register_benign
def simulate_blocked_probe_from_listed_address(traffic):
    """Lists of scanners match every day on a public address, and a probe that nothing answers is no compromise."""
    add_workstations(traffic)
    scanner_ip = traffic.create_remote_ip()
    traffic.indicators.append(scanner_ip)
    traffic.add_unanswered(10 * HOUR, scanner_ip, traffic.get_home_ip(10, subnet=2), 23)


@register_benign
def simulate_antivirus_reputation_queries(traffic):
    """Every workstation's antivirus looks up file hashes in its vendor's DNS zone."""
    for workstation_ip in add_workstations(traffic):
        for time in traffic.generate_poisson_times(MINUTE, 9 * HOUR, 17 * HOUR):
            name = f"0.11-a3091081.{traffic.create_label(26, BASE32_ALPHABET)}.avqs.vendor.example"
            traffic.add_query(time, workstation_ip, name, ("127.129.0.128",), query_type="A")
