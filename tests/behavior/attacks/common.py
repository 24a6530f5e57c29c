"""The registry of simulated attacks, and what the scenarios of several categories share."""

from dataclasses import replace

from tests.behavior.scenarios import HOUR, START_TIME, Expected, Flow, ScenarioRegistry, Traffic

ATTACKS = ScenarioRegistry()
register_attack = ATTACKS.register_scenario

ATTACK_TIME = 10 * HOUR + 17.3
REPORT_DEADLINE = 60


def add_background(traffic: Traffic, start: float = 9 * HOUR, end: float = 11 * HOUR) -> tuple[str, str]:
    """Add the office's traffic; return the address of one of its workstations and that of a server."""
    traffic.add_office(start, end)
    return traffic.get_home_ip(100), traffic.get_home_ip(10, subnet=2)


def add_deadline(expected: Expected, deadline: float = REPORT_DEADLINE, start_time: float = ATTACK_TIME) -> Expected:
    return replace(expected, start_time=START_TIME + start_time, deadline=deadline)


def add_check_in(traffic: Traffic, time: float, src_ip: str, dst_ip: str, port: int = 443) -> Flow:
    """Add an implant's TLS request for commands, to which the server replies that there are none."""
    return traffic.add_session(time, src_ip, dst_ip, port, 1130, 1870, traffic.vary_value(0.25, 0.3), exchanges=3)
