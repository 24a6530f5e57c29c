from flowsieve.common import OVERFLOW_LABEL, LabelLimiter, Throttle
from tests.support import FakeClock


def test_throttle_permits_once_per_interval():
    clock = FakeClock()
    throttle = Throttle(10, clock)
    permits = []
    for _ in range(6):
        permits.append(throttle.try_acquire())
        clock.advance_time(5)
    assert permits == [True, False, True, False, True, False]


def test_label_limiter_keeps_admitted_values_past_the_limit():
    limiter = LabelLimiter(2)
    assert list(map(limiter.limit_value, ["a", "b", "c", "a"])) == ["a", "b", OVERFLOW_LABEL, "a"]


def test_label_limiter_truncates_long_values():
    assert LabelLimiter(1).limit_value("x" * 1000) == "x" * 100
