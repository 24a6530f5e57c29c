"""The contract between files and Kafka: a record that is re-encoded without its labels reads as its file does."""

import pytest

from flowsieve.flows import CONTEXT_COLUMNS, JSON
from flowsieve.flows.mapping import load_stream_formats
from flowsieve.flows.parsers import JsonLinesParser
from flowsieve.flows.schema import DEFAULT_READ_OPTIONS
from flowsieve.flows.sources import MessageReader, read_messages
from tests.flows.samples import PORTABLE_SELECTION, SOURCE_SAMPLES, concatenate_batches, read_flows, write_file
from tests.flows.source_samples import MORE_SOURCE_SAMPLES

SAMPLES = SOURCE_SAMPLES | MORE_SOURCE_SAMPLES


@pytest.mark.parametrize("name", SAMPLES)
def test_replayed_and_borderline_messages_give_the_flow_of_the_file(tmp_path, name):
    path = write_file(tmp_path, SAMPLES[name])
    expected, _ = read_flows(path)
    expected = expected.select(*PORTABLE_SELECTION.required, *(set(CONTEXT_COLUMNS) & set(expected.columns)))
    reader = MessageReader(PORTABLE_SELECTION)
    messages, _ = concatenate_batches(read_messages([path]))
    replayed_lines = [message.encode() for message in messages[JSON]]
    for lines in replayed_lines, reader.strip_labels(replayed_lines):
        buffer = b"\n".join(lines)
        chunk = JsonLinesParser(load_stream_formats(DEFAULT_READ_OPTIONS)).parse_messages(buffer)
        assert [raw_batch.format.name for raw_batch in chunk.raw_batches] == [name.split("/")[0]]
        batch = reader.read_lines(buffer)
        assert batch.rejections == []
        assert batch.frame.select(expected.columns).to_dicts() == expected.to_dicts()
        assert {"@label", "@attack"}.isdisjoint(batch.frame.columns)
