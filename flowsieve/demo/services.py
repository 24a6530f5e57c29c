"""Training the demo's model, and running the real services in threads of this process."""

import logging
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from flowsieve.behavior import BehaviorSettings, IndicatorList
from flowsieve.demo.llm_results import LlmWaitLimits
from flowsieve.demo.traffic import Traffic, simulate_office_traffic, split_traffic
from flowsieve.detector import BehaviorLimits, Detector, DetectorSettings, ModelLoader
from flowsieve.flows import ReadOptions
from flowsieve.kafka import TOPICS, Broker, run_embedded_broker
from flowsieve.kafka.consumer import ConsumerLoop, Service
from flowsieve.router import EnsembleConfig, Router, RouterSettings, VerdictEnsemble
from flowsieve.router.summaries import IncidentSummarizer
from flowsieve.trainer import train

log = logging.getLogger(__name__)

MAX_BACKLOG = 1000
"""Unread messages in a topic. The embedded broker drops the oldest data beyond 4 MB per partition."""
OUTPUT_TOPICS = ("alerts", "findings", "judgments")
_BEHAVIOR_LIMITS = BehaviorLimits(max_round_interval=2)
"""Someone is watching the demo, and should not wait long for an evaluation."""


class DemoOptions(NamedTuple):
    """What the user chose.

    Attributes:
        data_path: A labelled flow file, or None for simulated traffic.
        read_options: How to read `data_path`.
        ensemble_config: The router's LLM, if any, and its options.
        bootstrap: The Kafka brokers, or None for the embedded broker.
        summarizer: Writes incident summaries with that LLM; None without one.
        llm_wait: How long the demo without a console waits for the LLM.
    """

    data_path: Path | None
    read_options: ReadOptions
    ensemble_config: EnsembleConfig
    bootstrap: str | None
    summarizer: IncidentSummarizer | None
    llm_wait: LlmWaitLimits


class DemoSetup(NamedTuple):
    """The parts of a demo whose model is trained. No service is running yet, and `directory` is temporary."""

    directory: Path
    traffic: Traffic
    broker: Broker
    behavior: BehaviorSettings
    detector: Detector
    router: Router


@contextmanager
def prepare_demo(options: DemoOptions, topic_settings: Mapping[str, str] = {}) -> Iterator[DemoSetup]:
    """Split or simulate the traffic, create topics with `topic_settings` under a new prefix, and train the model."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="flowsieve-demo-")))
        if options.data_path:
            traffic = split_traffic(options.data_path, directory, options.read_options)
        else:
            traffic = simulate_office_traffic(directory)
        prefix = f"flowsieve-demo-{uuid.uuid4().hex[:6]}"
        broker = Broker(options.bootstrap or stack.enter_context(run_embedded_broker()), prefix)
        broker.ensure_topics(TOPICS, settings=topic_settings)

        log.info("Training on one part of %s", traffic.description)
        model_directory = directory / "model"
        _train_model(traffic, model_directory)

        broker_description = f"Kafka ({prefix}.*)" if options.bootstrap else "the embedded broker"
        log.info("Replaying the other part through %s", broker_description)
        for package in ("kafka", "replay", "router", "incidents"):
            logging.getLogger(f"flowsieve.{package}").setLevel(logging.WARNING)
        indicators = IndicatorList([traffic.indicators_path]) if traffic.indicators_path else None
        behavior = BehaviorSettings(indicators=indicators)
        message_options = ReadOptions(mapping=traffic.read_options.mapping)
        detector = Detector(
            DetectorSettings(
                model_directory,
                model_loader=ModelLoader(read_options=message_options),
                behavior=behavior,
                behavior_limits=_BEHAVIOR_LIMITS,
            )
        )
        router = Router(
            lambda: VerdictEnsemble.load(model_directory, options.ensemble_config),
            [],
            RouterSettings(read_options=message_options),
        )
        yield DemoSetup(directory, traffic, broker, behavior, detector, router)


@contextmanager
def run_services(loops: Sequence[ConsumerLoop]) -> Iterator[list[Future[None]]]:
    """Run each of `loops` in a thread. Yield their futures once all are ready, or one has exited."""
    with ThreadPoolExecutor(len(loops)) as executor:
        futures = [executor.submit(loop.run) for loop in loops]
        try:
            while not all(loop.ready.wait(0.1) for loop in loops):
                if any(future.done() for future in futures):
                    break
            yield futures
        finally:
            for loop in loops:
                loop.stop()


def raise_service_errors(futures: Sequence[Future[None]]) -> None:
    """Raise the error of the first of `futures` whose service has failed, if any."""
    for future in futures:
        if future.done():
            future.result()


def get_counter(service: Service, name: str, **labels: str) -> int:
    """Return the total of the metric `flowsieve_NAME_total` of `service`, over the series that have `labels`."""
    return int(service.monitor.get_total(f"{name}_total", **labels))


def _train_model(traffic: Traffic, model_directory: Path) -> None:
    options = traffic.read_options
    train(
        traffic.training_path,
        model_directory,
        trials=0,
        label=options.label,
        benign=options.benign,
        mapping=options.mapping,
    )
