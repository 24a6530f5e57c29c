"""Converting ended flows to a table with the columns of nfstream's statistical analysis, and ICMP's type and code."""

import numpy as np
import polars as pl

from flowsieve.flows.sources.capture.engine import Engine, get_flow_dtype, take_flow_structs
from flowsieve.flows.sources.capture.packets import NO_ICMP_MESSAGE

_ENDPOINT_FIELDS = {"ip": "ip_str", "mac": "mac_str", "oui": "oui", "port": "port"}
_FIELDS_BY_COLUMN = {
    **{f"{side}_{column}": f"{side}_{field}" for side in ("src", "dst") for column, field in _ENDPOINT_FIELDS.items()},
    **{name: name for name in ("protocol", "ip_version", "vlan_id")},
}
_DIRECTIONS = ("bidirectional", "src2dst", "dst2src")
_OPPOSITE_PREFIXES = {"src": "dst", "dst": "src", "src2dst": "dst2src", "dst2src": "src2dst"}


def export_flows(engine: Engine, ended_flows: np.ndarray, first_id: int) -> pl.DataFrame:
    """Return a row for each FLOW_DTYPE record of `ended_flows`, numbered from `first_id`, and free their structs."""
    dtype = get_flow_dtype()
    rows = np.empty((len(ended_flows), dtype.itemsize), np.uint8)
    take_flow_structs(engine, ended_flows["struct_address"].copy(), rows)
    structs = rows.view(dtype)[:, 0]
    _add_excess_bytes(structs, ended_flows)
    _convert_deviations(structs)
    _swap_directions(structs, np.flatnonzero(ended_flows["is_reversed"]))

    columns = {"id": np.arange(first_id, first_id + len(structs)), "expiration_id": ended_flows["has_active_timeout"]}
    columns |= {column: structs[field] for column, field in _FIELDS_BY_COLUMN.items()}
    columns |= {name: structs[name] for name in dtype.names or () if name.startswith(_DIRECTIONS)}
    icmp_messages = pl.Series(ended_flows["icmp_message"].astype(np.int64)).replace(NO_ICMP_MESSAGE, None)
    icmp_columns = [(icmp_messages // 256).alias("icmp_type"), (icmp_messages % 256).alias("icmp_code")]
    return pl.DataFrame([*(_convert_to_series(name, values) for name, values in columns.items()), *icmp_columns])


def _add_excess_bytes(structs: np.ndarray, ended_flows: np.ndarray) -> None:
    src_excess = ended_flows["src_excess_bytes"]
    dst_excess = ended_flows["dst_excess_bytes"]
    for direction, excess_bytes in zip(_DIRECTIONS, (src_excess + dst_excess, src_excess, dst_excess), strict=True):
        if excess_bytes.any():
            structs[f"{direction}_bytes"] += excess_bytes.astype(np.uint64)
            structs[f"{direction}_mean_ps"] += excess_bytes / np.maximum(structs[f"{direction}_packets"], 1)


def _convert_deviations(structs: np.ndarray) -> None:
    """Replace the engine's sums of squared deviations with sample standard deviations."""
    for direction in _DIRECTIONS:
        packet_counts = structs[f"{direction}_packets"].astype(np.int64)
        for quantity, sample_counts in (("ps", packet_counts), ("piat_ms", packet_counts - 1)):
            name = f"{direction}_stddev_{quantity}"
            structs[name] = np.sqrt(structs[name] / np.maximum(sample_counts - 1, 1))


def _swap_directions(structs: np.ndarray, rows: np.ndarray) -> None:
    if not len(rows):
        return
    originals = structs[rows]
    for name in structs.dtype.names or ():
        prefix, _, suffix = name.partition("_")
        if prefix in _OPPOSITE_PREFIXES:
            structs[name][rows] = originals[f"{_OPPOSITE_PREFIXES[prefix]}_{suffix}"]


def _convert_to_series(name: str, values: np.ndarray) -> pl.Series:
    if values.dtype.kind == "S":
        return pl.Series(name, values.tolist(), pl.Binary).cast(pl.String)
    return pl.Series(name, values.astype(np.float64 if values.dtype.kind == "f" else np.int64))
