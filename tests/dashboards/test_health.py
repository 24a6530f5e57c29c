"""The panels that show the state of the services, evaluated by promtool."""

import pytest

from tests.dashboards.support import assert_query_results, get_color, get_defaults, get_panel, get_query, list_panels

UP, LAGGING, UNHEALTHY, DOWN = range(4)
ALWAYS = "1x30"
UNTIL_MINUTE_10 = "1x10 stale"
STATUS_TITLES = ("Detector", "Incident service", "Router", "Unhealthy processes", "Consumer lag over limit")


def make_process(service, instance, presence=ALWAYS, healthy=1, lag=0):
    """Return the series of a process that is scraped where `presence` is 1."""
    labels = f'job="any", instance="{instance}"'
    _, _, duration = presence.partition("x")
    return {
        f'flowsieve_service_info{{{labels}, service="{service}"}}': presence,
        f"up{{{labels}}}": presence,
        f"flowsieve_healthy{{{labels}}}": f"{healthy}x{duration}",
        f"flowsieve_consumer_lag_messages{{{labels}}}": f"{lag}x{duration}",
    }


def make_group_lag(service, lag):
    return {f'flowsieve_group_lag_messages{{instance="{name}", service="{service}"}}': f"{lag}x30" for name in "yz"}


DETECTOR = make_process("detector", "d")
INCIDENTS = make_process("incidents", "i")
DEAD_DETECTOR = make_process("detector", "d", UNTIL_MINUTE_10)
FAILED_SCRAPES = {'up{job="any", instance="d"}': "1x10 0x19"}


@pytest.mark.parametrize(
    ("series", "expected_values"),
    [
        pytest.param(DETECTOR | INCIDENTS | {'up{job="any"}': "0x30"}, (UP, UP, None, 0, 0), id="healthy"),
        pytest.param({"up": ALWAYS}, (DOWN, DOWN, None, 2, None), id="nothing within any lookback"),
        pytest.param(DEAD_DETECTOR | INCIDENTS, (DOWN, UP, None, 1, None), id="vanished from discovery"),
        pytest.param(DEAD_DETECTOR | FAILED_SCRAPES | INCIDENTS, (DOWN, UP, None, 1, None), id="dead static target"),
        pytest.param(
            INCIDENTS | make_group_lag("detector", 50_000), (DOWN, UP, None, 1, 50_000), id="lag of a dead detector"
        ),
        pytest.param(DETECTOR | make_group_lag("incidents", 0), (UP, DOWN, None, 1, 0), id="dead incident service"),
        pytest.param(
            DETECTOR | INCIDENTS | make_process("router", "r", UNTIL_MINUTE_10),
            (UP, UP, DOWN, 1, None),
            id="dead router",
        ),
        pytest.param(
            DETECTOR | INCIDENTS | make_group_lag("router", 2000), (UP, UP, DOWN, 1, 2000), id="router known to Kafka"
        ),
        pytest.param(
            DEAD_DETECTOR | FAILED_SCRAPES | make_process("detector", "e") | INCIDENTS,
            (UNHEALTHY, UP, None, 1, 0),
            id="one replica is unreachable",
        ),
        pytest.param(DEAD_DETECTOR | make_process("detector", "e") | INCIDENTS, (UP, UP, None, 0, 0), id="scaled down"),
        pytest.param(
            make_process("detector", "d", healthy=0, lag=3) | INCIDENTS | make_group_lag("detector", 9000),
            (UNHEALTHY, UP, None, 1, 9000),
            id="frozen",
        ),
        pytest.param(make_process("detector", "d", lag=9000) | INCIDENTS, (LAGGING, UP, None, 0, 9000), id="lagging"),
        pytest.param(
            make_process("detector", "d", lag=9000)
            | {'flowsieve_messages_in_total{job="any", instance="d"}': "0+600000x30"}
            | INCIDENTS
            | make_group_lag("incidents", 9000),
            (UP, UP, None, 0, 0),
            id="busy, with offsets not yet committed",
        ),
    ],
)
def test_status_is_red_exactly_for_a_fault(series, expected_values):
    assert_query_results(series, zip(map(get_query, STATUS_TITLES), expected_values, strict=True))
    for title, value in zip(STATUS_TITLES, expected_values, strict=True):
        if (title, value) == ("Router", None):
            assert get_color(title, value) not in ("red", "green")
        else:
            assert get_color(title, value) == ("green" if value == 0 else "red")


