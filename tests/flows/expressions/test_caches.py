"""No result depends on the state of the lookup cache or of the cached plans."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

from polars.testing import assert_frame_equal

from flowsieve.features import select_activity, select_portable_features
from flowsieve.flows import ColumnSelection, FlowTable
from flowsieve.flows.expressions import lookup_cache
from flowsieve.flows.sources import MessageReader
from tests.flows.samples import ZEEK_RECORD

SERVICE_SELECTION = ColumnSelection({"service": "category"})


def read_services(indices):
    """Return the table of records whose service and IPv6 address differ for each of `indices`."""
    records = ({"service": f"é\n{index}", "src_ip": f"2001:DB8::{index:X}"} for index in indices)
    return MessageReader(SERVICE_SELECTION).read_lines("\n".join(map(json.dumps, records)).encode()).table


def check_services(table, indices):
    expected_rows = [(f"é\n{index}", f"2001:db8::{index:x}") for index in indices]
    assert table.to_frame(["service", "@src_ip"]).rows() == expected_rows


def test_full_cache_is_replaced_and_earlier_tables_stay_valid(monkeypatch):
    monkeypatch.setattr(lookup_cache, "_MAX_CATEGORY_COUNT", 1000)
    tables = [read_services(range(start, start + 600)) for start in range(1, 3001, 600)]
    assert len({id(table.categories) for table in tables}) >= 3
    assert len(tables[-1].categories) <= 1600
    check_services(FlowTable.concatenate(tables), range(1, 3001))


def test_threads_share_plans():
    index_ranges = [range(start, start + 300) for start in range(1, 6000, 200)]
    with ThreadPoolExecutor(4) as executor:
        for table, indices in zip(executor.map(read_services, index_ranges), index_ranges, strict=True):
            check_services(table, indices)


def test_cached_shape_sets_give_the_results_of_the_parser():
    dns_record = {"ts": 1, "id.orig_h": "10.0.0.1", "id.resp_h": "10.0.0.2", "query": "example.com", "trans_id": 1}
    records = [
        ZEEK_RECORD,
        dict(reversed(ZEEK_RECORD.items())),
        ZEEK_RECORD | {"orig_pkts": "many"},
        ZEEK_RECORD | {"orig_pkts": [1]},
        ZEEK_RECORD | {"id.resp_p": 70_000},
        ZEEK_RECORD | {"_path": "weird"},
        {name: value for name, value in ZEEK_RECORD.items() if name != "conn_state"},
        dns_record,
    ]
    generator = random.Random(1)
    reader = MessageReader(select_activity(select_portable_features(), with_names=False))
    for _ in range(40):
        buffer = "\n".join(map(json.dumps, generator.choices(records, k=3))).encode()
        batch, expected = reader.read_lines(buffer), reader.read_lines(buffer + b"\n\n")  # a blank line bypasses it
        assert_frame_equal(batch.frame, expected.frame)
        for name in ("rejections", "repairs", "skipped_count"):
            assert getattr(batch, name) == getattr(expected, name)
