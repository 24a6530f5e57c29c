"""Detection of values that identify a person or a host, so that they stay out of models and their bundles.

An address has a recognizable syntax, but a bare user or host name is just a word. A text column is therefore a feature
only if its name or all its values are known to describe traffic, or a mapping lists it under `categories`.
"""

import re

import numpy as np
import polars as pl

from flowsieve.flows.mapping import HEX_DIGIT, IDENTIFIER_PATTERN, MISSING_MARKERS, PROTOCOL_NAMES

_CELL_IDENTIFIER_PATTERN = "|".join(
    [
        IDENTIFIER_PATTERN,
        r"\w\\\w|\w\$$",  # DOMAIN\user, and a Windows machine account
        r"\b(?:cn|uid|user|username|host)=|\bs-1-\d+-\d+",
        r"^/|^[a-z]:[\\/]",
        rf"\d{{8}}|\b{HEX_DIGIT}{{12,}}\b",  # an address as a decimal or hexadecimal integer
        r"\b(?:ws|wks|pc|desktop|laptop|workstation|host|srv)[-_]?\d|\b(?:desktop|laptop|workstation)[-_]\w",
        r"(?-i:^(?:[\w-]+\.)+[a-z]{2,}\.?$)",  # a host name under any suffix, or first.last
    ]
)

_TRAFFIC_COLUMN_PATTERN = re.compile(
    r"(.*_)?("
    r"pr|proto|protocol|protoname|transport|service|svc|app|application|state|status|flag|flags|flg|flgs|history"
    r"|dir|direction|method|type|types|etype|qtype|qclass|rcode|opcode|kind|class|category|mode|version|cipher"
    r"|curve|alg|algorithm|encoding|encryption|weird|reason|cause|action|result|severity|priority|tos|dscp|[sd]dsb"
    r"|zone|interface|iface|mpls|eng|[ds]?port|(status|info|response|result|reason|error|icmp)_(msg|code)"
    r")(_(name|ts|tc|toserver|toclient|src|dst|in|out|fwd|bwd))?(_?\d+)?"
)
_TRAFFIC_WORDS = """
    ip ipv4 ipv6 arp quic http https http2 dns mdns llmnr ntp dhcp ssh ssl tls dtls ftp tftp sftp data smtp pop3
    imap snmp smb netbios rdp vnc telnet ldap krb kerberos radius sip rtp rtsp irc mqtt coap modbus dnp3 syslog ssdp
    nfs rpc mysql vpn web mail get post put head delete patch options connect syn ack fin rst psh urg sf rej oth
    rsto rstr s0 s1 s2 s3 sh rstos0 rstrh shr con int req acc clo eco urn open closed close reset new established
    timeout unanswered failed success ok error allow allowed accept deny denied drop block blocked reject in out
    inbound outbound ingress egress internal external local remote lan wan dmz public private client server unicast
    multicast broadcast low medium high small large short long yes no true false on off other unknown none flow conn
    zeek suricata argus netflow
"""
_TRAFFIC_TERMS = frozenset([*PROTOCOL_NAMES.values(), *_TRAFFIC_WORDS.split()])
_SHORT_CODE_PATTERN = re.compile(r"[a-z]|\W*(\d\W*){0,3}")
"""One letter, or punctuation with up to three digits."""

_MEASUREMENT_COLUMN_PATTERN = re.compile(
    r"(^|_)([sd]|src|dst|tot|total|[io])?("
    r"bytes?|byts?|octets|bits|packets|pkts?|count|cnt|size|len|length|volume|dur|duration|time|iat|idle|active|age"
    r"|rtt|latency|jit|jitter|load|rate|[bp]ps|throughput|win|window|seq|ack|tcpb|tcpbase|ms|us|ns|variance|std"
    r")($|_|\d)"
)
_MIN_ADDRESS = 1 << 24
"""1.0.0.0 as an integer."""
_MIN_RESERVED_ADDRESS = 240 << 24
_PRIVATE_NETWORKS = ((10 << 24, 24), (0xAC10 << 16, 20), (0xC0A8 << 16, 16))
"""The first address and the host bit count of 10.0.0.0/8, 172.16.0.0/12 and 192.168.0.0/16."""
_MIN_MAJORITY_SHARE = 0.9
"""The share of a column's distinct values that must look like addresses."""
_MIN_RESERVED_SHARE = 0.02
"""The share of uniform 32-bit values that must lie in the reserved range. The expected share is a sixteenth."""
_MAX_PREFIX_SHARE = 0.01
"""The share of uniform 32-bit values that may have one /16 prefix."""


def find_identifiers(column: pl.Series) -> pl.Series:
    """Return a mask of the cells of a text column that contain a recognizable identifier."""
    return column.str.contains(_CELL_IDENTIFIER_PATTERN).fill_null(False)


def remove_identifiers(column: pl.Series) -> pl.Series:
    """Return a text column with null in each cell that contains a recognizable identifier."""
    unique_values = column.unique()
    identifiers = unique_values.filter(find_identifiers(unique_values))
    return column.set(column.is_in(identifiers.implode()).fill_null(False), None) if len(identifiers) else column


def is_traffic_category(name: str, unique_values: pl.Series) -> bool:
    """Return whether a text column's name, or every word of every value, is known to describe traffic."""
    if _TRAFFIC_COLUMN_PATTERN.fullmatch(name):
        return True
    texts = {text.lower() for text in unique_values} - MISSING_MARKERS
    words = {word for text in texts if not _SHORT_CODE_PATTERN.fullmatch(text) for word in re.findall(r"[^\W_]+", text)}
    return words <= _TRAFFIC_TERMS


def is_measurement_name(name: str) -> bool:
    """Return whether the column `name` is named after a count, a size, a time span or a rate."""
    return bool(_MEASUREMENT_COLUMN_PATTERN.search(name))


def is_integer_identifier(name: str, numbers: np.ndarray) -> bool:
    """Return whether `numbers` look like IP or MAC addresses, or other identifiers, stored as integers.

    Counters have small values among their large ones, and TCP sequence numbers are uniform over 32 bits. A column whose
    name says that it is a measurement counts only if its values are mostly private IPv4 addresses.
    """
    unique_values = np.unique(numbers[(numbers != 0) & (numbers != -1)])  # both stand for a missing address
    if not len(unique_values) or (unique_values % 1 != 0).any():
        return False
    large_values = unique_values[np.abs(unique_values) >= _MIN_ADDRESS]
    if len(large_values) < _MIN_MAJORITY_SHARE * len(unique_values):
        return False
    is_measurement = is_measurement_name(name)
    if np.abs(large_values).max() >= 1 << 32:
        return not is_measurement
    addresses = large_values.astype(np.int64) % (1 << 32)  # a signed 32-bit column has negative addresses
    if is_measurement:
        private_count = sum(
            (addresses >> host_bits == network >> host_bits).sum() for network, host_bits in _PRIVATE_NETWORKS
        )
        return bool(private_count > _MIN_MAJORITY_SHARE * len(addresses))
    return not _is_uniform(addresses)


def _is_uniform(addresses: np.ndarray) -> bool:
    """Return whether distinct 32-bit values reach the reserved range, and share no /16 prefix in either byte order."""
    if (addresses >= _MIN_RESERVED_ADDRESS).mean() < _MIN_RESERVED_SHARE:
        return False
    largest_prefix_count = max(np.bincount(half).max() for half in (addresses >> 16, addresses & 0xFFFF))
    return bool(largest_prefix_count <= max(2, _MAX_PREFIX_SHARE * len(addresses)))
