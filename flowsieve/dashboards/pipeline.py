"""The Pipeline dashboard: the state of the services, throughput, lag, losses, outputs and resources."""

from flowsieve.dashboards.health import ALERT_RULES, LAG_BY_SERVICE, SERVICE_STATUS, UNHEALTHY_PROCESSES
from flowsieve.dashboards.panels import BYTES, COUNT, RATIO, SECONDS, Dashboard, Panel, Row, create_rate_unit
from flowsieve.dashboards.promql import (
    SENSOR_SELECTOR,
    add_service_label,
    build_percentile_queries,
    build_rate_query,
    build_series_rates,
    build_total_query,
    sum_by_service,
)

_DETECTORS = 'flowsieve_service_info{service="detector"}'
_DETECTOR_LATENCY = build_percentile_queries(
    f"{build_series_rates('flowsieve_latency_seconds_bucket')} and on (job, instance) {_DETECTORS}"
)
_PROCESS_LEGEND = "{{service}} {{instance}}"
_FLOW_RATE = create_rate_unit("flows")
_MESSAGE_RATE = create_rate_unit("messages")
_RECORD_RATE = create_rate_unit("records")
_NOT_REPORTED = "Not reported"
"""The option is not in use, or its service is down."""

_OVERVIEW = [
    Panel(
        "number", "Flow rate", _FLOW_RATE._replace(decimals=0), "Scored by all detectors.",
        {"flows": build_rate_query("flows", selector=SENSOR_SELECTOR)}, no_data_text="No flows",
    ),
    Panel(
        "number", "Detectors", COUNT, "Replicas of the detector that Prometheus finds.",
        {"replicas": f"count({_DETECTORS})"}, is_required=True, no_data_text="0",
    ),
    UNHEALTHY_PROCESSES,
    Panel(
        "number", "Latency, p99", SECONDS, "From a flow's Kafka timestamp to the end of its batch in the detector.",
        {"p99": _DETECTOR_LATENCY["p99"]}, alarm_threshold=1, no_data_text="No flows",
    ),
    Panel(
        "number", "Dead letters", COUNT, "Records that could not be used, in the time range.",
        {"dead": build_total_query("dead_letters")}, alarm_threshold=1, is_required=True,
    ),
    Panel(
        "number", "Lost messages", COUNT, "Input that was undecodable, or deleted while unread, in the time range.",
        {"lost": build_total_query("lost_messages")}, alarm_threshold=1, is_required=True,
    ),
]  # fmt: skip

_COMPONENTS = [
    Panel(
        "number", "Allow-list", COUNT, "With --allow. While the file is broken, the last good list applies.",
        {"allow-list": "max(flowsieve_allow_list_broken)"},
        alarm_threshold=1, value_texts=("OK", "Broken"), no_data_text=_NOT_REPORTED,
    ),
    Panel(
        "number", "Indicator lists", COUNT, "With --indicators. While a file is broken, its last good version applies.",
        {"indicators": "max(flowsieve_indicator_lists_broken > bool 0)"},
        alarm_threshold=1, value_texts=("OK", "Broken"), no_data_text=_NOT_REPORTED,
    ),
    Panel(
        "number", "Behavior topics", COUNT, "Whether Kafka's ACLs let the services use behavior detection.",
        {"behavior": "max(flowsieve_behavior_unavailable)"},
        alarm_threshold=1, value_texts=("OK", "Denied"), no_data_text=_NOT_REPORTED,
    ),
    Panel(
        "number", "Store", COUNT,
        "With --store. While it is down, records are queued; when that queue is full, the input is paused.",
        {"store": "2 * (max(flowsieve_store_backpressure) > 0) or 1 - min(flowsieve_store_up)"},
        alarm_threshold=1, value_texts=("OK", "Down", "Input paused"), no_data_text=_NOT_REPORTED,
    ),
    Panel(
        "number", "Notifications", COUNT, "With --notify. Whether the last attempt failed for any destination.",
        {"notifications": "max(flowsieve_notification_failing)"},
        alarm_threshold=1, value_texts=("OK", "Failing"), no_data_text=_NOT_REPORTED,
    ),
    Panel(
        "number", "Webhook queue", COUNT, "Incidents waiting for --webhook. It is red from 100.",
        {"incidents": "sum(flowsieve_webhook_waiting)"}, alarm_threshold=100, no_data_text=_NOT_REPORTED,
    ),
]  # fmt: skip

