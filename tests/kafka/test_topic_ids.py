"""Which batches need a request for the ids of their topics."""

from concurrent.futures import Future
from types import SimpleNamespace

from flowsieve.kafka import cluster
from flowsieve.kafka.cluster import PendingRequest, TopicIdTracker
from tests.support import FakeClock


def test_topic_is_described_again_only_after_a_gap_in_its_messages(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr(cluster, "time", SimpleNamespace(monotonic=clock))
    requested_topics = []

    def request_topic_ids(topics):
        requested_topics.append(sorted(topics))
        future = Future()
        future.set_result(None)
        return PendingRequest(clock(), dict.fromkeys(topics, future))

    tracker = TopicIdTracker(SimpleNamespace(request_topic_ids=request_topic_ids), ["busy", "quiet"])

    def receive_batch(topic, wait_seconds):
        drain_time = clock()
        clock.advance_time(wait_seconds)
        tracker.refresh_ids(wait=True, topics=[topic])
        tracker.extend_verification([topic], drain_time)

    tracker.refresh_ids(wait=True)
    for _ in range(100):
        receive_batch("busy", 0.05)
    assert requested_topics == [["busy", "quiet"]]
    receive_batch("quiet", 0.05)
    receive_batch("busy", 0.5)
    assert requested_topics[1:] == [["quiet"], ["busy"]]
    assert not tracker.unverified_topics
