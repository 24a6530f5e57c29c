"""Classifying partitions as stalled or unreadable."""

from flowsieve.kafka.consumer.stalls import StallDetector

ADVANCING, AT_END, PAUSED, BLOCKED, LEADERLESS, UNSTARTED = (("flows", number) for number in range(6))


def test_stall_detector_flags_only_partitions_that_should_advance():
    detector = StallDetector(timeout=30)
    end_offsets = {ADVANCING: 1000, AT_END: 5, PAUSED: 9, BLOCKED: 9}
    for now in range(0, 45, 5):
        positions = {ADVANCING: now, AT_END: 5, PAUSED: 5, BLOCKED: 5, LEADERLESS: 5, UNSTARTED: None}
        detector.record_probe(positions, end_offsets, {PAUSED}, now)
    assert detector.get_stalled_partitions(30) == []
    assert detector.get_stalled_partitions(40) == [BLOCKED, LEADERLESS, UNSTARTED]
    assert detector.get_unreadable_partitions(40) == [BLOCKED]


def test_stall_detector_does_not_flag_an_outage_as_unreadable():
    detector = StallDetector(timeout=30)
    for now, end_offsets in [(0, {BLOCKED: 9}), (5, {BLOCKED: 9}), (10, {}), (100, {BLOCKED: 9})]:
        detector.record_probe({BLOCKED: 5}, end_offsets, (), now)
    assert detector.get_stalled_partitions(100) == [BLOCKED]
    assert detector.get_unreadable_partitions(100) == []
    detector.record_probe({BLOCKED: 6}, {BLOCKED: 9}, (), 105)
    assert detector.get_stalled_partitions(105) == []
