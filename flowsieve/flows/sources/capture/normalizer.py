"""Turning blocks of frames into the innermost IP packets, with a count of the other frames by cause."""

from typing import Any, NamedTuple

import numpy as np

from flowsieve.common import jit_compile, jit_inline
from flowsieve.flows.schema import Networks, Repair
from flowsieve.flows.sources.capture.fragments import (
    FragmentTracker,
    PacketOutput,
    add_fragment,
    append_packet,
    create_tracker,
    expire_datagrams,
)
from flowsieve.flows.sources.capture.frames import FrameBlock
from flowsieve.flows.sources.capture.ip_layer import decode_ip_packet
from flowsieve.flows.sources.capture.link_layer import MAX_TRAILER_BYTES, find_first_header, find_ip_header
from flowsieve.flows.sources.capture.packets import (
    ARP,
    CAUSE_DESCRIPTIONS,
    DECODED,
    END_OF_TIME,
    LINK_CONTROL,
    LLDP,
    PACKET_DTYPE,
    STP,
    UNSUPPORTED_LINK_TYPE,
)
from flowsieve.flows.sources.capture.tunnel_endpoints import (
    are_endpoints_allowed,
    count_tunnel_packet,
    create_tunnel_counts,
    encode_networks,
    take_tunnel_repairs,
)
from flowsieve.flows.sources.capture.tunnels import find_tunnel

MAX_TUNNEL_DEPTH = 4
_MAX_CONTROL_FRAME_BYTES = 600
"""A tunnel's ARP, LLDP, STP or link control frame that is larger could hide data, so it counts in the outer flow."""
_LINK_TYPE_COUNT = 1 << 16
_MAX_LISTED_LINK_TYPES = 8
_OPAQUE_TUNNEL_DESCRIPTION = (
    "tunnel packets counted in the outer flow: the content is not one IP packet, is cut off by the snap length, "
    f"or is more than {MAX_TUNNEL_DEPTH} tunnels deep"
)


class _Decapsulator(NamedTuple):
    layers: np.ndarray
    """The packets of the current frame, from the outermost."""
    allowed_networks: np.ndarray
    tunnel_counts: np.ndarray
    opaque_count: np.ndarray
    """One element: the number of packets with a tunnel header that were not decapsulated."""


class PacketNormalizer:
    """Decodes frames. It keeps the state of fragmented datagrams between blocks.

    Args:
        fragment_timeout: The seconds for which a datagram waits for its next fragment.
        tunnel_endpoints: A tunnel is decapsulated if both of its addresses are in these networks. None allows all.
    """

    def __init__(self, fragment_timeout: float, tunnel_endpoints: Networks | None) -> None:
        self._tracker = create_tracker(round(fragment_timeout * 1e6))
        self._decapsulator = _Decapsulator(
            np.zeros(MAX_TUNNEL_DEPTH + 1, PACKET_DTYPE),
            encode_networks(tunnel_endpoints),
            create_tunnel_counts(),
            np.zeros(1, np.int64),
        )
        self._outcome_counts = np.zeros(len(CAUSE_DESCRIPTIONS) + 1, np.int64)
        self._reported_counts = self._outcome_counts.copy()
        self._is_unsupported_link_type = np.zeros(_LINK_TYPE_COUNT, np.bool_)

    @property
    def undecoded_count(self) -> int:
        """The number of frames so far that gave no packet."""
        return int(self._outcome_counts[DECODED + 1 :].sum())

    def normalize_block(self, block: FrameBlock) -> np.ndarray:
        """Return the packets of `block`, and the earlier fragments that it resolves, with PACKET_DTYPE."""
        output = self._create_output(len(block.frames))
        _normalize_frames(
            block.data, block.frames, self._decapsulator, self._tracker, output, self._is_unsupported_link_type
        )
        return output.packets[: self._outcome_counts[DECODED]]

    def expire_fragments(self, now_us: int = END_OF_TIME) -> np.ndarray:
        """Return the held fragments that time out by `now_us` and have known ports. The others are counted."""
        output = self._create_output(0)
        expire_datagrams(self._tracker, now_us, output)
        return output.packets[: self._outcome_counts[DECODED]]

    def take_repairs(self) -> list[Repair]:
        """Return the counts since the previous call: of undecoded frames by cause, and of packets by tunnel."""
        new_counts = self._outcome_counts - self._reported_counts
        self._reported_counts = self._outcome_counts.copy()
        repairs = []
        for cause in filter(new_counts.item, CAUSE_DESCRIPTIONS):
            detail = self._format_unsupported_link_types() if cause == UNSUPPORTED_LINK_TYPE else ""
            repairs.append(describe_undecoded(cause, new_counts.item(cause), detail))
        repairs += take_tunnel_repairs(self._decapsulator.tunnel_counts)
        if opaque_count := self._decapsulator.opaque_count.item():
            repairs.append(Repair(_OPAQUE_TUNNEL_DESCRIPTION, opaque_count))
            self._decapsulator.opaque_count[0] = 0
        return repairs

    def _format_unsupported_link_types(self) -> str:
        return ", ".join(map(str, np.flatnonzero(self._is_unsupported_link_type)[:_MAX_LISTED_LINK_TYPES]))

    def _create_output(self, frame_count: int) -> PacketOutput:
        self._outcome_counts[DECODED] = 0
        capacity = frame_count + int(self._tracker.header["held_count"][0])
        return PacketOutput(np.empty(capacity, PACKET_DTYPE), self._outcome_counts)


