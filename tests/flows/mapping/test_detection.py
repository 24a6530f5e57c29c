"""The contract that the signatures of every built-in mapping must satisfy, and the rules of detection."""

import random
from pathlib import Path

import pytest

from flowsieve.flows import mapping
from flowsieve.flows.mapping import detect_format, load_formats
from flowsieve.flows.sources import Source
from tests.flows.samples import SOURCE_SAMPLES, ZEEK_RECORD, write_file
from tests.flows.source_samples import MORE_SOURCE_SAMPLES

MAPPING_PATHS = sorted(Path(mapping.__file__).with_name("builtin").glob("*.toml"))
OTHER_SAMPLES = {
    "names/json": '{"_path":"name","id.orig_h":"192.0.2.1","name_protocol":"dns","name":"example.org"}\n',
    "nfstream/csv": "src_ip,dst_ip,protocol,src2dst_packets,dst2src_packets\n192.0.2.1,192.0.2.2,6,1,1\n",
    "nsl-kdd/csv": "duration,protocol_type,src_bytes,dst_bytes,srv_count\n0,tcp,1,1,1\n",
    "portable/csv": "flow.proto,flow.src_packets,flow.dst_packets\ntcp,1,1\n",
    "table/csv": "timestamp,src_ip,dst_ip,protocol,packets,bytes\n0,192.0.2.1,192.0.2.2,6,1,1\n",
}
"""For the formats that cannot express the connection of the other samples."""
EXTRA_COLUMNS = ["site", "comment", "ingest.time", "vlan", "sensor", "community_id"]


@pytest.fixture(scope="module")
def detected_samples(tmp_path_factory):
    """The name, the format and the column names of the first records of each sample."""
    directory = tmp_path_factory.mktemp("samples")
    samples = []
    for name, text in (SOURCE_SAMPLES | MORE_SOURCE_SAMPLES | OTHER_SAMPLES).items():
        chunks = Source(write_file(directory, text)).read_chunks(load_formats(None))
        raw_batches = [raw_batch for chunk in chunks for raw_batch in chunk.raw_batches]
        samples.append((name, raw_batches[0].format, list(raw_batches[0].column_names)))
    return samples


@pytest.mark.parametrize("path", MAPPING_PATHS, ids=lambda path: path.stem)
def test_builtin_mapping_detects_its_samples_in_any_spelling(detected_samples, path):
    expected = load_formats(path)[0]
    samples = [sample for sample in detected_samples if sample[1].signatures == expected.signatures]
    assert samples, f"add a sample of {path.name} to the tests"
    generator = random.Random(0)
    for name, _, columns in samples:
        assert name.split("/")[0] == expected.name
        upper_case_columns = [column.upper().replace("_", " ") for column in columns]
        for variant in (generator.sample(columns, len(columns)), upper_case_columns, EXTRA_COLUMNS + columns):
            for formats in (load_formats(None), load_formats(None)[::-1]):
                assert detect_format(variant, formats).signatures == expected.signatures, name


def detect_name(tmp_path, mapping_text, column_names):
    return detect_format(column_names, load_formats(write_file(tmp_path, mapping_text, "custom.toml"))).name


@pytest.mark.parametrize(
    ("mapping_text", "expected_name"),
    [
        ("", "custom"),
        ('recognise = [["uid"]]', "custom"),
        ('recognise = [["uid", "site"]]', "zeek"),
        ('recognise = [["uid"]]\npriority = 0', "zeek"),
        ('recognise = [["uid", "ts", "proto"], ["service", "duration"]]\npriority = 0', "custom"),
        ('recognise = [["uid", "!Conn State"]]', "zeek"),
        ('recognise = [["uid", "!site"]]', "custom"),
        ('recognise = [["!site"]]', "custom"),
        ('recognise = [["ID.*"]]', "custom"),
        ('recognise = [["site.*"]]', "zeek"),
        ('recognise = [["ori*"]]', "zeek"),
    ],
)
def test_user_mapping_wins_if_it_matches(tmp_path, mapping_text, expected_name):
    assert detect_name(tmp_path, mapping_text, ZEEK_RECORD) == expected_name


def test_name_messages_win_over_mapping_that_matches_everything(tmp_path):
    assert detect_name(tmp_path, "", ["_path", "id.orig_h", "name_protocol"]) == "names"


def test_equal_signatures_are_decided_by_field_columns():
    signature_columns = ["sbytes", "dbytes", "in_pkts", "out_pkts"]
    formats = load_formats(None)
    assert detect_format([*signature_columns, "spkts", "dpkts"], formats).name == "unsw-nb15"
    assert detect_format([*signature_columns, "l4_src_port", "l4_dst_port"], formats).name == "netflow-nf"
