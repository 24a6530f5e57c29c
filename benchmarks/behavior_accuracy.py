"""Threats detected and false incidents on whole real captures, by the rule in their truth.toml, beside sigwood.

usage: python benchmarks/behavior_accuracy.py CAPTURES_DIRECTORY [NAME...] [--in-process] [--sigwood] [--verbose]

A threat counts only if its incident also has the right category. NAME selects the captures whose names contain it.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from behavior_sigwood import has_zeek_conn_log, run_sigwood
from reference import print_table

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.behavior.captures import Capture, CaptureScore, compute_false_incident_rate, load_captures, score_capture
from tests.behavior.harness import analyze_capture


def run_analyze_command(capture: Capture) -> list[dict]:
    home_options = ["--home", capture.home] if capture.home else []
    command = [sys.executable, "-m", "flowsieve", "analyze", capture.directory, "--json", *home_options]
    return [json.loads(line) for line in subprocess.check_output(command, text=True).splitlines()]


def format_row(title: str, scores: list[CaptureScore]) -> dict[str, object]:
    return {
        "Capture": title,
        "Threats": sum(len(score.capture.threats) for score in scores),
        "Detected": sum(len(score.detected_threats) for score in scores),
        "With the right category": sum(len(score.categorized_threats) for score in scores),
        "Clean host-days": f"{sum(score.capture.clean_host_days for score in scores):.1f}",
        "False incidents": sum(len(score.false_incidents) for score in scores),
        "Per clean host-day": f"{compute_false_incident_rate(scores):.2f}",
        "Incidents on unverified hosts": sum(len(score.other_incidents) for score in scores),
    }


def print_details(score: CaptureScore, is_verbose: bool) -> None:
    """Print the missed threats and the false incidents, and with `is_verbose` the incidents on unverified hosts."""
    for threat in score.capture.threats:
        if threat not in score.categorized_threats:
            outcome = "wrong category" if threat in score.detected_threats else "missed"
            print(f"{score.capture.name}: {outcome}: {threat.behavior} from {threat.source} to {threat.target}")
    for label, incidents in (("false", score.false_incidents), ("unverified", score.other_incidents * is_verbose)):
        for incident in incidents:
            print(
                f"{score.capture.name}: {label}: {incident['severity']} {incident['category']}: {incident['summary']}"
            )


def measure_program(
    title: str, captures: list[Capture], find_incidents: Callable[[Capture], list[dict]], is_verbose: bool
) -> None:
    scores = [score_capture(capture, find_incidents(capture)) for capture in captures]
    print(f"{title}\n")
    print_table([*(format_row(score.capture.name, [score]) for score in scores), format_row("all", scores)])
    for score in scores:
        print_details(score, is_verbose)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("captures_directory", type=Path)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--in-process", action="store_true", help="call the engine instead of starting `analyze`")
    parser.add_argument("--sigwood", action="store_true", help="also run sigwood on the captures that are Zeek logs")
    parser.add_argument("--verbose", action="store_true", help="also list the incidents on unverified hosts")
    arguments = parser.parse_args()
    captures = load_captures(arguments.captures_directory)
    captures = [capture for capture in captures if any(name in capture.name for name in arguments.names)]
    find_incidents = analyze_capture if arguments.in_process else run_analyze_command
    measure_program("flowsieve analyze", captures, find_incidents, arguments.verbose)
    if arguments.sigwood:
        zeek_captures = [capture for capture in captures if has_zeek_conn_log(capture.directory)]
        measure_program(
            "sigwood hunt --all",
            zeek_captures,
            lambda capture: run_sigwood(capture.directory, capture.home),
            arguments.verbose,
        )


if __name__ == "__main__":
    main()
