"""Producing encoded flows to the `flows` topic, one or several to a message."""

import itertools

import numpy as np

from flowsieve.kafka import METADATA_HEADER, OutputBatch, Sender

FLOWS_TOPIC = "flows"

_MAX_PACKED_BYTES = 256 * 1024


def produce_flows(sender: Sender, values: list[bytes], metadata: list[bytes], flows_per_message: int) -> list[int]:
    """Queue the flows on `sender`, and return the indexes of those that exceed Kafka's message size limit.

    Args:
        values: The JSON of each flow.
        metadata: The encoded metadata of each flow, for the message header.
        flows_per_message: The maximum number of flows that are packed, one per line, into a message.
    """
    if flows_per_message <= 1 or not values:
        return _produce_messages(sender, values, metadata)
    bounds = _compute_message_bounds(np.fromiter(map(len, values), np.int64), flows_per_message)
    oversized_messages = _produce_messages(sender, _join_lines(values, bounds), _join_lines(metadata, bounds))
    # The flows of an oversized message may fit individually.
    retry_indexes = [index for message_index in oversized_messages for index in range(*bounds[message_index])]
    oversized_retries = _produce_messages(
        sender, [values[index] for index in retry_indexes], [metadata[index] for index in retry_indexes]
    )
    return [retry_indexes[index] for index in oversized_retries]


def _produce_messages(sender: Sender, values: list[bytes], metadata: list[bytes]) -> list[int]:
    """Queue one message for each of `values`, and return the indexes of the oversized messages."""
    if not values:
        return []
    return sender.send(OutputBatch(FLOWS_TOPIC, values, headers=[[(METADATA_HEADER, value)] for value in metadata]))


def _join_lines(lines: list[bytes], bounds: list[tuple[int, int]]) -> list[bytes]:
    return [b"\n".join(lines[start:end]) for start, end in bounds]


def _compute_message_bounds(byte_counts: np.ndarray, flows_per_message: int) -> list[tuple[int, int]]:
    """Return the (start, end) flow indexes of each message.

    A flow of _MAX_PACKED_BYTES or more gets a separate message, so that Kafka's rejection of it affects no other flow.
    """
    is_large = byte_counts >= _MAX_PACKED_BYTES
    groups_by_count = np.arange(len(byte_counts)) // flows_per_message
    groups_by_size = np.cumsum(byte_counts, dtype=np.int64) // _MAX_PACKED_BYTES
    boundaries = np.flatnonzero((np.diff(groups_by_count + groups_by_size) > 0) | is_large[:-1]) + 1
    return list(itertools.pairwise([0, *boundaries.tolist(), len(byte_counts)]))
