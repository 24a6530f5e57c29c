"""The panels' queries of counters, evaluated by promtool at minute 30. The time range starts at minute 15."""

import re

import pytest

from tests.dashboards.support import assert_query_results, get_panel, get_query, list_panels

ATTACKS = 'flowsieve_attacks_total{instance="a", sensor="dmz", category="DoS"}'
FLOWS = 'flowsieve_flows_total{instance="a", sensor="dmz"}'
START_TIME = 'process_start_time_seconds{instance="a"}'


def format_samples(*runs):
    """Return promtool's notation for `runs` of `(value, minutes)`. The value None is a gap with a stale marker."""
    samples = []
    for value, minutes in runs:
        samples += ["stale", *["_"] * (minutes - 1)] if value is None else [str(value)] * minutes
    return " ".join(samples)


@pytest.mark.parametrize(
    ("attack_runs", "start_time_runs", "expected_total"),
    [
        pytest.param([(None, 20), (198, 11)], [(0, 31)], 198, id="first attack"),
        pytest.param([(None, 30), (198, 1)], [(0, 31)], 198, id="single sample"),
        pytest.param([(None, 20), (198, 5), (200, 6)], [], 200, id="without a start time"),
        pytest.param([(None, 5), (198, 26)], [(0, 31)], 0, id="first attack before the range"),
        pytest.param([(5, 20), (203, 11)], [(0, 31)], 198, id="existing series"),
        pytest.param([(None, 20), (198, 11)], [(None, 20), (1190, 11)], 198, id="new process"),
        pytest.param([(None, 20), (198, 1), (None, 10)], [(0, 21), (None, 10)], 198, id="death after one scrape"),
        pytest.param([(198, 20), (198, 11)], [(0, 20), (1190, 11)], 198, id="restart at the same value"),
        pytest.param([(3, 20), (198, 11)], [(0, 20), (1190, 11)], 198, id="restart at a higher value"),
        pytest.param([(None, 17), (198, 5), (50, 9)], [(0, 22), (1310, 9)], 248, id="first attack, then a restart"),
        pytest.param([(None, 17), (198, 5), (50, 9)], [], 248, id="reset without a start time"),
        pytest.param([(None, 17), (198, 3), (None, 11)], [(0, 20), (1190, 11)], 198, id="no attack after a restart"),
        pytest.param(
            [(None, 17), (198, 3), (None, 5), (198, 6)], [(0, 20), (1190, 11)], 396, id="attack long after a restart"
        ),
        pytest.param([(7, 12), (None, 8), (9, 11)], [(0, 12), (710, 19)], 9, id="restart just before the range"),
        pytest.param([(1, 17), (4, 2), (5, 3), (6, 9)], [(0, 19), (1130, 3), (1310, 9)], 14, id="two restarts"),
        pytest.param([(900, 14), (None, 3), (905, 14)], [(0, 14), (None, 3), (0, 14)], 5, id="failed scrapes"),
        pytest.param([(None, 20), (900, 5), (905, 6)], [(None, 20), (-9000, 11)], 5, id="new Prometheus, old counts"),
        pytest.param([(None, 25), (198, 6)], [(None, 20), (-9000, 11)], 198, id="new Prometheus, first attack"),
    ],
)
def test_total_is_exact(attack_runs, start_time_runs, expected_total):
    series = {ATTACKS: format_samples(*attack_runs), START_TIME: format_samples(*start_time_runs) or "_"}
    expected_bars = {'category="DoS"': expected_total} if expected_total else None
    assert_query_results(
        series, [(get_query("Alerts"), expected_total), (get_query("Alerts by category"), expected_bars)]
    )


@pytest.mark.parametrize(
    ("attack_runs", "start_time_runs", "expected_rate"),
    [
        pytest.param([(None, 29), (480, 2)], [(0, 31)], 2, id="first attack"),
        pytest.param([(None, 20), (480, 11)], [(0, 31)], 0, id="first attack before the window"),
        pytest.param([(480, 31)], [(0, 29), (1730, 2)], 2, id="restart at the same value"),
        pytest.param([(480, 25), (None, 3), (480, 3)], [(0, 25), (None, 3), (0, 3)], 0, id="failed scrapes"),
        pytest.param([(None, 28), (480, 3)], [(None, 28), (0, 3)], 0, id="new Prometheus, old counts"),
    ],
)
def test_rate_counts_the_first_sample_once(attack_runs, start_time_runs, expected_rate):
    series = {ATTACKS: format_samples(*attack_runs), START_TIME: format_samples(*start_time_runs)}
    assert_query_results(series, [(get_query("Alert rate by category"), {'category="DoS"': expected_rate})])


