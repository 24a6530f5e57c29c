"""The queue of the records that the store has not confirmed."""

from msgspec.structs import replace

from flowsieve.incidents.storage.queue import WriteQueue
from tests.alerts.samples import make_alert, make_burst
from tests.incidents.support import aggregate_to_reports


def test_serious_incident_precedes_a_flood_of_minor_ones():
    queue = WriteQueue(max_bytes=10**6)
    minor_incidents = aggregate_to_reports(make_alert(index, src_ip=f"192.0.2.{index}") for index in range(9))
    (serious_incident,) = aggregate_to_reports(make_burst(40))
    for incident in *minor_incidents, serious_incident:
        queue.add_record(incident, 0)
    assert [entry.record for entry in queue.list_entries(2)] == [serious_incident, minor_incidents[0]]


def test_revision_that_arrives_during_a_write_stays_queued_until_its_shard_is_dropped():
    queue = WriteQueue(max_bytes=1)
    (incident,) = aggregate_to_reports(make_burst(3))
    queue.add_record(incident, 4)
    written_entries = queue.list_entries()
    queue.add_record(replace(incident, revision=99), 4)
    queue.remove_entries(written_entries)
    queue.remove_shards([3])
    assert ([entry.record.revision for entry in queue.list_entries()], queue.is_full) == ([99], True)
    queue.remove_shards([4])
    assert (len(queue), queue.is_full) == (0, False)
