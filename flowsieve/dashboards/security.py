"""The Security dashboard: hosts, incidents, alerts, findings and accuracy in replay."""

from flowsieve.dashboards.accuracy import MEASURES, PERCENTAGE, build_confusion_query, build_measure_query
from flowsieve.dashboards.health import SERVICE_STATUS
from flowsieve.dashboards.panels import (
    COUNT,
    RATIO,
    SEVERITY_COLORS,
    Column,
    Dashboard,
    Panel,
    Row,
    StoreTable,
    create_rate_unit,
)
from flowsieve.dashboards.promql import (
    SENSOR_SELECTOR,
    build_attack_ratio_query,
    build_rate_query,
    build_total_query,
)

_FLOW_TOTAL = build_total_query("flows", selector=SENSOR_SELECTOR)
_BLOCKED_ADDRESSES = (  # processes with a store share one list
    "max(flowsieve_blocked_addresses and on (job, instance) flowsieve_store_up) or sum(flowsieve_blocked_addresses)"
)
_NO_INCIDENT_SERVICE = "The incident service is not running"
_ALERT_RATE = create_rate_unit("alerts")


def _build_totals_by_category(counter: str, selector: str = "") -> dict[str, str]:
    return {"{{category}}": f"sort_desc({build_total_query(counter, 'category', selector)} > 0)"}


_OVERVIEW = [
    Panel("number", "Flows", COUNT, "Flows scored in the time range.", {"flows": _FLOW_TOTAL}, no_data_text="No flows"),
    Panel(
        "number", "Alerts", COUNT, "Attack verdicts in the time range, before the allow-list.",
        {
            "alerts": build_total_query("attacks", selector=SENSOR_SELECTOR)
            + f"\nor 0 * group(last_over_time(flowsieve_flows_total{SENSOR_SELECTOR}[$__range]))"
        },
        no_data_text="No flows",
    ),
    Panel(
        "number", "Open incidents", COUNT, "Incidents that have not closed yet, on all sensors.",
        {"open": "sum(flowsieve_open_incidents)"}, is_required=True, no_data_text="Unknown",
    ),
    Panel(
        "number", "High or critical", COUNT, "Open incidents of the top two severities, on all sensors.",
        {"severe": 'sum(flowsieve_open_incidents{severity=~"high|critical"})'},
        alarm_threshold=1, is_required=True, no_data_text="Unknown",
    ),
    Panel(
        "number", "Blocked addresses", COUNT, "Addresses on the block list. Replayed traffic never gets there.",
        {"blocked": _BLOCKED_ADDRESSES}, is_required=True, no_data_text="Unknown",
    ),
]  # fmt: skip

_RANKED_HOSTS = StoreTable(
    "Hosts by risk",
    "The hosts with the highest risk now, from the store, whatever the sensor and time range."
    " A host links to the console.",
    "ranked_hosts",
    [
        Column("Host", "host", 180, "/hosts/"),
        Column("Risk", "round(risk)::integer", 90),
        Column("Severity", "severity", 120),
        Column("Role", "role", 110),
        Column("Evidence", "evidence"),
        Column("Incidents", "incident_count", 110),
        Column("Sensor", "sensor", 140),
        Column("Last seen", "last_seen", 180),
    ],
    "risk DESC, host",
)

_OPEN_INCIDENTS = StoreTable(
    "Who attacked whom",
    "The most severe open incidents that are new or acknowledged, from the store, whatever the sensor and time range."
    " An incident links to the console.",
    "open_incidents",
    [
        Column("Incident", "id", 180, "/incidents/"),
        Column("Severity", "severity", 110),
        Column("Source", "source", 135),
        Column("Target", "target", 135),
        Column("Category", "category", 125),
        Column("Sensor", "sensor", 125),
        Column("Last seen", "last_seen", 165),
        Column("Summary", "summary"),
    ],
    "level DESC, last_seen DESC, id",
)

