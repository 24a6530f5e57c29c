"""Parses TCP flags, which sensors write as decimal or hexadecimal numbers or as letters."""

import re

from flowsieve.flows.expressions import Category, Number
from flowsieve.flows.mapping.formats import FlowFormat
from flowsieve.flows.mapping.values import normalize_category

TCP_FIN = 0x01
TCP_SYN = 0x02
TCP_RST = 0x04
TCP_ACK = 0x10
_MAX_FLAGS = 0xFFFF
_FLAG_LETTERS = "FSRPAU"
"""In bit order."""


def parse_tcp_flags(flags: Category, flow_format: FlowFormat) -> Number:
    """Return bit masks from numbers or from letters such as `...AP.SF`. Null becomes 0.

    `flow_format` says whether a number without the prefix `0x` is hexadecimal.
    """
    return flags.map_values(Number, _parse_mask, flow_format.has_hex_flags).fill_null(0)


def _parse_mask(text: str, is_hexadecimal: bool) -> int:
    text = normalize_category(text).upper()
    if re.fullmatch("(0X)?[0-9A-F]{1,4}" if is_hexadecimal else "0X[0-9A-F]{1,4}", text):
        return int(text, 16)
    try:
        number = float(text)
    except ValueError:
        return sum(1 << bit for bit, letter in enumerate(_FLAG_LETTERS) if letter in text)
    return int(number) if 0 <= number <= _MAX_FLAGS else 0
