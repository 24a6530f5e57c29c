"""Rebalancing under each group protocol and assignment strategy."""

from dataclasses import replace

import pytest

from tests.kafka.services import CopyService, count_committed
from tests.support import produce_messages, read_records, run_service, wait_until_equal

pytestmark = pytest.mark.usefixtures("apache_kafka")


class GroupQueryingService(CopyService):
    """Queries its group inside the rebalance callback."""

    def join_group(self, group):
        self.group = group

    def assign_partitions(self, partitions):
        assert self.group.fetch_partition_count("flows") == 6
        super().assign_partitions(partitions)


def get_partition_numbers(service, topic):
    return {number for name, number in service.assigned_partitions if name == topic}


@pytest.mark.parametrize(
    "properties", [{}, {"group.protocol": "consumer"}, {"partition.assignment.strategy": "cooperative-sticky"}], ids=str
)
def test_rebalance_moves_partitions_without_loss_or_duplicates(broker, properties):
    member_broker = replace(broker, properties=properties)
    first = GroupQueryingService()
    second = GroupQueryingService()

    def produce_and_wait(first_value):
        for partition in range(6):
            produce_messages(broker, "flows", [b"%d" % (first_value + partition)], partition=partition)
        wait_until_equal(lambda: count_committed(broker), first_value + 6)

    with run_service(first, member_broker):
        produce_and_wait(0)
        with run_service(second, member_broker):
            wait_until_equal(lambda: [len(first.assigned_partitions), len(second.assigned_partitions)], [6, 6])
            produce_and_wait(6)
            assert first.monitor.health.get_error() is None
            assert second.monitor.health.get_error() is None
            if "partition.assignment.strategy" not in properties:
                numbers = [
                    get_partition_numbers(second, broker.get_topic_name(name)) for name in CopyService.input_topics
                ]
                assert numbers[0] == numbers[1]
        produce_and_wait(12)
    assert sorted(read_records(broker, "alerts")) == list(range(18))
    assert second.monitor.get_total("messages_in_total") > 0
