"""The Model and LLM dashboard: scores, drift, the shadow model and the router."""

from flowsieve.dashboards.accuracy import MEASURES, PERCENTAGE, build_measure_query
from flowsieve.dashboards.panels import COUNT, NUMBER, RATIO, SECONDS, Dashboard, Panel, Row, Unit, create_rate_unit
from flowsieve.dashboards.promql import (
    build_attack_ratio_query,
    build_percentile_queries,
    build_rate_query,
    build_ratio_query,
    build_series_rates,
    build_total_query,
)

_STABILITY_INDEX = Unit("none", 2, 0.3)
_DRIFT_THRESHOLD = 0.25
_NO_LLM_CALLS = "No LLM calls"


def _build_flow_share_query(counter: str) -> str:
    return build_ratio_query(build_rate_query(counter), build_rate_query("flows"))


def _build_shadow_share_query(counter: str, selector: str = "") -> str:
    scored_rate = build_rate_query("shadow_flows", selector='{shadow!="unscored"}')
    return build_ratio_query(build_rate_query(counter, selector=selector), scored_rate)


def _build_placeholder(text: str, value: int) -> str:
    """Return a series named `text`. A panel that shows a name is blank without a series, whatever its no-data text."""
    return f'label_replace(vector({value}), "model", "{text}", "", "")'


_LIVE_MODEL = (
    "0 * label_join(group by (model, method, engine) (flowsieve_model_info),"
    ' "model", ", ", "model", "method", "engine")'
    f'\nor on () ({_build_placeholder("No model", 0)} and on () flowsieve_service_info{{service="detector"}})'
    f"\nor on () {_build_placeholder('No detector', 1)}"
)

_VERSION = [
    Panel(
        "name", "Live model", NUMBER,
        "The bundle in use, its method and its engine. Two show while a new one is being loaded.",
        {"{{model}}": _LIVE_MODEL}, alarm_threshold=1, is_required=True,
    ),
    Panel(
        "number", "Model fit", COUNT,
        "A model that does not fit alerts on most hosts. Its incidents stay below medium and block nobody.",
        {"misfit": "max(flowsieve_model_misfit) and on () flowsieve_model_info or max(flowsieve_model_misfit) > 0"},
        alarm_threshold=1, value_texts=("OK", "Misfit"),
    ),
    Panel(
        "number", "Threshold", NUMBER, "The score above which a flow is an attack.",
        {"threshold": "max(flowsieve_threshold)"},
    ),
    Panel(
        "number", "Refused reloads", COUNT, "Newly published bundles that a detector refused, in the time range.",
        {"refused": build_total_query("model_reloads", selector='{result="refused"}')}, alarm_threshold=1,
    ),
    Panel(
        "number", "Drifted inputs", COUNT, "Inputs whose stability index is over 0.25, on the worst detector.",
        {"drifted": "max(flowsieve_drifted_features)"}, alarm_threshold=1,
    ),
]  # fmt: skip

_SCORES = [
    Panel(
        "bars", "Score distribution", COUNT, "Flows in the time range, by the lower bound of each tenth of the scores.",
        {"{{tenth}}": build_total_query("scores", "tenth")},
    ),
    Panel(
        "lines", "Alerting and borderline flows", RATIO,
        "Shares of flows: attacks on the chosen sensors; borderline flows and unseen category values on all.",
        {
            "attack": build_attack_ratio_query(),
            "borderline": _build_flow_share_query("borderline_flows"),
            "unseen value": _build_flow_share_query("unseen_category_flows"),
        },
        no_data_text="No flows",
    ),
]  # fmt: skip

_DRIFT = [
    Panel(
        "lines", "Drift (PSI)", _STABILITY_INDEX,
        "Population stability index of recent flows against training. Under 0.1 is stable; over 0.25 is a large shift.",
        {"score": "max(flowsieve_score_drift)", "worst input": "max(flowsieve_feature_drift)"},
        alarm_threshold=_DRIFT_THRESHOLD,
    ),
    Panel(
        "bars", "Drift by input (PSI)", _STABILITY_INDEX,
        "The ten inputs with the highest stability index now. It needs 5,000 flows first.",
        {"{{feature}}": "sort_desc(topk(10, max by (feature) (flowsieve_feature_drift)))"},
        alarm_threshold=_DRIFT_THRESHOLD,
    ),
]  # fmt: skip

