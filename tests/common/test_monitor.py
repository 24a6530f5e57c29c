"""The health check and the metrics server."""

import pytest

from flowsieve.common import InputError, Monitor
from flowsieve.common.health import HealthCheck
from tests.support import FakeClock


def test_health_check_reports_the_first_fault():
    clock = FakeClock()
    health = HealthCheck(stall_timeout=30, clock=clock)
    assert health.get_error() == "starting"
    health.record_progress()
    health.add_check(lambda: None)
    assert health.get_error() is None
    health.add_check(lambda: "missing topic")
    assert health.get_error() == "missing topic"
    clock.advance_time(31)
    assert health.get_error() == "no progress for 31 s"


def test_serve_http_rejects_a_port_in_use_only_if_it_is_explicit():
    with Monitor("first").serve_http(None, 0) as first_url:
        address = first_url.removeprefix("http://")
        with Monitor("second").serve_http(None, int(address.split(":")[1])) as second_url:
            assert second_url.startswith("http://127.0.0.1:")
            assert second_url != first_url
        with pytest.raises(InputError, match="Cannot serve metrics"), Monitor("third").serve_http(address, 0):
            pass
