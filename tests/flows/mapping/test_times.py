"""Local times, unpadded milliseconds and clocks that start in 1970."""

import json
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import flowsieve
from flowsieve.common import InputError
from flowsieve.flows import JSON, ColumnSelection, ReadOptions
from flowsieve.flows.dataset import read_dataset
from flowsieve.flows.sources import MessageReader, Source, read_frame, read_messages
from tests.cli.support import invoke_command
from tests.flows.samples import (
    CLIENT_IP,
    EVE_FLOW,
    EXPECTED_FLOW,
    PORTABLE_SELECTION,
    SERVER_IP,
    ZEEK_RECORD,
    read_flows,
    to_json_lines,
    write_file,
)

NEW_YORK = "America/New_York"
NO_COLUMNS = ColumnSelection({})


@pytest.fixture
def set_machine_timezone():
    with pytest.MonkeyPatch.context() as monkeypatch:

        def set_timezone(name):
            monkeypatch.setenv("TZ", name)
            time.tzset()

        yield set_timezone
    time.tzset()


def make_nfdump_record(first, last, time_keys=("first", "last"), **fields):
    return {
        **dict(zip(time_keys, (first, last), strict=True)),
        "proto": 6,
        "in_packets": 1,
        "in_bytes": 44,
        "tcp_flags": "......S.",
        "src4_addr": CLIENT_IP,
        "src_port": 50000,
        "dst4_addr": SERVER_IP,
        "dst_port": 80,
        **fields,
    }


def read_records(*records, timezone=None):
    """Return the UTC start, as text, and the duration of each record, read as a message."""
    reader = MessageReader(PORTABLE_SELECTION, ReadOptions(timezone=timezone))
    frame = reader.read_lines(to_json_lines(*records).encode()).frame
    return frame.select(pl.col("@time").dt.strftime("%FT%T%.3f"), "flow.duration").rows()


def convert_file(path, timezone=None):
    """Return the messages that `replay` sends for `path`, as JSON lines."""
    batches = read_messages([path], ReadOptions(timezone=timezone))
    return "\n".join(line for batch in batches for line in batch.frame[JSON]).encode()


def get_epoch_seconds(frame):
    return (frame["@time"].dt.epoch("us") / 1e6).to_list()


@pytest.mark.parametrize(
    ("machine_timezone", "option", "expected_time"),
    [
        ("UTC", None, "05:00"),
        (NEW_YORK, None, "10:00"),
        (f":{NEW_YORK}", None, "10:00"),
        ("EST5EDT,M3.2.0,M11.1.0", None, "10:00"),
        (NEW_YORK, "UTC", "05:00"),
        (NEW_YORK, "europe/berlin", "04:00"),
        ("UTC", "+02:30", "02:30"),
        ("UTC", "-0800", "13:00"),
        ("UTC", "UTC+1", "04:00"),
    ],
)
def test_local_time_is_read_in_the_option_or_machine_zone(
    set_machine_timezone, machine_timezone, option, expected_time
):
    set_machine_timezone(machine_timezone)
    record = make_nfdump_record("2026-01-05T05:00:00.000", "2026-01-05T05:00:03.500")
    assert read_records(record, timezone=option) == [(f"2026-01-05T{expected_time}:00.000", 3.5)]


def test_zoneless_time_of_other_formats_follows_only_the_option(tmp_path, set_machine_timezone):
    set_machine_timezone(NEW_YORK)
    path = write_file(tmp_path, "time,size\n2026-01-05 05:00:00,1\n")
    hours = [
        read_flows(path, NO_COLUMNS, ReadOptions(timezone=timezone))[0]["@time"].dt.hour().item()
        for timezone in (None, "+01:00", "local")
    ]
    assert hours == [5, 4, 10]


def test_epoch_times_and_times_with_a_zone_never_change():
    spellings = ["2026-01-01T00:00:00.250Z", "2026-01-01 00:00:00.250 UTC", "2026-01-01T01:00:00.250+01:00"]
    records = [ZEEK_RECORD, EVE_FLOW, *(ZEEK_RECORD | {"ts": spelling} for spelling in spellings)]
    local_record = ZEEK_RECORD | {"ts": "2025-12-31T19:00:00.250"}
    assert set(read_records(*records, local_record, timezone=NEW_YORK)) == {("2026-01-01T00:00:00.250", 1.5)}


@pytest.mark.parametrize("name", ["Mars/Olympus", "CEST", "+15:00", "+02:60", "../../etc/passwd", "America", "a\0b"])
def test_unknown_timezone_is_refused(name):
    with pytest.raises(InputError, match=r"Unknown time zone .* such as Europe/Berlin"):
        ReadOptions(timezone=name)


