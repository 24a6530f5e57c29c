"""How soon every borderline flow has the LLM's opinion, and how the router uses a server's parallel slots.

usage: python benchmarks/router_coverage.py replay HOST:PORT MODEL LLM [--llm-threads N] [--checkout DIR]
       python benchmarks/router_coverage.py slots HOST:PORT MODEL [--checkout DIR]

MODEL is a bundle trained on unsw-nb15/train.csv. `replay` sends the test file flat out through a running detector and
router, with default options. `slots` sends distinct flows to a router whose LLM is a simulated server.
--checkout runs the router of another version.
"""

import argparse
import subprocess
import time
from pathlib import Path

import numpy as np
from confluent_kafka import Producer
from reference import get_data_path, print_table
from router_runs import (
    REPOSITORY,
    TEST_FILE,
    build_command,
    create_topic_prefix,
    generate_borderline_messages,
    read_judgments,
    read_test_records,
    run_service,
    serve_mock,
)

from flowsieve.flows import RECORD
from flowsieve.flows.sources import MessageReader
from flowsieve.kafka import read_topic
from flowsieve.router import EnsembleConfig, LlmClassifier, LlmOptions, VerdictEnsemble
from flowsieve.router.grouping import build_group_key

MOCK_LATENCY = 0.2
FLOWS_PER_SLOT = 100
CANDIDATE_INTERVAL = 2
POLL_INTERVAL = 5


def wait_for_last_judgments(broker, flow_count, router_process):
    """Return the `JudgmentLog` once `flow_count` flows have a judgment that is not pending."""
    while (judgment_log := read_judgments(broker)).outcome_counts.total() < flow_count:
        if router_process.poll() is not None:
            raise SystemExit("The router has exited")
        time.sleep(POLL_INTERVAL)
    return judgment_log


def measure_replay(options):
    thread_options = ["--llm-threads", options.llm_threads] if options.llm_threads else []
    route_arguments = ["route", options.model, "--llm", options.llm, *thread_options]
    with (
        create_topic_prefix(options.bootstrap) as broker,
        run_service(broker, *route_arguments, checkout=options.checkout) as router_process,
        run_service(broker, "detect", options.model, "--until-idle", options.idle_seconds) as detector_process,
    ):
        start_time = time.time()
        subprocess.run(build_command(broker, "replay", get_data_path(TEST_FILE)), check=True, cwd=REPOSITORY)
        if detector_process.poll() is not None:
            raise SystemExit("The detector exited before the replay ended; raise --idle-seconds")
        detector_process.wait()
        messages = [message for batch in read_topic(broker, "borderline") for message in batch]
        judgment_log = wait_for_last_judgments(broker, len(messages), router_process)
    last_flow_time = max(message.timestamp()[1] / 1000 for message in messages)
    results = {
        "Borderline flows; with an opinion of the LLM": f"{len(messages):,}; {len(judgment_log.answer_times):,}",
        "Outcomes": judgment_log.format_outcomes(),
        "Until the last borderline flow": f"{last_flow_time - start_time:.1f} s",
        "Until the last vote": f"{max(judgment_log.first_times.values()) - start_time:.1f} s",
        "Until the last opinion": f"{max(judgment_log.answer_times.values(), default=np.nan) - start_time:.1f} s",
    }
    print_table([{"Measure": name, "Result": result} for name, result in results.items()])


def select_distinct_records(ensemble):
    """Return test flows of which no two are near-identical, so that each needs a call."""
    records = read_test_records()[::CANDIDATE_INTERVAL]
    frame = MessageReader(ensemble.case_builder.column_selection).read_lines(b"\n".join(records)).frame
    classifier = LlmClassifier(None, LlmOptions(), ensemble.case_builder)
    rules = ensemble.case_builder.renderer.rules
    keys = [build_group_key(classifier, rules, case) for case in ensemble.case_builder.build_cases(frame)]
    return [records[index] for index in dict(zip(keys, frame[RECORD], strict=True)).values()]


def measure_slots(options):
    ensemble = VerdictEnsemble.load_uncalibrated(options.model, EnsembleConfig())
    records = select_distinct_records(ensemble)
    rows = []
    for slot_count in (1, 8):
        flow_count = FLOWS_PER_SLOT * slot_count
        with create_topic_prefix(options.bootstrap) as broker, serve_mock(slot_count, MOCK_LATENCY) as url:
            # With these limits, a version without a backlog also answers every flow.
            arguments = ["route", options.model, "--llm", url, "--queue", 100_000, "--wait", 86_400]
            with run_service(broker, *arguments, checkout=options.checkout) as router_process:
                producer = broker.create_client(Producer, {})
                start_cpu_seconds = sum(router_process.cpu_times()[:2])
                start_time = time.time()
                for message in generate_borderline_messages(ensemble.model.bundle, records[:flow_count]):
                    producer.produce(broker.get_topic_name("borderline"), message)
                producer.flush()
                judgment_log = wait_for_last_judgments(broker, flow_count, router_process)
                cpu_seconds = sum(router_process.cpu_times()[:2]) - start_cpu_seconds
        seconds = max(judgment_log.answer_times.values()) - start_time
        rows.append(
            {
                "Slots": slot_count,
                "Outcomes": judgment_log.format_outcomes(),
                "Until the last vote": f"{max(judgment_log.first_times.values()) - start_time:.1f} s",
                "Verdicts per second": f"{len(judgment_log.answer_times) / seconds:.1f}",
                "Router's CPU per verdict": f"{cpu_seconds / flow_count * 1000:.1f} ms",
            }
        )
    print_table(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    replay_parser, slots_parser = commands.add_parser("replay"), commands.add_parser("slots")
    for command_parser, measure in (replay_parser, measure_replay), (slots_parser, measure_slots):
        command_parser.set_defaults(measure=measure)
        command_parser.add_argument("bootstrap")
        command_parser.add_argument("model", type=lambda text: Path(text).resolve())
        command_parser.add_argument("--checkout", default=REPOSITORY)
    replay_parser.add_argument("llm")
    replay_parser.add_argument("--llm-threads")
    replay_parser.add_argument("--idle-seconds", default="20", help="the detector's --until-idle")
    options = parser.parse_args()
    options.measure(options)


if __name__ == "__main__":
    main()