_SHADOW_ACCURACY = [
    Panel(
        "name", "Shadow model", NUMBER, "The candidate that scores beside the live model and writes no alerts.",
        {"{{model}}": f"group by (model) (flowsieve_shadow_info) or on () {_build_placeholder('No shadow model', -1)}"},
    ),
    *(
        Panel(
            "number", f"{measure}, live and shadow", PERCENTAGE,
            "On the labelled flows that both models scored in the time range.",
            {"{{role}}": build_measure_query(measure, build_total_query, "shadow_outcomes", "role")},
            no_data_text="No labelled comparison",
        )
        for measure in MEASURES
    ),
]  # fmt: skip

_SHADOW_DISAGREEMENT = Panel(
    "lines", "Disagreement with the live model", RATIO, "Shares of the flows that both models scored.",
    {
        "only live alerts": _build_shadow_share_query("shadow_flows", '{live="attack", shadow="benign"}'),
        "only shadow alerts": _build_shadow_share_query("shadow_flows", '{live="benign", shadow="attack"}'),
        "another category": _build_shadow_share_query("shadow_other_category"),
    },
)  # fmt: skip

_LOAD = [
    Panel(
        "stacked", "Router load", create_rate_unit("flows"),
        "Flows by the outcome of their LLM request, and those dropped by the detector's rate limit.",
        {
            "{{outcome}}": build_rate_query("judgments", "outcome"),
            "rate limited": build_rate_query("borderline_over_cap"),
        },
    ),
    Panel(
        "lines", "LLM queue", COUNT, "Flows that have the vote's judgment and await the LLM's.",
        {"flows": "sum(flowsieve_router_queue_flows)"},
    ),
    Panel(
        "lines", "LLM queue age", SECONDS, "How long the oldest flow has waited. It is shed at `--wait`.",
        {"oldest": "max(flowsieve_router_queue_age_seconds)"},
    ),
    Panel(
        "lines", "LLM latency", SECONDS, "The LLM's time for one flow. Cached answers are not counted.",
        build_percentile_queries(build_series_rates("flowsieve_llm_seconds_bucket")), no_data_text=_NO_LLM_CALLS,
    ),
]  # fmt: skip

_OPINIONS = [
    Panel(
        "lines", "Agreement with the trees", RATIO._replace(axis_maximum=1),
        "Second opinions that match the trees' verdict: the LLM's, and the vote of the nearest labelled flows.",
        {
            "{{by}}": build_ratio_query(
                build_rate_query("opinions", "by", '{agrees="true"}'), build_rate_query("opinions", "by")
            )
        },
        no_data_text="No second opinions",
    ),
    Panel(
        "lines", "Revised alerts", create_rate_unit("alerts"),
        "By new verdict. Zero until `flowsieve calibrate` shows that revising helps.",
        {"to {{verdict}}": build_rate_query("revisions", "verdict")},
    ),
    Panel(
        "stacked", "LLM failures", create_rate_unit("calls"), "Failed calls, by cause.",
        {"{{cause}}": build_rate_query("llm_failures", "cause")},
    ),
]  # fmt: skip

_SUMMARIES = [
    Panel(
        "stacked", "Summary calls", create_rate_unit("calls"),
        "By outcome. A rejected answer did not fit the incident's evidence; a retrying call met an outage.",
        {"{{outcome}}": build_rate_query("summaries", "outcome")},
    ),
    Panel(
        "lines", "Incidents waiting for a summary", COUNT, "At 5,000 in one router, the rest wait in Kafka.",
        {"incidents": "sum(flowsieve_summarizer_waiting_incidents)"},
    ),
    Panel(
        "lines", "Summary latency", SECONDS, "The LLM's time for one summary.",
        build_percentile_queries(build_series_rates("flowsieve_summarizer_seconds_bucket")), no_data_text=_NO_LLM_CALLS,
    ),
]  # fmt: skip

DASHBOARD = Dashboard(
    "model",
    "Model and LLM",
    "The model's version, fit, scores and drift, the shadow model, and the router's load and agreement.",
    [
        Row("Model", [_VERSION, _SCORES], "No model"),
        Row("Drift", [_DRIFT], "No model, or too few flows"),
        Row("Shadow model", [_SHADOW_ACCURACY, [_SHADOW_DISAGREEMENT]], "No shadow model, or no flows"),
        Row("Router and LLM", [_LOAD, _OPINIONS], "No router is running"),
        Row("Incident summaries", [_SUMMARIES], "No router with an LLM"),
    ],
)
