"""One wrong timestamp changes no other incident."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.incidents.aggregator import IncidentAggregator
from flowsieve.incidents.aggregator_state import AggregationLimits
from tests.alerts.samples import START_TIME, aggregate_records, make_alert, make_burst
from tests.incidents.support import build_columns, build_report_dict, get_recent_second

OUTLIER_IP = "198.51.100.1"
TIME_SHIFTS = [3590, 3600, 7200, 10**7, 10**10, -3590, -(10**7), 1 - START_TIME]


def aggregate_stream(alerts, now):
    """Return the incidents of every source but OUTLIER_IP, updating them after each alert."""
    aggregator = IncidentAggregator(AggregationLimits())
    for index, alert in enumerate(alerts):
        aggregator.add_alerts(build_columns([alert], index), now)
        aggregator.update_incidents(now)
    incidents = aggregator.state.incidents.values()
    return [build_report_dict(incident) for incident in incidents if incident.key.source != OUTLIER_IP]


@given(
    st.lists(st.integers(0, 3000), min_size=1, max_size=20),
    st.sampled_from(TIME_SHIFTS),
    st.integers(0, 20),
    st.sampled_from([0, 10**8]),
)
def test_outlier_changes_no_other_incident_in_stream(seconds, time_shift, outlier_index, lag):
    alerts = [make_alert(index, second, src_ip=f"10.0.0.{index % 5}") for index, second in enumerate(sorted(seconds))]
    outlier = make_alert("outlier", 3000 + time_shift, src_ip=OUTLIER_IP)
    now = START_TIME + 3000 + lag
    alerts_with_outlier = [*alerts[:outlier_index], outlier, *alerts[outlier_index:]]
    assert aggregate_stream(alerts_with_outlier, now) == aggregate_stream(alerts, now)


@pytest.mark.parametrize("time_shift", TIME_SHIFTS)
@pytest.mark.parametrize("is_recent", [False, True])
def test_outlier_changes_no_other_incident_in_file(time_shift, is_recent):
    second = get_recent_second() if is_recent else 0
    alerts = [alert for host in range(10) for alert in make_burst(3, f"10.0.0.{host}", second + 40 * host)]
    incidents = aggregate_records([*alerts, make_alert("outlier", second + 500 + time_shift, src_ip=OUTLIER_IP)])
    assert [incident for incident in incidents if incident["src_ip"] != OUTLIER_IP] == aggregate_records(alerts)


def test_future_timestamp_does_not_close_incident_of_same_source():
    incidents = aggregate_stream([make_alert(1), make_alert(2, 7200)], START_TIME)
    assert [incident["status"] for incident in incidents] == ["open", "open"]


def test_two_later_alerts_close_incident_after_outlier():
    alerts = [*make_burst(2), make_alert("outlier", 10**7, src_ip=OUTLIER_IP), *make_burst(2, "10.0.0.1", 4000)]
    assert [incident["status"] for incident in aggregate_stream(alerts, START_TIME + 10**8)] == ["closed", "open"]
