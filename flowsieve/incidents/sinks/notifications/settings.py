"""The limits of delivery."""

from dataclasses import dataclass, field

from flowsieve.incidents.sinks.notifications.rate_limit import RateLimit


@dataclass(frozen=True)
class DeliverySettings:
    """The limits of each destination. Times are in seconds.

    Attributes:
        max_queue_size: The number of waiting incidents above which the least severe is dropped.
        retry_delay: The first delay of the exponential backoff, and the interval at which a claim of another process
            is checked.
        store_retry_interval: How long a message waits for a store that has failed once.
        idle_timeout: How long a run over files retries a destination that accepts nothing.
        flush_timeout: How long a shutdown or a rebalance waits for the queue. A message in progress gets half as
            long again.
    """

    rate_limit: RateLimit = field(default_factory=RateLimit)
    max_queue_size: int = 10_000
    retry_delay: float = 1.0
    store_retry_interval: float = 5.0
    idle_timeout: float = 15.0
    flush_timeout: float = 5.0
