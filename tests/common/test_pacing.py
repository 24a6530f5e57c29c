import pytest

from flowsieve.common import Pacer
from tests.support import FakeClock


def measure_intervals(costs):
    """Return the whole seconds that a pacer waits after each run, given the CPU seconds of the runs."""
    clock, cpu_clock = FakeClock(), FakeClock()
    pacer = Pacer(cpu_share=0.03125, min_interval=1, max_interval=20, clock=clock, cpu_clock=cpu_clock)
    intervals = []
    for cost in costs:
        with pacer.measure_cpu_time():
            cpu_clock.advance_time(cost)
        pacer.schedule_next_run()
        start_time = clock()
        while not pacer.is_due:
            clock.advance_time(1)
        intervals.append(clock() - start_time)
    return intervals


@pytest.mark.parametrize(("cost", "expected_interval"), [(0.01, 1), (0.25, 8), (5, 20)])
def test_steady_interval_follows_the_cost_within_its_bounds(cost, expected_interval):
    assert measure_intervals([cost] * 30)[-10:] == [expected_interval] * 10


def test_one_expensive_run_delays_nothing():
    assert measure_intervals([0.01, 1.5, 0.01]) == [1, 1, 1]