def test_mapping_can_fix_its_timezone(tmp_path):
    path = write_file(tmp_path, "time,size\n2026-01-05 05:00:00,1\n")
    options = ReadOptions(mapping=write_file(tmp_path, 'timezone = "Asia/Tokyo"', "mapping.toml"))
    assert read_flows(path, NO_COLUMNS, options)[0]["@time"].item() == datetime(2026, 1, 4, 20, tzinfo=UTC)
    options.mapping.write_text('timezone = "Asia/Tokio"')
    with pytest.raises(InputError, match=r"not valid: timezone.*Did you mean Asia/Tokyo"):
        read_flows(path, NO_COLUMNS, options)


@pytest.mark.parametrize(
    ("day", "first", "last", "expected_start", "expected_duration"),
    [
        ("11-01", "00:59:50", "01:00:10", "04:59:50", 20),  # into the repeated hour
        ("11-01", "01:30:00", "01:30:05", "05:30:00", 5),
        ("11-01", "01:59:50", "01:00:10", "05:59:50", 20),  # across the change
        ("11-01", "01:40:00", "01:20:00", "05:40:00", 2400),
        ("11-01", "01:59:50", "02:00:10", "06:59:50", 20),  # out of it
        ("11-01", "01:30:01", "01:30:00", "05:30:01", 0),  # an exporter's imprecision
        ("03-08", "01:59:50", "03:00:10", "06:59:50", 20),  # across the skipped hour
        ("03-08", "02:30:00", "02:30:05", "07:30:00", 5),
        ("03-08", "02:59:50", "03:00:10", "06:59:50", 20),
    ],
)
@pytest.mark.parametrize("machine_timezone", [NEW_YORK, "EST5EDT,M3.2.0,M11.1.0"])
def test_daylight_saving_keeps_durations(
    set_machine_timezone, machine_timezone, day, first, last, expected_start, expected_duration
):
    set_machine_timezone(machine_timezone)
    record = make_nfdump_record(f"2026-{day}T{first}.000", f"2026-{day}T{last}.000")
    assert read_records(record) == [(f"2026-{day}T{expected_start}.000", expected_duration)]


@given(
    change=st.sampled_from(
        [
            (NEW_YORK, datetime(2026, 11, 1, 6, tzinfo=UTC)),
            (NEW_YORK, datetime(2026, 3, 8, 7, tzinfo=UTC)),
            ("Australia/Lord_Howe", datetime(2026, 4, 4, 15, tzinfo=UTC)),  # by half an hour
        ]
    ),
    flows=st.lists(st.tuples(st.integers(-7200, 7200), st.integers(0, 1700)), min_size=1, max_size=20),
)
def test_durations_around_a_change_of_offset_are_exact(change, flows):
    name, change_time = change

    def format_local_time(seconds):
        return (change_time + timedelta(seconds=seconds)).astimezone(ZoneInfo(name)).strftime("%FT%T.000")

    records = [
        make_nfdump_record(format_local_time(start), format_local_time(start + length)) for start, length in flows
    ]
    assert [duration for _, duration in read_records(*records, timezone=name)] == [length for _, length in flows]


@pytest.mark.parametrize("timezone", [NEW_YORK, "local", "+14:00"])
def test_invalid_and_extreme_local_times_do_not_affect_other_records(timezone):
    times = ["0001-01-01T00:00:00.000", "9999-12-31T23:59:59.000", "never", "2026-01-05T05:00:00.000"]
    records = [make_nfdump_record(text, text) for text in times]
    assert read_records(*records, timezone=timezone)[-1:] == read_records(records[-1], timezone=timezone)


@pytest.mark.parametrize(
    ("sender_timezone", "option", "expected_hour"), [(NEW_YORK, None, 10), ("UTC", None, 5), ("UTC", "+01:00", 4)]
)
def test_message_carries_its_time_to_another_zone(
    tmp_path, set_machine_timezone, sender_timezone, option, expected_hour
):
    record = make_nfdump_record("2026-01-05T05:00:00.000", "2026-01-05T05:00:03.500")
    set_machine_timezone(sender_timezone)
    messages = convert_file(write_file(tmp_path, to_json_lines(record)), option)
    set_machine_timezone("Asia/Tokyo")
    expected_row = (datetime(2026, 1, 5, expected_hour, tzinfo=UTC), 3.5)
    frame = MessageReader(PORTABLE_SELECTION).read_lines(messages).frame
    assert frame.select("@time", "flow.duration").rows() == [expected_row]


