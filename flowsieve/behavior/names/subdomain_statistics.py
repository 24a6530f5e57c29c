"""The statistics of a series of lookups that distinguish a tunnel from ordinary use of DNS."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, islice, pairwise
from typing import NamedTuple

import numpy as np

from flowsieve.behavior.names.lookup_table import HASH_RANGE, Series
from flowsieve.behavior.names.payloads import (
    Payload,
    compute_entropy,
    estimate_information,
    extract_payload,
    is_next_in_sequence,
)

_MAX_TEXT_SAMPLE_SIZE = 512
_MIN_HEADER_LENGTH = 12
"""A tunnel's shortest query holds a session and a packet number. A serial number in a host name is shorter."""
_MIN_STEP_COUNT = 30
_MAX_SEQUENCE_STEPS = 100


class NameGroup(NamedTuple):
    """Some of a series' encoded one-time names: their estimated number, and their mean compressed size."""

    name_count: float
    bytes_per_name: float

    @property
    def byte_count(self) -> float:
        return self.name_count * self.bytes_per_name


@dataclass(frozen=True)
class SubdomainStatistics:
    """A one-time name is one that the source queried only a few times, and never connected to by TLS or HTTP.

    Attributes:
        subdomain_count: The distinct names.
        is_estimated: Whether an hour had more names than the table samples, so that `subdomain_count` is not exact.
        repeated_share: The share of them that are not one-time names.
        encoded: The one-time names with a payload.
        opaque: Those of `encoded` that are neither identifiers nor mail policies.
        long: Those of `encoded` with a long payload that is no identifier.
        data_typed: Those of `opaque` that were queried for a record type that can carry data back.
        mean_length: Of the subdomains of `encoded`.
        entropy: Of the payloads, in bits for each character.
        example: One of the longest names.
    """

    subdomain_count: int
    is_estimated: bool
    repeated_share: float
    encoded: NameGroup
    opaque: NameGroup
    long: NameGroup
    data_typed: NameGroup
    mean_length: float
    entropy: float
    example: str


class Rhythm(NamedTuple):
    """The steps from each new encoded name of a series to the next.

    Attributes:
        interval: The median gap, in seconds.
        jitter: The gaps' median deviation from `interval`, as a share of it. It is about 0.7 for random arrivals.
        sequence_share: The share of the steps in which a counter in the name advances by one.
    """

    interval: float
    jitter: float
    sequence_share: float


def measure_subdomains(series: Series, max_repeats: int, min_long_length: int) -> SubdomainStatistics | None:
    """Return the statistics of `series`, or None if it has no encoded one-time name.

    Args:
        series: A series of `DomainWindow.subdomains`.
        max_repeats: The most queries for a one-time name.
        min_long_length: The fewest characters of a long payload.
    """
    samples = series.samples
    name_hashes, name_indices = np.unique(samples["name_hash"], return_inverse=True)

    def sum_by_name(field: str) -> np.ndarray:
        return np.bincount(name_indices, samples[field], len(name_hashes))

    is_looked_up = sum_by_name("is_looked_up") > 0
    is_one_time = is_looked_up & (sum_by_name("is_visited") == 0) & (sum_by_name("queries") <= max_repeats)
    rows = np.flatnonzero(is_one_time)[:_MAX_TEXT_SAMPLE_SIZE]
    subdomains = [_get_subdomain(series, name_hash) for name_hash in name_hashes[rows].tolist()]
    payloads = list(map(extract_payload, subdomains))
    encoded_subdomains = [subdomain for subdomain, payload in zip(subdomains, payloads, strict=True) if payload.text]
    if not encoded_subdomains:
        return None
    sampled_share = (series.max_name_hash + 1) / HASH_RANGE
    names_per_payload = is_one_time.sum() / sampled_share / len(payloads)

    def measure_group(members: Sequence[Payload]) -> NameGroup:
        texts = [payload.text for payload in members]
        return NameGroup(float(len(texts) * names_per_payload), estimate_information(texts))

    opaque = [payload for payload in payloads if payload.text and not payload.is_identifier]
    data_typed = [
        payload
        for payload, has_data_type in zip(payloads, sum_by_name("has_data_type")[rows], strict=True)
        if has_data_type
        and len(payload.text) >= _MIN_HEADER_LENGTH
        and not payload.is_identifier
        and not payload.is_mail_policy
    ]
    return SubdomainStatistics(
        subdomain_count=round(is_looked_up.sum() / sampled_share),
        is_estimated=sampled_share < 1,
        repeated_share=float(1 - is_one_time.sum() / is_looked_up.sum()),
        encoded=measure_group([payload for payload in payloads if payload.text]),
        opaque=measure_group([payload for payload in opaque if not payload.is_mail_policy]),
        long=measure_group([payload for payload in opaque if len(payload.text) >= min_long_length]),
        data_typed=measure_group(data_typed),
        mean_length=float(np.mean(list(map(len, encoded_subdomains)))),
        entropy=compute_entropy("".join(payload.text for payload in payloads).replace(".", "")),
        example=f"{max(encoded_subdomains, key=len)}.{series.domain}",
    )


def measure_rhythm(series: Series) -> Rhythm | None:
    """Return the rhythm of the earliest encoded names in each hour of `series`, or None if there are too few."""
    rows = series.earliest_samples[:_MAX_TEXT_SAMPLE_SIZE]
    subdomains = [_get_subdomain(series, name_hash) for name_hash in rows["name_hash"].tolist()]
    is_encoded = [bool(extract_payload(subdomain).text) for subdomain in subdomains]
    gaps = np.diff(rows["first_time"][is_encoded])  # the long gap after a busy hour barely moves the medians
    if len(gaps) < _MIN_STEP_COUNT:
        return None
    interval = float(np.median(gaps))
    jitter = float(np.median(np.abs(gaps - interval))) / interval if interval else np.inf
    steps = islice(pairwise(compress(subdomains, is_encoded)), _MAX_SEQUENCE_STEPS)
    sequence_share = float(np.mean([is_next_in_sequence(*step) for step in steps]))
    return Rhythm(interval, jitter, sequence_share)


def _get_subdomain(series: Series, name_hash: int) -> str:
    return series.texts[name_hash].removesuffix(f".{series.domain}")
