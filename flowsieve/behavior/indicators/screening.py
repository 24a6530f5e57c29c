"""Recognizing the entries that would match ordinary traffic, such as the bogons that firewall lists include."""

import numpy as np
import polars as pl

from flowsieve.alerts import parse_network
from flowsieve.behavior.indicators.values import ADDRESS_BYTES
from flowsieve.behavior.names import load_suffix_list

_SPECIAL_NETWORKS = (
    *("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "192.0.0.0/24", "224.0.0.0/3"),
    *("::/127", "fe80::/10", "ff00::/8"),
)
"""These identify no remote host, so no entry may overlap them."""
_MAX_HOST_BITS_BY_NETWORK = {
    **dict.fromkeys(("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "198.18.0.0/15"), 15),
    "fc00::/7": 79,
    "0.0.0.0/0": 24,
    "::/0": 112,
    **dict.fromkeys(_SPECIAL_NETWORKS, -1),
}
"""The size limit of an entry that overlaps each network. A small private range is deliberate; a /16 is a bogon."""


def read_addresses(column: pl.Series) -> np.ndarray:
    """Return a binary column of packed addresses as an array of byte strings."""
    return np.fromiter(column, f"S{ADDRESS_BYTES}", len(column))


def match_broad_networks(networks: pl.DataFrame) -> pl.Series:
    """Return a mask of the `networks`, which are rows of `parse_values`, that are too broad or not routable."""
    conditions = []
    for network, max_host_bits in _MAX_HOST_BITS_BY_NETWORK.items():
        start, stop = parse_network(network)
        conditions.append(
            (pl.col("host_bits").cast(pl.Int16) > max_host_bits)
            & (pl.col("first_address") <= (stop - 1).to_bytes(ADDRESS_BYTES))
            & (pl.col("last_address") >= start.to_bytes(ADDRESS_BYTES))
        )
    return networks.select(pl.any_horizontal(conditions)).to_series()


def match_public_suffixes(domains: pl.DataFrame) -> pl.Series:
    """Return a mask of the `domains`, which are rows of `parse_values`, under which anyone can register a name.

    A provider's suffix, such as that of a dynamic DNS service, may be listed with an explicit `*.` in front.
    """
    suffix_list = load_suffix_list(only_icann=False)
    is_suffix = pl.Series(list(map(suffix_list.is_public, domains["domain"])), dtype=pl.Boolean)
    rows = is_suffix.arg_true()
    is_refused = [_is_refused_suffix(domain, text) for domain, text in domains[rows].select("domain", "text").rows()]
    return is_suffix.scatter(rows, pl.Series(is_refused, dtype=pl.Boolean))


def _is_refused_suffix(domain: str, text: str) -> bool:
    if load_suffix_list(only_icann=True).is_public(domain):
        return True
    # A wildcard rule, such as the one for a cloud's virtual machines, makes a suffix of every single host.
    is_from_wildcard_rule = load_suffix_list(only_icann=False).is_public(f"_.{domain.partition('.')[2]}")
    return not (is_from_wildcard_rule or text.startswith("*"))