def test_message_with_absolute_times_is_unchanged(tmp_path):
    text = to_json_lines(ZEEK_RECORD)
    assert convert_file(write_file(tmp_path, text), NEW_YORK) == text.strip().encode()


def test_carried_times_are_not_features(tmp_path):
    record = make_nfdump_record("2026-01-05T05:00:00.000", "2026-01-05T05:00:03.500")
    messages = convert_file(write_file(tmp_path, to_json_lines(record)))
    dataset = read_dataset([write_file(tmp_path, messages)], labelled=False)
    assert (
        dataset.excluded_columns["flowsieve_start_us"] == dataset.excluded_columns["flowsieve_end_us"] == "a timestamp"
    )


def test_timezone_reaches_the_commands_and_the_python_api(tmp_path):
    start = "2026-01-05T05:00:00.000"
    records = [make_nfdump_record(start, start, dst_port=port, src4_addr="10.0.0.1") for port in range(1, 300)]
    path = write_file(tmp_path, to_json_lines(*records))
    settings_path = write_file(tmp_path, f'timezone = "{NEW_YORK}"', "settings.toml")
    results = [
        invoke_command("analyze", path, "--json", "--timezone", NEW_YORK),
        invoke_command("analyze", path, "--json", "--config", settings_path),
        invoke_command("analyze", path, "--json", env={"FLOWSIEVE_TIMEZONE": NEW_YORK}),
    ]
    assert {json.loads(result.stdout)["first_seen"] for result in results} == {"2026-01-05T10:00:00.000000Z"}
    (incident,) = flowsieve.analyze(pl.DataFrame(records), timezone=NEW_YORK)
    assert incident.first_seen == datetime(2026, 1, 5, 10, tzinfo=UTC).timestamp() * 1e6


@pytest.mark.parametrize(
    ("time_keys", "last_fraction", "expected"),
    [
        (("t_first", "t_last"), "12", ("2026-01-05T10:00:00.009", 0.003)),
        (("t_first", "t_last"), "120", ("2026-01-05T10:00:00.009", 0.111)),
        (("t_first", "t_last"), "009", ("2026-01-05T10:00:00.009", 0)),
        (("first", "last"), "95", ("2026-01-05T10:00:00.900", 0.05)),
    ],
)
def test_only_declared_columns_have_unpadded_milliseconds(time_keys, last_fraction, expected):
    record = make_nfdump_record("2026-01-05T10:00:00.9", f"2026-01-05T10:00:00.{last_fraction}", time_keys)
    assert read_records(record) == [expected]


@pytest.mark.parametrize("write_frame", [pl.DataFrame.write_csv, pl.DataFrame.write_parquet, pl.DataFrame.write_ndjson])
def test_exported_zeek_time_is_never_a_serial_date(tmp_path, write_frame):
    write_frame(pl.DataFrame([ZEEK_RECORD | {"ts": 46027.5}]), tmp_path / "flows")
    frame, _ = read_flows(tmp_path / "flows")
    assert (get_epoch_seconds(frame), frame["flow.duration"].item()) == ([46027.5], EXPECTED_FLOW["flow.duration"])


@pytest.mark.parametrize(
    ("times", "expected_times"),
    [
        ([10, 29_000, 46_027.5, 46_028, 80_000], None),
        ([31_000, 50_000, 69_000], None),
        ([46_027.5, 46_028], [None, None]),
        ([46_027.5, 1_767_607_200], [None, 1_767_607_200]),
    ],
)
def test_serial_dates_are_told_from_relative_times_by_their_column(tmp_path, times, expected_times):
    frame = pl.DataFrame({"time": pl.Series(times, dtype=pl.Float64), "size": 1})
    path = write_file(tmp_path, frame.write_csv())
    frames = [
        read_flows(path, NO_COLUMNS)[0],
        read_frame(frame, NO_COLUMNS).frame,
        MessageReader(NO_COLUMNS).read_lines(convert_file(path)).frame,
    ]
    assert [get_epoch_seconds(frame) for frame in frames] == [expected_times or times] * len(frames)


def test_relative_times_stay_seconds_in_later_blocks(tmp_path):
    times = list(range(29_000, 32_000, 5))
    path = write_file(tmp_path, pl.DataFrame({"time": times, "size": 1}).write_csv())
    assert get_epoch_seconds(read_flows(Source(path, block_bytes=200), NO_COLUMNS)[0]) == times


def test_message_from_another_producer_has_no_serial_dates():
    assert get_epoch_seconds(MessageReader(NO_COLUMNS).read_lines(b'{"time": 46027.5}').frame) == [46027.5]