def test_lag_chart_includes_a_dead_service():
    series = DEAD_DETECTOR | make_process("incidents", "i", lag=4) | make_group_lag("detector", 50_000)
    expected = {'service="detector"': 50_000, 'service="incidents"': 4}
    assert_query_results(series, [(get_query("Consumer lag"), expected)])


def test_no_data_is_never_green_and_is_red_for_required_metrics():
    for panel in list_panels("stat"):
        no_data_mapping = get_defaults(panel)["mappings"][0]["options"]
        assert no_data_mapping["match"] == "null+nan"
        assert no_data_mapping["result"]["color"] == get_color(panel["title"], None) in ("red", "#8e8e8e")
    for title in ("Detectors", "Open incidents", "High or critical"):
        assert get_color(title, None) == "red"


def test_rule_panels_show_only_the_rules_of_flowsieve():
    series = {
        'ALERTS{alertname="FlowsieveDown", alertstate="firing"}': ALWAYS,
        'ALERTS{alertname="FlowsieveDrift", alertstate="pending"}': ALWAYS,
        'ALERTS{alertname="DiskFull", alertstate="firing"}': ALWAYS,
    }
    expected_rows = {name.removeprefix("ALERTS{").removesuffix("}"): 1 for name in series if "Flowsieve" in name}
    assert_query_results(
        series, [(get_query("Firing rules"), 1), (get_query("Firing and pending rules"), expected_rows)]
    )
    assert get_color("Firing rules", 1) == "red"


def test_one_faulty_process_turns_a_component_red():
    faults = {
        "Allow-list": ("flowsieve_allow_list_broken", 0, 1, 1, "Broken"),
        "Indicator lists": ("flowsieve_indicator_lists_broken", 0, 3, 1, "Broken"),
        "Behavior topics": ("flowsieve_behavior_unavailable", 0, 1, 1, "Denied"),
        "Store": ("flowsieve_store_up", 1, 0, 1, "Down"),
        "Notifications": ("flowsieve_notification_failing", 0, 1, 1, "Failing"),
        "Model fit": ("flowsieve_model_misfit", 0, 1, 1, "Misfit"),
    }
    healthy_series = {"flowsieve_model_info": ALWAYS}
    faulty_series = {"flowsieve_webhook_waiting": "500x30"}
    for title, (metric, healthy_value, faulty_value, shown_value, text) in faults.items():
        healthy_series[f'{metric}{{instance="a"}}'] = f"{healthy_value}x30"
        faulty_series[f'{metric}{{instance="b"}}'] = f"{faulty_value}x30"
        assert get_defaults(get_panel(title))["mappings"][1]["options"][str(shown_value)]["text"] == text
        assert (get_color(title, 0), get_color(title, shown_value)) == ("green", "red")
    assert_query_results(healthy_series, [(get_query(title), 0) for title in faults])
    expectations = [(get_query("Webhook queue"), 500), *((get_query(title), 1) for title in faults)]
    assert_query_results(healthy_series | faulty_series, expectations)
    assert get_color("Webhook queue", 500) == "red"
    assert_query_results(
        {"flowsieve_store_up": "0x30", "flowsieve_store_backpressure": ALWAYS}, [(get_query("Store"), 2)]
    )


@pytest.mark.parametrize(
    ("series", "expected_live", "expected_shadow"),
    [
        (INCIDENTS, {'model="No detector"': 1}, {'model="No shadow model"': -1}),
        (DETECTOR, {'model="No model"': 0}, {'model="No shadow model"': -1}),
        (
            {
                'flowsieve_model_info{model="a", method="m", engine="e"}': ALWAYS,
                'flowsieve_shadow_info{model="b"}': ALWAYS,
            },
            {'model="a, m, e", method="m", engine="e"': 0},
            {'model="b"': 1},
        ),
    ],
)
def test_model_names_are_never_blank(series, expected_live, expected_shadow):
    assert_query_results(
        series, [(get_query("Live model"), expected_live), (get_query("Shadow model"), expected_shadow)]
    )
