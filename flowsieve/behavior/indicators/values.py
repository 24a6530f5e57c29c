"""Interpreting the text of an indicator: an address, a range, a domain or a URL, possibly defanged."""

import polars as pl

from flowsieve.alerts import parse_address
from flowsieve.common import DOMAIN_PATTERN, MAX_DOMAIN_LENGTH, MISTYPED_ADDRESS_PATTERN, parse_domain

ADDRESS_BYTES = 16

_MAX_VALUE_LENGTH = 300
_MAX_ROUNDED_HOST_BITS = 8
_DEFANGED_FORMS = {
    **dict.fromkeys(("[.]", "(.)", "{.}", "[dot]", "(dot)", "\\."), "."),
    "[:]": ":",
    "[://]": "://",
    "[/]": "/",
}
_SCHEME_PATTERN = r"^[a-z][a-z0-9+]*://(?:[^/?@]*@)?"
_RANGE_PATTERN = r"^(?:[\d.]+|[\da-f.]*:[\da-f.]*:[\da-f:.]*)(?:/[\d.]+|-[\da-f:.]+)?$"
_NUMBERS_PATTERN = r"^[\d.]*$|:"
_IGNORED_PATTERN = r"^(?:[\da-f]{32,128}|[^/@]+@[^/@]+\.[a-z]+|local|localhost(?:\.localdomain)?|as\d+|cve-[\d-]+)$"
"""Digests, e-mail addresses, the fixed names of a hosts file, and the like: valid in a feed, and not in a flow."""


def parse_values(table: pl.DataFrame) -> pl.DataFrame:
    """Return `table` with the meaning of each value in its `text` column.

    The added columns are `kind` (`network`, `domain`, `ignored` or `invalid`), `is_url` and `has_path`; for a domain,
    `domain`; and for a network, the packed `first_address` and `last_address`, and `host_bits`.
    """
    value = pl.col("value")
    host = pl.col("host")
    is_range = value.str.contains(_RANGE_PATTERN)
    location = pl.col("location")
    table = (
        table.with_columns(pl.col("text").str.slice(0, _MAX_VALUE_LENGTH))
        .with_columns(value=pl.col("text").str.to_lowercase().str.replace_many(_DEFANGED_FORMS))
        .with_columns(location=value.str.replace(_SCHEME_PATTERN, ""), is_range=is_range)
        .with_columns(
            host=pl.when("is_range").then(value).otherwise(location.str.extract(r"^\[?([^\]/?^]*)")),
            has_path=~pl.col("is_range") & location.str.contains(r"[/?]."),
            has_port=~pl.col("is_range") & ~location.str.starts_with("["),
        )
        .with_columns(
            host=pl.when("has_port").then(host.str.replace(r":\d{1,5}$", "")).otherwise(host),
            is_url=pl.col("has_path") | (location != value),
        )
        .with_columns(is_network=pl.col("is_range") | host.str.contains(_NUMBERS_PATTERN))
    )
    table = table.with_columns(
        _parse_domains(table["host"]),
        *_parse_networks(table.select(pl.when("is_network").then(host.str.replace_all(r"(^|[.-])0+(\d)", "$1$2")))),
    )
    kind = (
        pl.when(pl.col("host_bits").is_not_null())
        .then(pl.lit("network"))
        .when(value.str.contains(_IGNORED_PATTERN))
        .then(pl.lit("ignored"))
        .when(pl.col("domain").is_not_null())
        .then(pl.lit("domain"))
        .otherwise(pl.lit("invalid"))
    )
    return table.with_columns(kind=kind).drop("value", "location", "host", "is_range", "has_port", "is_network")


def _parse_domains(hosts: pl.Series) -> pl.Series:
    """Return `parse_domain` of each of `hosts`. It is called only for those that are not already in canonical form."""
    is_canonical = (
        hosts.str.contains(f"^{DOMAIN_PATTERN}$")
        & hosts.str.contains(".", literal=True)
        & (hosts.str.len_bytes() <= MAX_DOMAIN_LENGTH)
        & ~hosts.str.contains(f"^{MISTYPED_ADDRESS_PATTERN}$")
    )
    rows = (~is_canonical & hosts.str.contains(r"\p{L}")).arg_true()
    domains = hosts.set(~is_canonical, None).alias("domain")
    return domains.scatter(rows, pl.Series(list(map(parse_domain, hosts.gather(rows))), dtype=pl.String))


def _parse_networks(texts: pl.DataFrame) -> list[pl.Series]:
    first_addresses: list[bytes | None] = [None] * texts.height
    last_addresses = first_addresses.copy()
    host_bits: list[int | None] = [None] * texts.height
    for row, text in enumerate(texts.to_series().to_list()):
        if text:
            first, last = _parse_range(text)
            if 0 <= first <= last:
                first_addresses[row] = first.to_bytes(ADDRESS_BYTES)
                last_addresses[row] = last.to_bytes(ADDRESS_BYTES)
                host_bits[row] = (last - first).bit_length()
    return [
        pl.Series("first_address", first_addresses, pl.Binary),
        pl.Series("last_address", last_addresses, pl.Binary),
        pl.Series("host_bits", host_bits, pl.UInt8),
    ]


def _parse_range(text: str) -> tuple[int, int]:
    """Return the first and the last address of `text`, or a pair that is negative or descending if it is invalid."""
    if "-" in text:
        first_text, _, last_text = text.partition("-")
        return parse_address(first_text), parse_address(last_text)
    address_text, _, prefix_text = text.partition("/")
    address = parse_address(address_text)
    if not prefix_text or address < 0:
        return address, address
    host_bits = _count_host_bits(prefix_text, 128 if ":" in address_text else 32)
    if host_bits < 0:
        return address, -1
    host_mask = (1 << host_bits) - 1
    if address & host_mask and host_bits > _MAX_ROUNDED_HOST_BITS:
        return address, address  # in a feed, `192.0.2.7/12` is more likely a URL than a million addresses
    return address & ~host_mask, address | host_mask


def _count_host_bits(prefix_text: str, address_bits: int) -> int:
    """Return the host bits of a prefix length or an IPv4 netmask, or a negative number if it is invalid."""
    if prefix_text.isascii() and prefix_text.isdigit():
        return address_bits - int(prefix_text)
    netmask = parse_address(prefix_text)
    host_mask = ~netmask & 0xFFFFFFFF
    return host_mask.bit_length() if netmask >= 0 and host_mask & (host_mask + 1) == 0 else -1
