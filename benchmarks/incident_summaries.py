"""An LLM's summaries of the incidents in real captures: their truth, their cost, and what the LLM's choices add.

usage: python benchmarks/incident_summaries.py CAPTURES_DIRECTORY SPEC [--sample] [--answers FILE] [--print]

The sample is the first incident of each kind, such as a vertical scan. Two tests of the choices use it:
- Notes: three site notes describe the incident's host, and only one fits the category. The right one takes each
  position in turn, so always choosing the first is right a third of the time.
- Order: the benign explanations are offered again in reverse. A model that chooses by position changes its answer.
"""

import argparse
import hashlib
import json
import math
import re
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil
from reference import print_table

import flowsieve
from flowsieve.llm import CONTEXT_TOKENS, Llm, LlmError, open_llm
from flowsieve.llm.base import Completion
from flowsieve.records import Incident, TriageSummary, encode_record
from flowsieve.router.summaries import IncidentSummarizer
from flowsieve.router.summaries.catalog import load_catalog
from flowsieve.router.summaries.evidence import IncidentEvidence
from flowsieve.router.summaries.question import SummaryQuestion
from flowsieve.router.summaries.quoting import PromptQuoter

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.behavior.captures import load_captures

NOTES_BY_CATEGORY = {
    "Scan": "{} runs the weekly Nessus sweep of our address ranges.",
    "Exfiltration": "{} copies the nightly database dump to offsite storage.",
    "Brute force": "{} has a broken script that keeps logging in with old credentials.",
    "Beacon": "{} sends a regular heartbeat to the license server.",
    "Long connection": "{} leaves a support tunnel open all day.",
    "DNS tunnel": "{} has an antivirus that encodes file hashes in DNS queries.",
    "Flood": "{} is stress tested with heavy traffic before each release.",
}
NOTE_COUNT = 3
UNIT_FACTORS = {"%": 0.01, "s": 1, "min": 60, "h": 3600, "days": 86400, "bytes": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}
FIELD_SUFFIXES = {"%": "_share", "s": "_seconds", "min": "_seconds", "h": "_seconds", "days": "_seconds"}
TOKEN = re.compile(
    r"(?P<time>\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)|(?P<host>(?:[\w-]+\.){3}\d+|(?:[\w-]+\.)+[a-z]{2,}|\w*:\w*:[\w:]+)"
    rf"|(?P<number>\d[\d,]*(?:\.\d+)?) ?(?P<unit>(?:{'|'.join(UNIT_FACTORS)})(?![a-z]))?"
)


class RecordingLlm(Llm):
    """Wraps `llm`, records each call's CPU time, and keeps the answers in the file at `path` for later runs."""

    fingerprint = "recording"

    def __init__(self, llm: Llm, path: Path) -> None:
        self.name = llm.name
        self.calls: list[dict] = []
        self._llm = llm
        self._path = path
        records = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
        self._records_by_key = {record["key"]: record for record in records}

    def _generate_completion(self, messages, schema, max_tokens, temperature, seed) -> Completion:
        key = hashlib.sha256(json.dumps([self.name, messages, schema]).encode()).hexdigest()
        if key not in self._records_by_key:
            start_cpu_time = measure_child_cpu_time()
            reply = self._llm.generate(messages, schema, max_tokens=max_tokens)
            cpu_seconds = measure_child_cpu_time() - start_cpu_time
            self._records_by_key[key] = {"key": key, "cpu_seconds": cpu_seconds, **vars(reply)}
            with self._path.open("a") as file:
                print(json.dumps(self._records_by_key[key]), file=file)
        record = self._records_by_key[key]
        self.calls.append(record | {"choices": schema["properties"]["benign"]["enum"]})
        return Completion(record["text"], True, record["prompt_tokens"], record["completion_tokens"])

    def _compute_logits(self, messages, choices, reply_prefix):
        raise NotImplementedError

    def close(self) -> None:
        self._llm.close()


