"""Splitting a stream of pcap or pcapng bytes into blocks of frames."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from flowsieve.common import InputError, jit_compile, jit_inline
from flowsieve.flows.sources.capture.frames import FRAME_DTYPE, FrameBlock
from flowsieve.flows.sources.capture.packets import read_little_endian, read_uint32

MAX_FRAME_BYTES = 1 << 20
"""Twice the largest segment of Linux's BIG TCP. A larger captured length is taken for damage."""
MAGIC_BYTES = 4
_MICROSECONDS_PER_SECOND = 10**6

# pcap
_PCAP_VARIANTS_BY_MAGIC = {
    struct.pack(byte_order + "I", magic): (byte_order, ticks_per_microsecond)
    for byte_order in "<>"
    for magic, ticks_per_microsecond in ((0xA1B2C3D4, 1), (0xA1B23C4D, 1000))
}
_FILE_HEADER_BYTES = 24
_PACKET_HEADER_BYTES = 16

# pcapng. A block is its type, its size, a body and its size again.
_PCAPNG_MAGIC = b"\x0a\x0d\x0d\x0a"
_BYTE_ORDERS_BY_MARK = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_SECTION_BLOCK = 0x0A0D0D0A
_INTERFACE_BLOCK = 1
_OBSOLETE_PACKET_BLOCK = 2
_SIMPLE_PACKET_BLOCK = 3
_ENHANCED_PACKET_BLOCK = 6
_PACKET_BLOCKS = (_OBSOLETE_PACKET_BLOCK, _SIMPLE_PACKET_BLOCK, _ENHANCED_PACKET_BLOCK)
_TIME_RESOLUTION_OPTION = 9
_TIME_OFFSET_OPTION = 14
_MIN_BLOCK_BYTES = 12
_MAX_BLOCK_BYTES = 16 << 20
_TRAILER_BYTES = 4
_PACKET_DATA_OFFSET = 28
_SIMPLE_PACKET_DATA_OFFSET = 12
_INTERFACE_OPTIONS_OFFSET = 16
_MAX_INTERFACES = 65_536
_INTERFACE_DTYPE = np.dtype([("link_type", np.int64), ("ticks_per_second", np.uint64), ("offset_seconds", np.int64)])

CAPTURE_MAGICS = (*_PCAP_VARIANTS_BY_MAGIC, _PCAPNG_MAGIC)
"""The first MAGIC_BYTES bytes of each kind of capture file."""


