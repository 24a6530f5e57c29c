"""A service's Prometheus metrics and health check."""

import time
from contextlib import AbstractContextManager

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from flowsieve.common.health import DEFAULT_STALL_TIMEOUT, HealthCheck
from flowsieve.common.metrics_server import serve_metrics
from flowsieve.common.throttle import Clock

prometheus_client.disable_created_metrics()

_NAMESPACE = "flowsieve"


class Monitor:
    """One service's metric registry and health check. Metric names are given without the prefix `flowsieve_`.

    Args:
        service_name: The value of the `service` label, such as `detector`.
        stall_timeout: Seconds without progress after which the health check fails.
        clock: The source of time for `stall_timeout`.
    """

    def __init__(
        self, service_name: str, stall_timeout: float = DEFAULT_STALL_TIMEOUT, clock: Clock = time.monotonic
    ) -> None:
        self.service_name = service_name
        self.health = HealthCheck(stall_timeout, clock)
        self.registry = CollectorRegistry()
        self._counters: dict[str, Counter] = {}
        ProcessCollector(registry=self.registry)
        self.create_gauge("service_info", "Which service this process is.", "service").labels(service_name).set(1)
        healthy = self.create_gauge("healthy", "1 while the health check passes.")
        healthy.set_function(lambda: self.health.get_error() is None)

    def create_counter(self, name: str, description: str, *label_names: str) -> Counter:
        """Return the counter that is exported as `flowsieve_NAME_total`. Callers with the same `name` share it."""
        if name not in self._counters:
            self._counters[name] = Counter(name, description, label_names, namespace=_NAMESPACE, registry=self.registry)
        return self._counters[name]

    def create_gauge(self, name: str, description: str, *label_names: str) -> Gauge:
        """Register and return a gauge, which is exported as `flowsieve_NAME`."""
        return Gauge(name, description, label_names, namespace=_NAMESPACE, registry=self.registry)

    def create_histogram(self, name: str, description: str, buckets: tuple[float, ...], *label_names: str) -> Histogram:
        """Register and return a histogram whose buckets have the upper bounds `buckets`."""
        return Histogram(name, description, label_names, namespace=_NAMESPACE, registry=self.registry, buckets=buckets)

    def get_total(self, name: str, **labels: str) -> float:
        """Return the sum of the samples called `name`, such as `flows_total`, that have all of `labels`."""
        full_name = f"{_NAMESPACE}_{name}"
        return sum(
            sample.value
            for metric in self.registry.collect()
            for sample in metric.samples
            if sample.name == full_name and labels.items() <= sample.labels.items()
        )

    def serve_http(self, address: str | None, default_port: int) -> AbstractContextManager[str]:
        """Return a context manager that serves /metrics and /health and yields the base URL. See `serve_metrics`."""
        return serve_metrics(self.registry, self.health, address, default_port)