def test_every_counter_query_handles_a_first_sample():
    for panel in list_panels():
        for query in (target.get("expr", "") for target in panel["targets"]):
            for name in re.findall(r"(?:rate|increase)\((flowsieve_\w+)", query):
                assert re.search(rf"unless last_over_time\({name}\b", query), (panel["title"], name)


def test_new_sensor_is_counted_and_filtered():
    series = {
        FLOWS: format_samples((None, 29), (400, 2)),
        ATTACKS: format_samples((None, 29), (100, 2)),
        'flowsieve_flows_total{instance="a", sensor="office"}': "0+60x30",
        'flowsieve_flows_total{instance="a", sensor="idle"}': "5x30",
    }
    expectations = [
        (get_query("Flows"), 400 + 15 * 60),
        (get_query("Flows", sensor="dmz"), 400),
        (get_query("Alerts", sensor="office"), 0),
        (get_query("Share of flows that alert"), {'sensor="dmz"': 0.25, 'sensor="office"': 0}),
    ]
    assert_query_results(series, expectations)


def test_measures_compare_the_live_and_the_shadow_model():
    counts = {
        "true_positive": (80, 90),
        "false_negative": (20, 10),
        "false_positive": (5, 1),
        "true_negative": (95, 99),
    }
    series = {}
    for outcome, (live_count, shadow_count) in counts.items():
        live_samples, shadow_samples = (format_samples((None, 25), (count, 6)) for count in (live_count, shadow_count))
        series[f'flowsieve_outcomes_total{{outcome="{outcome}"}}'] = live_samples
        series[f'flowsieve_shadow_outcomes_total{{role="live", outcome="{outcome}"}}'] = live_samples
        series[f'flowsieve_shadow_outcomes_total{{role="shadow", outcome="{outcome}"}}'] = shadow_samples
    expected = {"Accuracy": (0.875, 0.945), "Detection rate": (0.8, 0.9), "False-alarm rate": (0.05, 0.01)}
    expectations = []
    for title, (live, shadow) in expected.items():
        expectations.append((get_query(title), live))
        expectations.append((get_query(f"{title}, live and shadow"), {'role="live"': live, 'role="shadow"': shadow}))
        assert len(get_panel(title)["targets"]) == 1 and get_panel(title)["type"] == "stat"
    assert_query_results(series, expectations)


def test_confusion_matrix_starts_with_a_complete_diagonal():
    cells = {("DoS", "Normal"): 3, ("Normal", "Normal"): 90, ("Normal", "Worms"): 2}
    series = {
        f'flowsieve_labelled_flows_total{{actual="{actual}", predicted="{predicted}"}}': f"_x19 {count}x11"
        for (actual, predicted), count in cells.items()
    }
    expected = {
        'order="1 DoS", actual="DoS", predicted="DoS"': 0,
        'order="1 Normal", actual="Normal", predicted="Normal"': 90,
        'order="1 Worms", actual="Worms", predicted="Worms"': 0,
        'order="2", actual="DoS", predicted="Normal"': 3,
        'order="2", actual="Normal", predicted="Worms"': 2,
    }
    assert_query_results(series, [(get_query("Confusion matrix"), expected)])
    sort, pivot = get_panel("Confusion matrix")["transformations"]
    assert (sort["id"], sort["options"], pivot["id"]) == ("sortBy", {"sort": [{"field": "order"}]}, "groupingToMatrix")


def test_queries_without_observations_are_empty_and_not_nan():
    series = {
        'flowsieve_llm_seconds_bucket{le="1"}': "0x30",
        'flowsieve_llm_seconds_bucket{le="+Inf"}': "0x30",
        'flowsieve_outcomes_total{outcome="true_positive"}': "0x30",
        'flowsieve_findings_total{category="Scan", severity="high"}': "0x30",
    }
    titles = ("LLM latency", "Accuracy", "Accuracy over time", "Findings by category")
    assert_query_results(series, [(get_query(title), None) for title in titles])