_ALERTS = [
    Panel(
        "stacked", "Alert rate by category", _ALERT_RATE, "Attack verdicts, by the likeliest attack class.",
        {"{{category}}": build_rate_query("attacks", "category", SENSOR_SELECTOR)},
    ),
    Panel(
        "bars", "Alerts by category", COUNT, "Attack verdicts in the time range.",
        _build_totals_by_category("attacks", SENSOR_SELECTOR),
    ),
    Panel(
        "lines", "Share of flows that alert", RATIO, "On a quiet network this stays near the false-alarm budget.",
        {"{{sensor}}": build_attack_ratio_query("sensor")}, no_data_text="No flows",
    ),
]  # fmt: skip

_FINDINGS = [
    Panel(
        "bars", "Findings by category", COUNT,
        "Revisions of findings in the time range, on all sensors. A pattern that lasts is revised many times.",
        _build_totals_by_category("findings"),
    ),
    Panel(
        "stacked", "Finding rate by severity", create_rate_unit("findings"), "Revisions of findings, on all sensors.",
        {name: build_rate_query("findings", selector=f'{{severity="{name}"}}') for name in SEVERITY_COLORS},
        series_colors=SEVERITY_COLORS,
    ),
    Panel(
        "lines", "Findings by outcome", create_rate_unit("findings"),
        "Revisions counted into an incident, withdrawn, deduplicated, or on the allow-list. All sensors.",
        {"{{outcome}}": build_rate_query("incident_findings", "outcome")}, no_data_text=_NO_INCIDENT_SERVICE,
    ),
]  # fmt: skip

_INCIDENTS = [
    Panel(
        "bars", "Incidents by category", COUNT, "Incidents opened in the time range.",
        _build_totals_by_category("incidents_opened", SENSOR_SELECTOR), no_data_text="No incidents",
    ),
    Panel(
        "stacked", "Open incidents by severity", COUNT, "Incidents that have not closed yet, on all sensors.",
        {name: f'sum(flowsieve_open_incidents{{severity="{name}"}})' for name in SEVERITY_COLORS},
        series_colors=SEVERITY_COLORS,
    ),
    Panel(
        "lines", "Alerts by outcome", _ALERT_RATE,
        "Counted into an incident, withdrawn by the router, deduplicated, or on the allow-list. All sensors.",
        {"{{outcome}}": build_rate_query("incident_alerts", "outcome")},
    ),
]  # fmt: skip

_MEASURE_DESCRIPTIONS = {
    "Accuracy": "Verdicts that match the label",
    "Detection rate": "Labelled attacks that alerted",
    "False-alarm rate": "Labelled benign flows that alerted",
}
_VALIDATION_QUERIES = {"False-alarm rate": {"in validation": "max(flowsieve_expected_false_alarm_ratio)"}}

_MEASURE_TOTALS = [
    Panel(
        "number", measure, PERCENTAGE, f"{_MEASURE_DESCRIPTIONS[measure]}, in the time range. All sensors.",
        {"live": build_measure_query(measure, build_total_query, "outcomes")},
    )
    for measure in MEASURES
]  # fmt: skip

_MEASURE_CHARTS = [
    Panel(
        "lines", f"{measure} over time", RATIO, f"{_MEASURE_DESCRIPTIONS[measure]}. All sensors.",
        {"live": build_measure_query(measure, build_rate_query, "outcomes"), **_VALIDATION_QUERIES.get(measure, {})},
    )
    for measure in MEASURES
]  # fmt: skip

_CONFUSION = Panel(
    "matrix", "Confusion matrix", COUNT, "Flows in the time range: a row per label, a column per verdict.",
    {"flows": build_confusion_query()},
)  # fmt: skip

DASHBOARD = Dashboard(
    "security",
    "Security",
    "Hosts by risk, open incidents, alerts and findings, and live accuracy while labelled flows are replayed.",
    [
        Row("Overview", [SERVICE_STATUS, _OVERVIEW]),
        Row("Hosts and open incidents", [[_RANKED_HOSTS], [_OPEN_INCIDENTS]]),
        Row("Alerts", [_ALERTS], "No alerts"),
        Row("Findings", [_FINDINGS], "No findings"),
        Row("Incidents", [_INCIDENTS], _NO_INCIDENT_SERVICE),
        Row("Accuracy in replay", [_MEASURE_TOTALS, _MEASURE_CHARTS, [_CONFUSION]], "No labelled flows"),
    ],
)
