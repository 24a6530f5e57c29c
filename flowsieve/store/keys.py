"""Fixed-size keys for values that come from traffic, and so can be too long for an index or contain any character."""

import json
from hashlib import blake2b

from flowsieve.alerts import INVALID_ADDRESS, parse_address, parse_network
from flowsieve.ranking import canonicalize_host
from flowsieve.records import FLOOD_CATEGORY, Incident

_ADDRESS_TAG = b"\0"
_TEXT_TAG = b"\1"
_ADDRESS_BYTES = 16


def compute_group_key(*values: str | bool | None) -> int:
    """Return a signed 64-bit hash of `values`. It is part of the stored format."""
    return int.from_bytes(blake2b(json.dumps(values).encode(), digest_size=8).digest(), signed=True)


def compute_record_key(record_id: str) -> bytes:
    """Return a 128-bit hash of the id of an alert. It is part of the stored format."""
    return blake2b(record_id.encode(errors="surrogatepass"), digest_size=16).digest()


def compute_behavior_key(incident: Incident) -> int:
    """Return the key that `incident` shares with the others of its sensor, host and category."""
    return compute_group_key(incident.sensor, incident.replay, get_incident_host(incident), incident.category)


def get_incident_host(incident: Incident) -> str | None:
    """Return the address by which `incident` is grouped: its source, or the target of a flood."""
    is_flood = incident.evidence is not None and incident.category == FLOOD_CATEGORY
    address = incident.dst_ip if is_flood else incident.src_ip
    return canonicalize_host(address) if address and not incident.many_sources else None


def list_incident_addresses(incident: Incident) -> list[str]:
    """Return every address that `incident` lists, in any role."""
    addresses = [incident.src_ip, incident.dst_ip, *(entry.get("peer") for entry in incident.evidence or ())]
    addresses += [entry.ip for entry in (*incident.top_targets, *(incident.top_sources or ()))]
    return [address for address in addresses if address]


def list_incident_names(incident: Incident) -> list[str]:
    """Return the distinct domain names of the targets and the findings of `incident`."""
    names = [name for target in incident.top_targets for name in target.names]
    names += [name for entry in incident.evidence or () for name in entry.get("names", ())]
    return list(dict.fromkeys(names))


def encode_address(address: str) -> bytes:
    """Return a key that sorts in the order of addresses. Other text, such as a pseudonym, matches only itself."""
    number = parse_address(address)
    return _TEXT_TAG + compute_record_key(address) if number == INVALID_ADDRESS else _encode_number(number)


def encode_address_range(text: str) -> tuple[bytes, bytes]:
    """Return the first and the last key of the address or CIDR range `text`."""
    try:
        start, stop = parse_network(text)
    except ValueError:
        return encode_address(text), encode_address(text)
    return _encode_number(start), _encode_number(stop - 1)


def _encode_number(number: int) -> bytes:
    return _ADDRESS_TAG + number.to_bytes(_ADDRESS_BYTES)
