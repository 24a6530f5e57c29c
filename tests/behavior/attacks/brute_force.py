"""Simulated password guessing."""

from collections.abc import Iterable
from dataclasses import replace

from tests.behavior.attacks.common import ATTACK_TIME, add_background, add_deadline, register_attack
from tests.behavior.scenarios import HOUR, Expected, Traffic

_LOGIN_SESSIONS = {
    "ssh": (1500, 2300, 11.0, 12),
    "rdp": (1350, 1750, 0.4, 5),
    "ftp": (95, 230, 9.0, 6),
    "telnet": (70, 190, 5.0, 9),
    "smb": (720, 610, 0.03, 3),
}
"""The payload bytes sent and received, the seconds and the round trips of a connection with failed logins."""


def add_guesses(
    traffic: Traffic, src_ip: str, dst_ip: str, port: int, service: str, times: Iterable[float]
) -> Expected:
    sent, received, duration, exchanges = _LOGIN_SESSIONS[service]
    times = list(times)
    for time in times:
        sent_bytes = sent + traffic.random.randrange(32)
        traffic.add_session(
            time, src_ip, dst_ip, port, sent_bytes, received, traffic.vary_value(duration, 0.2), exchanges
        )
    return Expected("Brute force", src_ip, dst_ip, port, flows=len(times), spoofable=False)


def add_hydra(traffic: Traffic, src_ip: str, dst_ip: str, port: int, service: str, task_count: int = 16) -> Expected:
    """Add five minutes of hydra, each of whose tasks reconnects when the server closes its connection."""
    period = max(_LOGIN_SESSIONS[service][2] * 1.2, 1.0)
    times = [
        time
        for task in range(task_count)
        for time in traffic.generate_periodic_times(period, ATTACK_TIME + task * 0.01, ATTACK_TIME + 300, 0.1, "longer")
    ]
    return add_deadline(add_guesses(traffic, src_ip, dst_ip, port, service, times))


@register_attack
def simulate_hydra_ssh(traffic):
    _, server_ip = add_background(traffic)
    return add_hydra(traffic, traffic.create_remote_ip(), server_ip, 22, "ssh")


@register_attack
def simulate_hydra_ssh_with_four_tasks(traffic):
    """hydra itself recommends `-t 4` for SSH."""
    return add_hydra(traffic, *add_background(traffic), 22, "ssh", task_count=4)


@register_attack
def simulate_hydra_rdp(traffic):
    _, server_ip = add_background(traffic)
    return add_hydra(traffic, traffic.create_remote_ip(), server_ip, 3389, "rdp", task_count=4)


@register_attack
def simulate_hydra_ftp(traffic):
    return add_hydra(traffic, *add_background(traffic), 21, "ftp")


@register_attack
def simulate_hydra_on_unusual_port(traffic):
    _, server_ip = add_background(traffic)
    return add_hydra(traffic, traffic.create_remote_ip(), server_ip, 22_022, "ssh")


@register_attack
def simulate_outbound_telnet_guessing(traffic):
    """The server's replies are too small to tell from bare headers, so the source may count as spoofable."""
    workstation_ip, _ = add_background(traffic)
    return replace(add_hydra(traffic, workstation_ip, traffic.create_remote_ip(), 23, "telnet", 8), spoofable=None)


@register_attack
def simulate_smb_guessing(traffic):
    times = traffic.generate_periodic_times(0.1, ATTACK_TIME, ATTACK_TIME + 90, jitter=0.3)
    return add_deadline(add_guesses(traffic, *add_background(traffic), 445, "smb", times))


@register_attack
def simulate_slow_ssh_guessing(traffic):
    """About one connection in three minutes stays under fail2ban's default of five failures in ten minutes."""
    _, server_ip = add_background(traffic, end=20 * HOUR)
    times = traffic.generate_periodic_times(180, ATTACK_TIME, 20 * HOUR, jitter=0.4)
    return add_guesses(traffic, traffic.create_remote_ip(), server_ip, 22, "ssh", times)


@register_attack
def simulate_ssh_guessing_then_login(traffic):
    _, server_ip = add_background(traffic)
    expected = add_hydra(traffic, traffic.create_remote_ip(), server_ip, 22, "ssh")
    traffic.add_session(ATTACK_TIME + 400, expected.src_ip, server_ip, 22, 48_000, 910_000, 1500, exchanges=700)
    return replace(expected, flows=None, measurements={"success_seconds": 1500})


@register_attack
def simulate_ssh_guessing_with_stalled_sessions(traffic):
    """An overloaded sshd drops a third of hydra's connections before the key exchange."""
    _, server_ip = add_background(traffic)
    expected = add_hydra(traffic, traffic.create_remote_ip(), server_ip, 22, "ssh")
    for time in traffic.generate_poisson_times(1.7, ATTACK_TIME, ATTACK_TIME + 300):
        traffic.add_flow(time, expected.src_ip, server_ip, 22, "RSTR", "ShADr", (3, 2), (22, 0), 0.05)
    return replace(expected, flows=None)
