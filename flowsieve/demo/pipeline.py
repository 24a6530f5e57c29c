"""Replaying traffic through Kafka to the real services, each in a thread, and reading their output back."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live

from flowsieve.alerts import decode_record
from flowsieve.common import FlowsieveError, Throttle, format_count
from flowsieve.demo.llm_results import FlowOpinions
from flowsieve.demo.services import MAX_BACKLOG, OUTPUT_TOPICS, get_counter, raise_service_errors, run_services
from flowsieve.demo.traffic import Traffic
from flowsieve.demo.view import ProgressView
from flowsieve.detector import format_accuracy
from flowsieve.kafka import Broker, fetch_topic_partitions, open_consumer
from flowsieve.kafka.consumer import ConsumerLoop, Service
from flowsieve.records import AlertView, Finding, JudgmentView, SummaryMessage
from flowsieve.replay import ReplayService, ReplaySettings
from flowsieve.router import format_router_summary

log = logging.getLogger(__name__)

_REPLAY_SECONDS = 12
_MIN_REPLAY_RATE = 500
_BACKLOG_TIMEOUT = 300
"""In seconds. A first run compiles the kernels meanwhile, which takes minutes on a slow or busy machine."""
_POLL_TIMEOUT = 0.02
_POLL_BATCH_SIZE = 8192
_TERMINAL_REFRESH_INTERVAL = 0.25
_LOG_REFRESH_INTERVAL = 3


class Pipeline:
    """Replays traffic through the detector and the router, and reads their output back from Kafka.

    Attributes:
        records: The alerts, the revisions of findings and the judgments that have been read back.
        opinions: The current judgment of each borderline flow.
    """

    def __init__(self, broker: Broker, traffic: Traffic, detector: Service, router: Service) -> None:
        self._broker = broker
        self._traffic = traffic
        self._detector = detector
        self._router = router
        self._view = ProgressView(traffic.description, traffic.replay_flow_count, detector.monitor)
        rate = max(_MIN_REPLAY_RATE, traffic.replay_record_count / _REPLAY_SECONDS)
        self._replay = ReplayService(broker, ReplaySettings(rate=rate, read_options=traffic.read_options))
        self._console = Console(stderr=True)
        refresh_interval = _TERMINAL_REFRESH_INTERVAL if self._console.is_terminal else _LOG_REFRESH_INTERVAL
        self._refresh_throttle = Throttle(refresh_interval)
        self._logged_status = ""
        self._service_futures: list[Future[None]] = []
        self.records: list[AlertView | Finding | JudgmentView] = []
        self.opinions = FlowOpinions()

    @contextmanager
    def start_services(self) -> Iterator[None]:
        """Run the detector and the router, and read their output topics, for the duration of the block."""
        self._detector_loop = ConsumerLoop(self._detector, self._broker)
        with (
            open_consumer(self._broker) as self._consumer,
            run_services([self._detector_loop, ConsumerLoop(self._router, self._broker)]) as self._service_futures,
        ):
            partitions = [
                partition
                for topic in OUTPUT_TOPICS
                for partition in fetch_topic_partitions(self._consumer, self._broker, topic)
            ]
            self._consumer.assign(partitions)
            yield

    def replay_traffic(self) -> None:
        """Return once every flow has been scored and evaluated, and every output has been read back.

        The detector has then stopped. The router continues, since its LLM can lag behind.
        """
        with Live(console=self._console, auto_refresh=False, transient=True) as self._live:
            for _ in self._replay.send_files([self._traffic.replay_path]):
                self._wait_for_backlogs(MAX_BACKLOG)
            self._wait_for_backlogs(0)
            self._detector_loop.stop()
            self._service_futures[0].result()
            self._wait_for_backlogs(0)  # the count of findings is final only once the detector has stopped
        self._console.print(self._view.render_alert_table())

    def format_summary(self) -> str:
        """Return the counts of the replay, and the model's accuracy."""
        attack_count = self._get_counter("attacks")
        benign_count = self._get_counter("flows") - attack_count
        unusable_count = self._get_counter("dead_letters") + self._get_counter("skipped_records")
        lines = [
            f"Replayed {self._replay.sent_count:,} flows of {self._traffic.description}, none of them trained on:",
            f"  {attack_count:>9,} attacks, and {self._view.alert_count:,} alerts read back from Kafka",
            f"  {benign_count:>9,} benign",
            f"  {unusable_count:>9,} unusable",
            format_accuracy(self._detector.monitor),
        ]
        return "\n".join(lines)

    def format_router_counts(self) -> str:
        """Return the count of borderline flows, and what has become of them so far."""
        flows = format_count(self._get_counter("messages_out", topic="borderline"), "borderline flow")
        return f"{flows} went to the router: {format_router_summary(self._router.monitor)}."

    def _get_counter(self, name: str, **labels: str) -> int:
        return get_counter(self._detector, name, **labels)

    def _get_backlogs(self) -> dict[str, int]:
        """Return how much work of each kind is outstanding."""
        # The detector counts a batch's outputs before its inputs, so reading the inputs first misses no output.
        consumed_count = self._get_counter("messages_in")
        return {
            "flows": self._replay.sent_count + self._replay.sent_name_count - consumed_count,
            "behavior evaluations": int(self._detector.is_busy),
            "alerts": self._get_counter("messages_out", topic="alerts") - self._view.alert_count,
            "findings": self._get_counter("messages_out", topic="findings") - self._view.finding_revision_count,
            "judgments": self._get_counter("messages_out", topic="borderline") - self._view.judgment_count,
        }

    def _wait_for_backlogs(self, max_backlog: int) -> None:
        deadline = time.monotonic() + _BACKLOG_TIMEOUT
        while True:
            self.poll_outputs()
            self._refresh_display()
            backlogs = self._get_backlogs()
            if max(backlogs.values()) <= max_backlog:
                return
            if time.monotonic() > deadline:
                counts = ", ".join(f"{count:,} {name}" for name, count in backlogs.items())
                raise FlowsieveError(f"The pipeline timed out after {_BACKLOG_TIMEOUT} s; outstanding: {counts}")

    def poll_outputs(self) -> None:
        """Wait briefly for output, and record it. Raise the error of a service that has failed."""
        raise_service_errors(self._service_futures)
        for message in self._consumer.consume(_POLL_BATCH_SIZE, _POLL_TIMEOUT):
            if message.error() is not None:
                continue
            value = message.value() or b""
            record = decode_record(value)
            assert not isinstance(record, SummaryMessage)
            self.records.append(record)
            if isinstance(record, AlertView):
                self._view.add_alert(value)
            elif isinstance(record, Finding):
                self._view.add_finding(record)
            else:
                self._view.judgment_count += not record.revision  # a late answer judges the same flow again
                self.opinions.add_judgment(record)

    def _refresh_display(self) -> None:
        if not self._refresh_throttle.try_acquire():
            return
        if self._console.is_terminal:
            self._live.update(self._view.render_screen(), refresh=True)
        elif (status := self._view.sample_status()) != self._logged_status:
            log.info("%s", status)
            self._logged_status = status
