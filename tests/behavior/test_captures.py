"""The accuracy targets, on the real captures that the detectors were developed on."""

import msgspec

from flowsieve.ranking import rank_hosts
from flowsieve.records import Incident, decode_timestamp
from tests.behavior.captures import compute_false_incident_rate, load_captures, score_capture
from tests.behavior.harness import analyze_capture

MIN_DETECTED_THREATS = 11
MAX_FALSE_INCIDENTS_PER_HOST_DAY = 0.15
RANKED_CAPTURE = "rita-dnscat2-day"


def test_accuracy_targets_hold(data):
    """One test covers all targets, so that parallel workers do not each analyze the captures."""
    results = {capture.name: (capture, analyze_capture(capture)) for capture in load_captures(data / "captures")}
    scores = [score_capture(*result) for result in results.values()]
    missed_threats = [
        threat for score in scores for threat in score.capture.threats if threat not in score.categorized_threats
    ]
    assert sum(len(score.categorized_threats) for score in scores) >= MIN_DETECTED_THREATS, missed_threats

    false_summaries = [incident["summary"] for score in scores for incident in score.false_incidents]
    assert compute_false_incident_rate(scores) <= MAX_FALSE_INCIDENTS_PER_HOST_DAY, false_summaries

    capture, incidents = results[RANKED_CAPTURE]
    hosts = rank_hosts(msgspec.convert(incidents, list[Incident], dec_hook=decode_timestamp))
    assert {host.host for host in hosts[:2]} == {threat.source for threat in capture.threats}