class FrameSplitter(ABC):
    """Takes a capture file in pieces that can end anywhere."""

    def __init__(self) -> None:
        self._pending = b""
        """The start of the record that the next piece continues."""
        self._consumed_bytes = 0

    def split_bytes(self, piece: bytes) -> Iterator[FrameBlock]:
        """Yield the frames that `piece` completes, as one block; then raise InputError if the file is corrupt."""
        data = self._pending + piece
        frames = np.empty(len(data) // _PACKET_HEADER_BYTES + 1, FRAME_DTYPE)
        frame_count, end, is_damaged = self._scan_records(data, frames)
        self._pending = data[end:]
        self._consumed_bytes += end
        if frame_count:
            yield FrameBlock(np.frombuffer(data, np.uint8), frames[:frame_count])
        if is_damaged:
            raise InputError(f"the capture is damaged at byte {self._consumed_bytes:,}")

    def has_incomplete_packet(self) -> bool:
        """At the end of the file, return whether it ends within a packet; raise InputError if within its header."""
        if not self._consumed_bytes:
            raise InputError(f"the capture ends within its header, at byte {len(self._pending):,}")
        return bool(self._pending)

    @abstractmethod
    def _scan_records(self, data: bytes, frames: np.ndarray) -> tuple[int, int, bool]:
        """Fill `frames`. Return their count, the offset of the first unread record, and whether that is corrupt."""


def create_splitter(magic: bytes) -> FrameSplitter:
    """Return the splitter for a file that starts with `magic`, one of CAPTURE_MAGICS."""
    return _PcapngSplitter() if magic == _PCAPNG_MAGIC else _PcapSplitter(*_PCAP_VARIANTS_BY_MAGIC[magic])


class _PcapSplitter(FrameSplitter):
    def __init__(self, byte_order: str, ticks_per_microsecond: int) -> None:
        super().__init__()
        self._byte_order = byte_order
        self._ticks_per_microsecond = ticks_per_microsecond
        self._link_type = 0

    def _scan_records(self, data: bytes, frames: np.ndarray) -> tuple[int, int, bool]:
        start = 0 if self._consumed_bytes else _FILE_HEADER_BYTES
        if len(data) < start:
            return 0, 0, False
        if start:
            self._link_type = struct.unpack_from(self._byte_order + "20xI", data)[0] & 0xFFFF  # the rest are flags
        array = np.frombuffer(data, np.uint8)
        return _scan_pcap(array, start, self._byte_order == ">", self._ticks_per_microsecond, self._link_type, frames)


class _PcapngSplitter(FrameSplitter):
    def __init__(self) -> None:
        super().__init__()
        self._byte_order = "<"
        self._interfaces = np.zeros(_MAX_INTERFACES, _INTERFACE_DTYPE)
        self._interface_count = 0

    def has_incomplete_packet(self) -> bool:
        block_type = int.from_bytes(self._pending[:4], "big" if self._byte_order == ">" else "little")
        return super().has_incomplete_packet() and (len(self._pending) < 4 or block_type in _PACKET_BLOCKS)

    def _scan_records(self, data: bytes, frames: np.ndarray) -> tuple[int, int, bool]:
        array = np.frombuffer(data, np.uint8)
        frame_count = offset = 0
        while True:
            interfaces = self._interfaces[: self._interface_count]
            count, offset, is_damaged = _scan_pcapng(
                array, offset, self._byte_order == ">", interfaces, frames[frame_count:]
            )
            frame_count += count
            try:
                block_bytes = 0 if is_damaged else self._parse_header_block(data, offset)
            except (struct.error, LookupError, OverflowError):
                return frame_count, offset, True
            if not block_bytes:
                return frame_count, offset, is_damaged
            offset += block_bytes

    def _parse_header_block(self, data: bytes, offset: int) -> int:
        """Apply the section or interface block at `offset`. Return its size, or 0 if `data` ends within the block."""
        if offset + _MIN_BLOCK_BYTES > len(data):
            return 0
        if data.startswith(_PCAPNG_MAGIC, offset):  # each section has its own byte order and interfaces
            self._byte_order = _BYTE_ORDERS_BY_MARK[data[offset + 8 : offset + 12]]
            self._interface_count = 0
        block_type, block_bytes = struct.unpack_from(self._byte_order + "II", data, offset)
        if not _MIN_BLOCK_BYTES <= block_bytes <= _MAX_BLOCK_BYTES:
            raise struct.error
        if offset + block_bytes > len(data):
            return 0
        block = data[offset : offset + block_bytes]
        if block[-_TRAILER_BYTES:] != block[4:8]:
            raise struct.error
        if block_type == _INTERFACE_BLOCK:
            self._interfaces[self._interface_count] = _parse_interface(block[:-_TRAILER_BYTES], self._byte_order)
            self._interface_count += 1
        return block_bytes


def _parse_interface(block: bytes, byte_order: str) -> tuple[int, int, int]:
    options = {_TIME_RESOLUTION_OPTION: b"\x06", _TIME_OFFSET_OPTION: bytes(8)}  # defaults: microseconds, no offset
    offset = _INTERFACE_OPTIONS_OFFSET
    while offset < len(block):
        code, value_bytes = struct.unpack_from(byte_order + "HH", block, offset)
        value_start = offset + 4
        options[code] = block[value_start : value_start + value_bytes]
        offset = value_start + value_bytes + -value_bytes % 4  # values are padded to a multiple of 4 bytes
    is_power_of_two, exponent = divmod(options[_TIME_RESOLUTION_OPTION][0], 128)
    (link_type,) = struct.unpack_from(byte_order + "8xH", block)
    (offset_seconds,) = struct.unpack(byte_order + "q", options[_TIME_OFFSET_OPTION])
    return link_type, (2 if is_power_of_two else 10) ** exponent, offset_seconds


@jit_inline
def _read_field(data: np.ndarray, offset: int, is_big_endian: bool) -> Any:
    """Return the 32-bit integer at `offset`."""
    return read_uint32(data, offset) if is_big_endian else read_little_endian(data, offset, 4)


@jit_compile
def _scan_pcap(
    data: np.ndarray, offset: int, is_big_endian: bool, ticks_per_microsecond: int, link_type: int, frames: np.ndarray
) -> tuple[int, int, bool]:
    frame_count = 0
    while offset + _PACKET_HEADER_BYTES <= len(data):
        frame = frames[frame_count]
        frame.offset = offset + _PACKET_HEADER_BYTES
        frame.captured_length = _read_field(data, offset + 8, is_big_endian)
        if frame.captured_length > MAX_FRAME_BYTES:
            return frame_count, offset, True
        if frame.offset + frame.captured_length > len(data):
            break
        frame.original_length = _read_field(data, offset + 12, is_big_endian)
        frame.link_type = link_type
        microseconds = _read_field(data, offset + 4, is_big_endian) // ticks_per_microsecond
        frame.timestamp_us = _read_field(data, offset, is_big_endian) * _MICROSECONDS_PER_SECOND + microseconds
        offset = frame.offset + frame.captured_length
        frame_count += 1
    return frame_count, offset, False


@jit_compile
def _scan_pcapng(
    data: np.ndarray, offset: int, is_big_endian: bool, interfaces: np.ndarray, frames: np.ndarray
) -> tuple[int, int, bool]:
    """Scan up to the next section block, interface block or incomplete block."""
    frame_count = 0
    while offset + _MIN_BLOCK_BYTES <= len(data):
        block_type = _read_field(data, offset, is_big_endian)
        block_bytes = _read_field(data, offset + 4, is_big_endian)
        end = offset + block_bytes
        if block_type in (_SECTION_BLOCK, _INTERFACE_BLOCK) or end > len(data):
            break
        is_size_valid = _MIN_BLOCK_BYTES <= block_bytes <= _MAX_BLOCK_BYTES
        if not is_size_valid or _read_field(data, end - _TRAILER_BYTES, is_big_endian) != block_bytes:
            return frame_count, offset, True
        if block_type in _PACKET_BLOCKS:
            frame = frames[frame_count]
            if not _parse_packet_block(data[offset : end - _TRAILER_BYTES], is_big_endian, interfaces, frame):
                return frame_count, offset, True
            frame.offset += offset
            frame_count += 1
        offset = end
    return frame_count, offset, False


@jit_inline
def _parse_packet_block(block: np.ndarray, is_big_endian: bool, interfaces: np.ndarray, frame: Any) -> bool:
    """Fill `frame` from a `block` without its trailer, and return whether that is well formed."""
    block_type = _read_field(block, 0, is_big_endian)
    is_simple = block_type == _SIMPLE_PACKET_BLOCK  # has no timestamp, and belongs to the first interface
    interface_id = 0 if is_simple else _read_field(block, 8, is_big_endian)
    if block_type == _OBSOLETE_PACKET_BLOCK:  # the other half is a count of drops
        interface_id = interface_id >> 16 if is_big_endian else interface_id & 0xFFFF
    if interface_id >= len(interfaces):
        return False
    frame.link_type = interfaces[interface_id].link_type
    if is_simple:
        frame.offset = _SIMPLE_PACKET_DATA_OFFSET
        frame.original_length = _read_field(block, 8, is_big_endian)
        frame.captured_length = min(frame.original_length, len(block) - frame.offset)
        frame.timestamp_us = 0
    else:
        frame.offset = _PACKET_DATA_OFFSET
        frame.captured_length = _read_field(block, 20, is_big_endian)
        frame.original_length = _read_field(block, 24, is_big_endian)
        ticks = _read_field(block, 12, is_big_endian) << 32 | _read_field(block, 16, is_big_endian)
        frame.timestamp_us = _convert_ticks(np.uint64(ticks), interfaces[interface_id])
    return 0 <= frame.captured_length <= len(block) - frame.offset


@jit_inline
def _convert_ticks(ticks: Any, interface: Any) -> Any:
    """Return the time in microseconds. Its seconds wrap around at 32 bits, as those of pcap do."""
    seconds = np.int64(ticks // interface.ticks_per_second) + interface.offset_seconds
    microseconds = float(ticks % interface.ticks_per_second) * _MICROSECONDS_PER_SECOND / interface.ticks_per_second
    return (seconds & 0xFFFFFFFF) * _MICROSECONDS_PER_SECOND + int(microseconds)
