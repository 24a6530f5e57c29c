from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from flowsieve.cli._alerts import Allow, Format, Home
from flowsieve.cli._behavior import Indicators, ThresholdsFile, create_behavior_settings
from flowsieve.cli._kafka import KafkaOptions
from flowsieve.cli._options import FalseAlarms, MappingFile, Sensor, Timezone
from flowsieve.cli._registration import accept_settings
from flowsieve.cli._service import ServiceOptions, limit_thread_pools, run_service


@accept_settings
def run_command(
    kafka_options: KafkaOptions,
    service_options: ServiceOptions,
    model: Annotated[
        Path | None,
        Argument(metavar="[MODEL]", help="A bundle's directory. Without one, only the behavior detectors run."),
    ] = None,
    format: Format = "native",
    allow: Allow = None,
    home: Home = None,
    indicators: Indicators = None,
    thresholds: ThresholdsFile = None,
    no_behavior: Annotated[bool, Option("--no-behavior", help="Only score single flows with the model.")] = False,
    false_alarms: FalseAlarms = None,
    shadow: Annotated[
        Path | None, Option(metavar="MODEL", help="A candidate to score beside the live model, for metrics only.")
    ] = None,
    sensor: Sensor = None,
    borderline_rate: Annotated[
        float, Option(metavar="N", min=0, help="The maximum number of borderline flows per second for the router.")
    ] = 1000,
    engine: Annotated[Literal["kernel", "onnxruntime"], Option(help="The inference engine.")] = "kernel",
    mapping: MappingFile = None,
    timezone: Timezone = None,
) -> None:
    """Detect attacks in the flows on Kafka, and write findings and alerts."""
    limit_thread_pools()
    from flowsieve.common import Monitor
    from flowsieve.detector import SERVICE_NAME, Detector, DetectorSettings, ModelLoader, format_summary
    from flowsieve.flows import ReadOptions
    from flowsieve.records import DEFAULT_SENSOR

    broker = kafka_options.create_broker()
    monitor = Monitor(SERVICE_NAME)
    if no_behavior and (indicators or thresholds):
        typer.echo("Warning: --indicators and --thresholds have no effect with --no-behavior.", err=True)
    settings = DetectorSettings(
        model_directory=model,
        shadow_directory=shadow,
        model_loader=ModelLoader(false_alarms, engine, ReadOptions(mapping=mapping, timezone=timezone)),
        default_sensor=sensor or DEFAULT_SENSOR,
        output_format=format,
        allowlist_path=allow,
        borderline_rate=borderline_rate,
        home_cidrs=home,
        behavior=None if no_behavior else create_behavior_settings(home, indicators, thresholds, monitor),
    )
    detector = Detector(settings, monitor=monitor)
    run_service(detector, broker, service_options, format_summary)
    for verdict in detector.fit_assessor.get_misfits() if detector.fit_assessor else ():
        typer.echo(verdict.format_warning(), err=True)
    detector.report_missing_flows()