_THROUGHPUT = [
    Panel(
        "stacked", "Flow rate by sensor", _FLOW_RATE, "A sensor that falls to zero has stopped sending.",
        {"{{sensor}}": build_rate_query("flows", "sensor", SENSOR_SELECTOR)}, no_data_text="No flows",
    ),
    Panel(
        "lines", "Messages consumed", _MESSAGE_RATE, "By service. A message on the flows topic may hold several flows.",
        {"{{service}}": sum_by_service(build_series_rates("flowsieve_messages_in_total"))},
    ),
    Panel(
        "lines", "Messages produced", _MESSAGE_RATE, "By topic.",
        {"{{topic}}": build_rate_query("messages_out", "topic")},
    ),
]  # fmt: skip

_LAG = [
    Panel(
        "lines", "Consumer lag", COUNT,
        "Messages waiting. For a service that is down or unhealthy, another one reports it from Kafka's offsets.",
        {"{{service}}": LAG_BY_SERVICE},
    ),
    Panel(
        "lines", "Detector latency", SECONDS,
        "From a flow's Kafka timestamp to the end of its batch, sampled. It includes any clock offset of the sender.",
        _DETECTOR_LATENCY, no_data_text="No flows",
    ),
    Panel(
        "lines", "Assigned partitions", COUNT, "A replica with none is idle. A stalled partition does not advance.",
        {
            _PROCESS_LEGEND: add_service_label("flowsieve_assigned_partitions"),
            "stalled": "sum(flowsieve_stalled_partitions)",
        },
        series_colors={"stalled": "red"},
    ),
]  # fmt: skip

_LOSSES = [
    Panel(
        "stacked", "Dead letters by cause", _RECORD_RATE, "`flowsieve dead summary` shows examples of each cause.",
        {"{{cause}}": build_rate_query("dead_letters", "cause")},
    ),
    Panel(
        "stacked", "Lost messages by reason", _MESSAGE_RATE, "Input that a service can no longer read.",
        {"{{reason}}": build_rate_query("lost_messages", "reason")},
    ),
    Panel(
        "number", "Topic resets", COUNT, "Times in the range that a recreated or truncated topic was read again.",
        {"resets": build_total_query("topic_resets")}, alarm_threshold=1, is_required=True,
    ),
    Panel(
        "lines", "Skipped and suppressed records", _RECORD_RATE,
        "Records that are not flows, messages without a value, and what the allow-list suppressed.",
        {
            "not flows": build_rate_query("skipped_records"),
            "tombstones": build_rate_query("tombstones"),
            "suppressed alerts": build_rate_query("suppressed_alerts"),
            "suppressed findings": build_rate_query("suppressed_findings"),
        },
    ),
]  # fmt: skip

_STORE = [
    Panel(
        "lines", "Store writes", _RECORD_RATE, "Incidents, alerts and judgments. A rejected record is not retried.",
        {"{{outcome}}": build_rate_query("store_records", "outcome")},
    ),
    Panel(
        "lines", "Store queue", COUNT, "Records that the store has not confirmed yet.",
        {"records": "sum(flowsieve_store_pending_records)"},
    ),
]  # fmt: skip

_NO_NOTIFICATIONS = "No incident service runs with --notify"
_DELIVERY = [
    Panel(
        "lines", "Notification messages", _MESSAGE_RATE, "Attempts to send a message, by destination and outcome.",
        {"{{destination}} {{outcome}}": build_rate_query("notification_messages", "destination, outcome")},
        no_data_text=_NO_NOTIFICATIONS,
    ),
    Panel(
        "bars", "Notified incidents by outcome", COUNT,
        "In the time range: in a message of their own, in a digest, suppressed by triage, or dropped and lost.",
        {"{{outcome}}": f"sort_desc({build_total_query('notification_incidents', 'outcome')} > 0)"},
        no_data_text="No notifications",
    ),
    Panel(
        "lines", "Webhook posts", create_rate_unit("posts"), "Attempts to post an incident, by outcome.",
        {"{{outcome}}": build_rate_query("webhook_posts", "outcome")},
    ),
    Panel(
        "lines", "Delivery queues", COUNT, "Incidents waiting for the webhook, and for each notification destination.",
        {
            "webhook": "sum(flowsieve_webhook_waiting)",
            "{{destination}}": "sum by (destination) (flowsieve_notification_waiting)",
        },
    ),
]  # fmt: skip

