"""PromQL for counters.

`rate` and `increase` ignore a series' first sample, so they miss a first attack, a new sensor's first flows, and what
a process counts before its first scrape. `increase` also extrapolates. These queries do neither.
"""

SENSOR_SELECTOR = '{sensor=~"$sensor"}'

_PERCENTILES = (50, 95, 99)
_START_TIME = "process_start_time_seconds"
_BY_PROCESS = "on (job, instance)"
_LOOKBACK_SECONDS = 600
"""How far before a window its baseline sample may be, so that failed scrapes do not make a series look new."""


def build_rate_query(counter: str, by: str = "", selector: str = "") -> str:
    """Return a query for a counter's rate per second, summed over every replica of a service.

    Args:
        counter: The metric's name, without `flowsieve_` and `_total`.
        by: Comma-separated labels to group by.
        selector: A label selector, with its braces.
    """
    return _build_sum(build_series_rates(f"flowsieve_{counter}_total{selector}"), by)


def build_total_query(counter: str, by: str = "", selector: str = "") -> str:
    """Return a query for a counter's increase over the dashboard's time range, with `build_rate_query`'s arguments."""
    series = f"flowsieve_{counter}_total{selector}"
    # The samples at the ends of the range do not suffice if the counter was reset or its first value is unknown.
    irregular_processes = (
        f"changes({_START_TIME}[$__range]) > 0 or resets({series}[$__range]) > 0"
        f" or {_build_unobserved_processes('$__range')}"
    )
    stepwise_increases = f"sum_over_time((({_build_increases(series, '$__interval')}) + 0)[$__range:$__interval])"
    increases = (
        f"{stepwise_increases}\nand {_BY_PROCESS} ({irregular_processes})\nor {_build_increases(series, '$__range')}"
    )
    return f"round({_build_sum(increases, by)})"


def build_series_rates(series: str, window: str = "$__rate_interval") -> str:
    """Return a query for the rate per second of each of the counters that the selector `series` matches."""
    window_seconds = f"increase(vector(time())[{window}:5s])"
    return (
        f"(({_build_new_counts(series, window)}) / on () group_left () {window_seconds}\nor rate({series}[{window}]))"
    )


def build_ratio_query(numerator: str, denominator: str) -> str:
    """Return the ratio of two queries. It is empty where `denominator` is zero: NaN would draw an empty grid."""
    return f"({numerator})\n/ ({denominator} > 0)"


def build_attack_ratio_query(by: str = "") -> str:
    """Return a query for the share of the selected sensors' flows that alert. Before a first attack it is zero."""
    flow_rate = build_rate_query("flows", by, SENSOR_SELECTOR)
    no_attacks = f"0 * {_build_sum(f'flowsieve_flows_total{SENSOR_SELECTOR}', by)}"
    return build_ratio_query(f"{build_rate_query('attacks', by, SENSOR_SELECTOR)} or {no_attacks}", flow_rate)


def build_percentile_queries(bucket_rates: str) -> dict[str, str]:
    """Return a query for each percentile of a histogram, by legend. Without observations it is empty, and not NaN.

    Args:
        bucket_rates: The rate of the histogram's buckets.
    """
    return {
        f"p{percentile}": f"histogram_quantile(0.{percentile}, sum by (le) ({bucket_rates})) >= 0"
        for percentile in _PERCENTILES
    }


def add_service_label(query: str) -> str:
    """Return `query` with the label `service` and without other programs' series, whatever the scrape job's name."""
    return f"{query} * {_BY_PROCESS} group_left (service) flowsieve_service_info"


def sum_by_service(query: str) -> str:
    """Return the sum of the per-process `query` for each service."""
    return _build_sum(add_service_label(query), "service")


def _build_sum(query: str, by: str) -> str:
    return f"sum by ({by}) ({query})" if by else f"sum({query})"


def _build_baseline(series: str, window: str) -> str:
    """Return the last sample before `window`."""
    return f"last_over_time({series}[{_LOOKBACK_SECONDS}s] offset {window})"


def _build_increases(series: str, window: str) -> str:
    """Return the increase of each series in `window`. After a reset in `window`, it is the count since that reset."""
    last_value = f"last_over_time({series}[{window}])"
    return (
        f"{_build_new_counts(series, window)}\n"
        f"or ({last_value} - {_build_baseline(series, window)}) >= 0\n"
        f"or increase({series}[{window}])"
    )


def _build_new_counts(series: str, window: str) -> str:
    """Return the value of each series that has counted from zero since some time in `window`."""
    last_value = f"last_over_time({series}[{window}])"
    baseline = _build_baseline(series, window)
    in_new_process = f"{last_value} unless {baseline} unless {_BY_PROCESS} ({_build_unobserved_processes(window)})"
    in_running_process = f"{series} unless {series} offset {window} and {_BY_PROCESS} {_START_TIME} offset {window}"
    in_restarted_process = f"{series} and {_BY_PROCESS} {_START_TIME} != {_build_baseline(_START_TIME, window)}"
    after_reset = f"{last_value} < {baseline}"
    return "\nor ".join([in_new_process, in_running_process, in_restarted_process, after_reset])


def _build_unobserved_processes(window: str) -> str:
    """Return the processes that ran long before `window` without being scraped. Their first samples are old counts."""
    window_start = f"scalar(last_over_time(vector(time())[1m:1m] offset {window}))"
    return (
        f"last_over_time({_START_TIME}[{window}]) < {window_start} - {_LOOKBACK_SECONDS}"
        f" unless {_build_baseline(_START_TIME, window)}"
    )