def describe_undecoded(cause: int, frame_count: int, detail: str = "") -> Repair:
    """Return the repair that reports `frame_count` frames with a `cause` of CAUSE_DESCRIPTIONS."""
    return Repair(f"packets not decoded: {CAUSE_DESCRIPTIONS[cause]} {detail}".rstrip(), frame_count)


@jit_compile
def _normalize_frames(
    data: np.ndarray,
    frames: np.ndarray,
    decapsulator: _Decapsulator,
    tracker: FragmentTracker,
    output: PacketOutput,
    is_unsupported_link_type: np.ndarray,
) -> None:
    """Decode `frames` into `output`, and mark the link types that it cannot decode in `is_unsupported_link_type`."""
    layers = decapsulator.layers
    for record in frames:
        if tracker.table.header[0].size:
            expire_datagrams(tracker, record.timestamp_us, output)
        outcome, depth = _decode_frame(
            data[record.offset : record.offset + record.captured_length], record, decapsulator
        )

        is_decoded = outcome == DECODED
        for level in range(depth + is_decoded):
            packet = layers[level]
            if packet.fragment_start:
                has_inner_packet = is_decoded and level < depth
                end = layers[level + 1].payload_end + MAX_TRAILER_BYTES if has_inner_packet else 0
                add_fragment(tracker, packet, end - packet.fragment_start, output)
        if not is_decoded:
            output.outcome_counts[outcome] += 1
        elif not layers[depth].fragment_offset:
            append_packet(output, layers[depth])
        if outcome == UNSUPPORTED_LINK_TYPE:
            is_unsupported_link_type[record.link_type % _LINK_TYPE_COUNT] = True


@jit_inline
def _decode_frame(frame: np.ndarray, record: Any, decapsulator: _Decapsulator) -> tuple[int, int]:
    """Fill `decapsulator.layers`. Return the outcome, and the number of tunnels around the layer that it is for."""
    layers = decapsulator.layers
    packet = layers[0]
    packet.timestamp_us = record.timestamp_us
    packet.frame_end = max(record.original_length, len(frame))
    packet.src_mac = packet.dst_mac = packet.vlan_id = packet.overlay_id = 0
    header_type, offset = find_first_header(frame, record.link_type)
    depth = kind = 0
    while True:
        outcome, ip_offset = find_ip_header(frame, header_type, offset, packet)
        if outcome == DECODED:
            outcome = decode_ip_packet(frame, ip_offset, packet)
        if depth:
            if not _is_tunnel_content_valid(outcome, offset, packet):
                decapsulator.opaque_count[0] += 1
                return DECODED, depth - 1
            count_tunnel_packet(decapsulator.tunnel_counts, kind, layers[depth - 1])
        if outcome != DECODED or packet.fragment_offset:
            return outcome, depth

        frame = frame[: packet.payload_end]
        kind, header_type, offset, network_id = find_tunnel(frame, packet)
        if not kind or not are_endpoints_allowed(decapsulator.allowed_networks, packet):
            return DECODED, depth
        if depth == MAX_TUNNEL_DEPTH:
            decapsulator.opaque_count[0] += 1
            return DECODED, depth
        depth += 1
        layers[depth] = packet  # for the timestamp, and the MAC addresses unless the tunnel carries its own
        packet = layers[depth]
        packet.frame_end = packet.payload_end
        packet.vlan_id = 0
        packet.overlay_id = network_id + 1


@jit_inline
def _is_tunnel_content_valid(outcome: int, content_offset: int, inner_packet: Any) -> bool:
    """Return whether the tunnel's content is fully accounted for, so that the outer packet need not be counted."""
    if outcome == DECODED:
        return inner_packet.frame_end - inner_packet.payload_end <= MAX_TRAILER_BYTES
    is_control_frame = outcome in (ARP, LLDP, STP, LINK_CONTROL)
    return is_control_frame and inner_packet.frame_end - content_offset <= _MAX_CONTROL_FRAME_BYTES
