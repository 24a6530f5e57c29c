"""`flowsieve demo`"""

import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from flowsieve.cli._options import BenignClass, LabelColumn, MappingFile, Timezone
from flowsieve.cli._router import LlmSpec, LlmTimeout, open_ensemble_config
from flowsieve.cli._summaries import SummaryOptions
from flowsieve.common import require_extra

if TYPE_CHECKING:
    from flowsieve.demo import DemoOptions


def run_command(
    summary_options: SummaryOptions,
    data: Annotated[
        Path | None, Option(metavar="FILE", help="A labelled flow file. [default: simulated traffic]")
    ] = None,
    console: Annotated[
        bool, Option("--console", help="Keep the traffic flowing, and show the incidents in a browser, until Ctrl-C.")
    ] = False,
    llm: LlmSpec = None,
    llm_wait: Annotated[
        float, Option(metavar="SECONDS", min=0, help="The maximum time to wait for the LLM after the replay.")
    ] = 300,
    llm_timeout: LlmTimeout = 60,
    bootstrap: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The Kafka brokers. [default: an embedded broker]")
    ] = None,
    label: LabelColumn = None,
    benign: BenignClass = None,
    mapping: MappingFile = None,
    timezone: Timezone = None,
) -> None:
    """Train, replay through Kafka, detect and rank hosts, in under a minute. A first run or an LLM takes longer."""
    summary_options.check_llm(llm)
    require_extra("train", "The demo")
    if console:
        require_extra("console", "The demo's console")
    from flowsieve.demo import DemoOptions, LlmWaitLimits, run_demo
    from flowsieve.flows import ReadOptions

    with open_ensemble_config(llm, llm_timeout) as ensemble_config:
        summarizer = summary_options.create_summarizer(ensemble_config.llm) if ensemble_config.llm else None
        read_options = ReadOptions(label, benign, mapping, timezone)
        wait_limits = LlmWaitLimits(llm_wait, idle_timeout=2 * llm_timeout)
        options = DemoOptions(data, read_options, ensemble_config, bootstrap, summarizer, wait_limits)
        if console:
            _run_until_interrupted(options)
        else:
            run_demo(options)


def _run_until_interrupted(options: "DemoOptions") -> None:
    """Run the demo with the console. SIGTERM and a closed terminal end it like Ctrl-C, so its files are deleted."""
    from flowsieve.demo import run_console_demo

    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is signal.SIG_DFL:  # nohup ignores SIGHUP
            signal.signal(signal_number, signal.default_int_handler)
    try:
        run_console_demo(options)
    except KeyboardInterrupt:
        typer.echo("Stopped the demo", err=True)
