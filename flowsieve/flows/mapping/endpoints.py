"""A flow's real endpoints: its destination behind NAT, and the type and code of an ICMP message in place of ports."""

import re
from collections.abc import Mapping
from dataclasses import replace

from flowsieve.flows.expressions import FALSE, NULL, Number, coalesce, select_first, where
from flowsieve.flows.mapping.column_mapper import ColumnMapper
from flowsieve.flows.mapping.fields import Fields

DESTINATION_FIELDS = ("nat_dst_ip", "nat_dst_port", "icmp_type", "icmp_code")
"""What `resolve_endpoints` reads besides the addresses, the ports and `proto`."""

ICMP_REPLY_TYPES: Mapping[str, dict[int, int]] = {
    "icmp": {8: 0, 13: 14, 15: 16, 10: 9, 17: 18},
    "ipv6-icmp": {128: 129, 130: 131, 133: 134, 135: 136, 139: 140, 144: 145},
}
"""By protocol, the message type that answers each type of request."""

_BYTE_VALUES = 256
_DOTTED_PATTERN = re.compile(r"([0-9]{1,3})\.([0-9]{1,3})")


def resolve_endpoints(mapper: ColumnMapper, fields: Fields) -> Fields:
    """Return `fields` with the real `dst_ip`, `src_port` and `dst_port`.

    The destination is the translated one. With the source from before translation, that names the two real hosts in
    either direction. For ICMP, `src_port` is the type and `dst_port` the code, even if the source has no such port.
    """
    numbers, texts = dict(fields.numbers), dict(fields.texts)
    if "dst_ip" in fields and "nat_dst_ip" in fields:
        texts["dst_ip"] = texts["nat_dst_ip"].fill_null(texts["dst_ip"])
    if "dst_port" in fields and "nat_dst_port" in fields:
        numbers["dst_port"] = numbers["nat_dst_port"].fill_null(numbers["dst_port"])
    has_encoded_ports = mapper.format.icmp_port_encoding and ("src_port" in fields or "dst_port" in fields)
    if "proto" in fields and (has_encoded_ports or "icmp_type" in fields):
        is_icmp = fields.categories["proto"].is_in(*ICMP_REPLY_TYPES)
        for name, values in zip(("src_port", "dst_port"), _read_icmp_messages(mapper, fields, is_icmp), strict=True):
            valid_values = values.keep_where((values >= 0) & (values < _BYTE_VALUES))
            numbers[name] = where(is_icmp, valid_values, numbers.get(name, NULL))
    return replace(fields, numbers=numbers, texts=texts)


def _read_icmp_messages(mapper: ColumnMapper, fields: Fields, is_icmp: Number) -> tuple[Number, Number]:
    """Return the types and the codes of the records under `is_icmp`, with null where they are unknown."""
    src_ports, dst_ports, stated_types, stated_codes = map(
        fields.get_numbers, ("src_port", "dst_port", "icmp_type", "icmp_code")
    )
    is_ipv6 = fields.categories["proto"].is_in("ipv6-icmp")
    has_stated_type = stated_types.is_not_null() if "icmp_type" in fields else FALSE
    encoding = mapper.format.icmp_port_encoding
    if encoding == "argus":  # the destination port of ICMP for IPv4 is an identifier
        types, codes = src_ports % _BYTE_VALUES, where(is_ipv6, dst_ports, src_ports // _BYTE_VALUES)
    elif encoding == "netflow":
        types, codes = _decode_netflow_ports(src_ports, dst_ports, *_read_dotted_ports(mapper, is_icmp))
        # A collector prints the type 0 if the exporter sent none, as in version 5.
        has_stated_type &= (stated_types > 0) | ~(dst_ports >= _BYTE_VALUES)
    else:
        types, codes = src_ports, dst_ports
    types = where(has_stated_type, stated_types, types)
    codes = where(has_stated_type, stated_codes.fill_null(0), codes)
    is_unknown = is_ipv6 & types.equals(0)  # ICMPv6 has no such type
    return types.drop_where(is_unknown), codes.drop_where(is_unknown)


def _decode_netflow_ports(
    src_ports: Number, dst_ports: Number, dotted_types: Number, dotted_codes: Number
) -> tuple[Number, Number]:
    """Return the types and the codes.

    They are the dotted ones; else from `256 * type + code` in the destination port; else from the two ports, if the
    source port is too small to be an echo identifier.
    """
    has_source_type = (src_ports > 0) & (src_ports < _BYTE_VALUES) & (dst_ports < _BYTE_VALUES)
    # A frame of floats spells every port with a point, so `0.0` and `2048.0` are not taken as dotted.
    is_dotted = (dotted_types > 0) & (dotted_types < _BYTE_VALUES)
    return (
        select_first([(is_dotted, dotted_types), (has_source_type, src_ports)], dst_ports // _BYTE_VALUES),
        select_first([(is_dotted, dotted_codes), (has_source_type, dst_ports)], dst_ports % _BYTE_VALUES),
    )


def _read_dotted_ports(mapper: ColumnMapper, is_icmp: Number) -> tuple[Number, Number]:
    """Return the types and the codes from destination ports such as `3.10`, and null for other ports."""
    names = sorted(mapper.format.get_field_columns("dst_port").intersection(mapper.column_names))
    columns = [mapper.read_text(name).keep_where(is_icmp) for name in names]
    types, codes = (
        coalesce(Number, [column.map_values(Number, _parse_dotted_port, group) for column in columns])
        for group in (1, 2)
    )
    return types, codes


def _parse_dotted_port(text: str, group: int) -> int | None:
    match = _DOTTED_PATTERN.fullmatch(text)
    return int(match[group]) if match else None