_BEHAVIOR_INPUT = [
    Panel(
        "stacked", "Behavior input", _RECORD_RATE, "Flows, name records, and flows without a time or an address.",
        {"{{kind}}": build_rate_query("behavior_records", "kind")},
    ),
    Panel(
        "lines", "Behavior lag", COUNT, "Messages waiting for the shards, including a replay after a crash.",
        {"messages": "sum(flowsieve_behavior_lag_messages)"},
    ),
    Panel(
        "lines", "Evicted and ignored rows", create_rate_unit("rows"),
        "Host pairs that the state limits removed, and rows that were redelivered, repeated or had a wrong time.",
        {
            "evicted": build_rate_query("behavior_evictions"),
            "{{reason}}": build_rate_query("behavior_ignored_rows", "reason"),
        },
    ),
]  # fmt: skip

_BEHAVIOR_EVALUATION = [
    Panel(
        "lines", "Behavior state", COUNT,
        "The shards that detectors hold; their rows, which the window limits in the thresholds bound; and indicators.",
        {
            "{{table}}": "sum by (table) (flowsieve_behavior_state_rows)",
            "shards": "sum(flowsieve_behavior_shards)",
            "indicators": "max(flowsieve_indicator_entries)",
        },
    ),
    Panel(
        "lines", "Evaluation time", SECONDS, "The time to evaluate one shard, while its detector reads no flows.",
        build_percentile_queries(build_series_rates("flowsieve_behavior_evaluation_seconds_bucket")),
        no_data_text="No evaluations",
    ),
    Panel(
        "lines", "Forced evaluations and withdrawn findings", create_rate_unit("events"),
        "Evaluations that began before the group had caught up, and findings that later flows disproved.",
        {"forced": build_rate_query("behavior_forced_rounds"), "withdrawn": build_rate_query("withdrawn_findings")},
    ),
]  # fmt: skip

_RESOURCES = [
    Panel(
        "lines", "CPU", RATIO._replace(axis_maximum=1),
        "Of one core. A detector scores on one thread, so near 100% it is saturated.",
        {_PROCESS_LEGEND: add_service_label("rate(process_cpu_seconds_total[$__rate_interval])")},
    ),
    Panel(
        "lines", "Memory", BYTES, "Each process's resident memory.",
        {_PROCESS_LEGEND: add_service_label("process_resident_memory_bytes")},
    ),
    Panel(
        "lines", "Uptime", SECONDS, "A drop to zero is a restart.",
        {_PROCESS_LEGEND: add_service_label("(time() - process_start_time_seconds)")},
    ),
]  # fmt: skip

_NO_SERVICE = "No service is running"

DASHBOARD = Dashboard(
    "pipeline",
    "Pipeline",
    "Service health, throughput, lag, losses, outputs and resources. The sensor variable applies to the flow rates.",
    [
        Row("Overview", [SERVICE_STATUS, _OVERVIEW, _COMPONENTS, [ALERT_RULES]]),
        Row("Throughput and latency", [_THROUGHPUT, _LAG], _NO_SERVICE),
        Row("Dead letters, lost and skipped input", [_LOSSES], _NO_SERVICE),
        Row("Store", [_STORE], "No incident service runs with --store"),
        Row("Notifications and webhook", [_DELIVERY], "The incident service is not running"),
        Row("Behavior detection", [_BEHAVIOR_INPUT, _BEHAVIOR_EVALUATION], "No detector runs behavior detection"),
        Row("Resources", [_RESOURCES], _NO_SERVICE),
    ],
)
