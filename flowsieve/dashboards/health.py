"""Queries and panels for the state of the services, which do not depend on a failed service reporting itself."""

from flowsieve.dashboards.panels import COUNT, Panel
from flowsieve.dashboards.promql import add_service_label, build_series_rates, sum_by_service

_REQUIRED_SERVICES = ("detector", "incidents")
_SERVICE_STATES = ("Up", "Lagging", "Unhealthy", "Down")

_RECENT_PROCESSES = "max_over_time(flowsieve_service_info[1d])"
_UNREACHABLE_PROCESSES = f"({_RECENT_PROCESSES} and on (job, instance) up == 0)"
_FAILING_PROCESSES = f"({add_service_label('flowsieve_healthy')} == 0)"
_DOWN_SERVICES = " or ".join(
    [
        # An optional service is deployed if it ran recently, or if Kafka has offsets of its group.
        f"group by (service) ({_RECENT_PROCESSES} or flowsieve_group_lag_messages)"
        " unless on (service) flowsieve_service_info",
        *(f'absent(flowsieve_service_info{{service="{service}"}})' for service in _REQUIRED_SERVICES),
    ]
)

_REPORTED_LAG = sum_by_service("flowsieve_consumer_lag_messages")
LAG_BY_SERVICE = (
    f"({_REPORTED_LAG} unless on (service) {_FAILING_PROCESSES}\n"
    f"or max by (service) (flowsieve_group_lag_messages)\nor {_REPORTED_LAG})"
)
"""A healthy service's own report takes precedence: Kafka's offsets also count what it has read but not committed."""
_INPUT_RATE = sum_by_service(build_series_rates("flowsieve_messages_in_total", "5m"))
_LAGGING_SERVICES = f"({LAG_BY_SERVICE} > 1000 + 60 * ({_INPUT_RATE} or 0 * {LAG_BY_SERVICE}))"
"""The condition of the rule FlowsieveLagging."""


def _create_status_panel(title: str, service: str, note: str = "") -> Panel:
    conditions = (
        "flowsieve_service_info",
        _LAGGING_SERVICES,
        f"{_FAILING_PROCESSES} or {_UNREACHABLE_PROCESSES}",
        _DOWN_SERVICES,
    )
    service_label = f'label_replace(vector(1), "service", "{service}", "", "")'
    states = [
        f"{state_index} * group(({condition}) and on (service) {service_label})"
        for state_index, condition in enumerate(conditions)
    ]
    is_required = service in _REQUIRED_SERVICES
    return Panel(
        "number", title, COUNT,
        "Down: no replica is running. Unhealthy: a replica fails its health check or its scrape."
        f" Lagging: over a minute's work and 1,000 messages are waiting.{note}",
        {service: "\nor ".join(reversed(states))},
        alarm_threshold=1, value_texts=_SERVICE_STATES,
        is_required=is_required, no_data_text="Unknown" if is_required else "Not deployed",
    )  # fmt: skip


_ALERT_SELECTOR = 'alertname=~"Flowsieve.+"'

SERVICE_STATUS = [
    _create_status_panel("Detector", "detector"),
    _create_status_panel("Incident service", "incidents"),
    _create_status_panel("Router", "router", " The router is optional."),
    Panel(
        "number", "Consumer lag over limit", COUNT,
        "Messages waiting for the services that are lagging. It is unknown if a service is down and no other one"
        " reports its lag from Kafka's offsets.",
        {
            "messages": f"sum({_LAGGING_SERVICES})\nor 0 * sum({LAG_BY_SERVICE})"
            f" unless on () (({_DOWN_SERVICES}) unless on (service) flowsieve_group_lag_messages)"
        },
        alarm_threshold=1, is_required=True, no_data_text="Unknown",
    ),
    Panel(
        "number", "Firing rules", COUNT,
        "Alert rules about flowsieve's own health. The Pipeline dashboard lists them. Prometheus must load rules.yml.",
        {"firing": f'count(ALERTS{{{_ALERT_SELECTOR}, alertstate="firing"}})'},
        alarm_threshold=1, no_data_text="None",
    ),
]  # fmt: skip

UNHEALTHY_PROCESSES = Panel(
    "number", "Unhealthy processes", COUNT,
    "Processes that fail their health check or their scrape. A service without any process counts as one.",
    {
        "unhealthy": f"count({_FAILING_PROCESSES} or {_UNREACHABLE_PROCESSES} or on (service) ({_DOWN_SERVICES}))"
        " or vector(0)"
    },
    alarm_threshold=1, is_required=True,
)  # fmt: skip

ALERT_RULES = Panel(
    "rules", "Firing and pending rules", COUNT,
    "Each rule has a runbook entry under its name in docs/monitoring.md. Prometheus must load rules.yml.",
    {"rules": f"ALERTS{{{_ALERT_SELECTOR}}}"}, no_data_text="No rule is firing",
)  # fmt: skip