def measure_child_cpu_time() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def iterate_numbers(value: object, name: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for field_name, item in value.items():
            if field_name not in ("timeline", "sample_flows", "revision", "score"):
                yield from iterate_numbers(item, field_name)
    elif isinstance(value, list):
        for item in value:
            yield from iterate_numbers(item, name)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield name, value


def find_outside_facts(incident: Incident, summary: TriageSummary) -> list[str]:
    """Return the summary's hosts, times and numbers that the incident's JSON lacks, and any swap of its roles.

    This shares no code with the product's validator: it converts each number back to the record's unit, and compares.
    """
    record_text = encode_record(incident).decode()
    numbers = list(iterate_numbers(json.loads(record_text)))
    outside_facts = []
    for match in TOKEN.finditer(" ".join([summary.what_happened, summary.benign_explanation, *summary.next_steps])):
        if match["time"]:
            is_supported = match["time"].replace(" ", "T") in record_text
        elif match["host"]:
            is_supported = f'"{match["host"]}"' in record_text
        else:
            number, unit = match["number"].replace(",", ""), match["unit"]
            tolerance = 1 if unit == "%" else 0.501 * 10 ** -len(number.partition(".")[2])
            suffix = FIELD_SUFFIXES.get(unit, "_bytes") if unit else ""
            is_supported = any(
                math.isclose(value / UNIT_FACTORS.get(unit, 1), float(number), abs_tol=tolerance)
                for name, value in numbers
                if name.endswith(suffix)
            )
        if not is_supported:
            outside_facts.append(match[0])
    first_host = next(match["host"] for match in TOKEN.finditer(summary.what_happened) if match["host"])
    if first_host != (incident.dst_ip if incident.category == "Flood" else incident.src_ip):
        outside_facts.append(f"{first_host} as the subject")
    return outside_facts


def iterate_incidents(captures_directory: Path) -> Iterator[Incident]:
    for capture in load_captures(captures_directory):
        yield from flowsieve.analyze(capture.directory, home=capture.home, min_severity="medium")


def measure_summary(llm: RecordingLlm, incident: Incident, counts: Counter, should_print: bool) -> dict | None:
    """Count the outcome of the summary without notes, and return its call if it was answered."""
    counts["asked"] += 1
    try:
        summary = IncidentSummarizer(llm).summarize_incident(incident)
    except LlmError as error:
        counts["rejected" if error.cause == "invalid" else "failed"] += 1
        print(f"{incident.summary}: {error}")
        return None
    outside_facts = find_outside_facts(incident, summary)
    counts.update(answered=1, outside_facts=len(outside_facts))
    if should_print or outside_facts:
        lines = [summary.what_happened, summary.benign_explanation, *summary.next_steps, *outside_facts]
        print(incident.summary, *lines, sep="\n    ", flush=True)
    return llm.calls[-1]


def measure_order_effect(llm: RecordingLlm, incident: Incident, first_call: dict, counts: Counter) -> None:
    catalog = load_catalog()
    question = SummaryQuestion(IncidentEvidence(incident, catalog.services_by_port), [], catalog, PromptQuoter())
    question.choices["benign"].reverse()
    reply = llm.generate(question.build_messages(), question.build_schema(), max_tokens=256)
    counts["same_in_reverse"] += reply.value["benign"] == first_call["value"]["benign"]


def measure_note_choice(llm: RecordingLlm, incident: Incident, position: int, path: Path, counts: Counter) -> None:
    categories = list(NOTES_BY_CATEGORY)
    index = categories.index(incident.category)
    host = incident.src_ip or incident.dst_ip
    right_note, *notes = (
        NOTES_BY_CATEGORY[categories[(index + offset) % len(categories)]].format(host) for offset in (0, 2, 5)
    )
    notes.insert(position, right_note)
    path.write_text("\n".join(notes))
    explanation = IncidentSummarizer(llm, path).summarize_incident(incident).benign_explanation
    is_note = explanation.startswith("A site note")
    counts["right_note" if is_note and right_note in explanation else "wrong_note" if is_note else "no_note"] += 1
    counts["first_note_is_right"] += position == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("captures_directory", type=Path)
    parser.add_argument("spec")
    parser.add_argument("--sample", action="store_true", help="summarize only the sample")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--answers", type=Path, help="keep the answers in this file, and reuse those that it has")
    parser.add_argument("--print", action="store_true", help="print every summary")
    arguments = parser.parse_args()
    counts = Counter()
    calls = []
    with (
        tempfile.TemporaryDirectory() as directory,
        open_llm(arguments.spec, context_tokens=CONTEXT_TOKENS, thread_count=arguments.threads, timeout=900) as model,
    ):
        llm = RecordingLlm(model, arguments.answers or Path(directory, "answers.jsonl"))
        sampled_kinds = set()
        for incident in iterate_incidents(arguments.captures_directory):
            kind = (incident.category, incident.evidence[0]["kind"])
            is_sampled = kind not in sampled_kinds
            if arguments.sample and not is_sampled:
                continue
            if not (call := measure_summary(llm, incident, counts, arguments.print)):
                continue
            calls.append(call)
            if is_sampled:
                measure_order_effect(llm, incident, call, counts)
                measure_note_choice(
                    llm, incident, len(sampled_kinds) % NOTE_COUNT, Path(directory, "notes.txt"), counts
                )
                sampled_kinds.add(kind)
    row = {
        "Model": llm.name,
        **{name.capitalize(): counts[name] for name in ("asked", "answered", "rejected", "failed")},
        "Facts outside the evidence": counts["outside_facts"],
        "Median CPU-seconds": f"{statistics.median(call['cpu_seconds'] for call in calls):.1f}",
        "Median seconds": f"{statistics.median(call['seconds'] for call in calls):.1f}",
        "First explanation chosen": sum(call["value"]["benign"] == call["choices"][0] for call in calls),
        "Sample": len(sampled_kinds),
        "Same choice in reverse": counts["same_in_reverse"],
        "Right, wrong, no note": f"{counts['right_note']}, {counts['wrong_note']}, {counts['no_note']}",
        "First note is right": counts["first_note_is_right"],
    }
    print_table([row])


if __name__ == "__main__":
    main()
