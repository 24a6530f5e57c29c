"""The external sort of alerts, with runs and blocks of a few alerts."""

import errno
from contextlib import closing
from tempfile import SpooledTemporaryFile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowsieve.common import FlowsieveError
from flowsieve.incidents.alert_sorter import AlertSorter
from tests.alerts.samples import aggregate_records, make_alert, make_burst
from tests.incidents.support import build_columns

ALERT_FIELDS = st.tuples(
    st.text("ab\0é", max_size=3),
    st.none() | st.integers(0, 5),
    st.integers(0, 2),
    st.sampled_from(["attack", "benign"]),
)


def list_rows(columns):
    return [
        (summary.timestamp, summary.id, summary.flow_count) for summary in columns.build_summaries(columns.list_keys())
    ]


@given(st.lists(ALERT_FIELDS, max_size=60), st.integers(1, 12), st.integers(1, 4))
def test_sorter_yields_first_copy_of_latest_revisions_by_time_and_id(rows, run_size, block_size):
    alerts = [
        make_alert(alert_id, second or 0, revision=revision, verdict=verdict, source_flows=index + 1)
        | ({"time": None} if second is None else {})
        for index, (alert_id, second, revision, verdict) in enumerate(rows)
    ]
    latest_revisions = {}
    for alert in sorted(alerts, key=lambda alert: -alert["revision"]):
        latest_revisions.setdefault(alert["id"], alert)
    attacks = [alert for alert in latest_revisions.values() if alert["verdict"] == "attack"]
    expected = sorted(list_rows(build_columns(attacks)))

    with closing(AlertSorter(run_size, block_size)) as sorter:
        for start in range(0, len(alerts), 3):
            sorter.add_alerts(build_columns(alerts[start : start + 3]))
        assert [row for batch in sorter.read_sorted() for row in list_rows(batch)] == expected


def test_full_disk_names_tmpdir(monkeypatch):
    def refuse_write(_file, _data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(SpooledTemporaryFile, "write", refuse_write)
    with pytest.raises(FlowsieveError, match=r"No space left on device.*TMPDIR"):
        aggregate_records(make_burst(3))
