"""Files that hold name records rather than flows, and name records as messages."""

import polars as pl

from flowsieve.common import InputError
from flowsieve.flows.mapping import find_skipped_records, load_formats, read_names
from flowsieve.flows.parsers import Fingerprints, TextParser
from flowsieve.flows.schema import JSON, ReadOptions
from flowsieve.flows.sources.compression import READ_ERRORS, open_content
from flowsieve.flows.sources.inputs import Source

_PROBE_BYTES = 1 << 16
_PROBE_ERRORS: tuple[type[Exception], ...] = (*READ_ERRORS, InputError)


def find_name_log_start(source: Source, options: ReadOptions) -> int | None:
    """Return the earliest time, in epoch microseconds, at the beginning of a name log, or None for any other source.

    A name log is a regular text file that begins with name records and no flows. Only that beginning is read.
    """
    if not source.size_bytes:
        return None
    parser = TextParser(load_formats(options.mapping, options.timezone), Fingerprints())
    try:
        with source.open_file() as file:
            head = open_content(file).read(_PROBE_BYTES)
        chunks = list(parser.parse_bytes(head, has_more=len(head) == _PROBE_BYTES))
    except _PROBE_ERRORS:
        return None  # the reader of the source reports the error
    raw_batches = [raw_batch for chunk in chunks for raw_batch in chunk.raw_batches]
    if not all(find_skipped_records(raw_batch).all() for raw_batch in raw_batches):
        return None
    frames = [frame for frame in map(read_names, raw_batches) if frame is not None]
    return min((int(frame["@time"].to_physical().to_numpy().min()) for frame in frames), default=None)


def encode_name_messages(names: pl.DataFrame) -> pl.Series:
    """Return the JSON column for the rows of `names`, in the format of builtin/names.toml.

    A message has only these values. The rest of a sensor's record, such as a URL or a user name, is not sent.
    """
    members = {
        "_path": pl.lit("names"),
        "ts_us": pl.col("@time").dt.epoch("us"),
        "id.orig_h": pl.col("@src_ip"),
        "id.resp_h": pl.col("@dst_ip"),
        "sensor": pl.col("@sensor"),
        "name_protocol": pl.col("protocol"),
        "name": pl.col("name"),
        "query_type": pl.col("query_type"),
        "is_response": (pl.col("protocol") == "dns") & pl.col("query_type").is_null(),
        # As one string, so that all messages have the same JSON shape.
        "answers": pl.col("answers").list.join(","),
    }
    message = pl.struct([expression.alias(key) for key, expression in members.items()])
    return names.select(message.struct.json_encode().alias(JSON)).to_series()
