"""Reading a pcap or pcapng file as flows, in one pass, so that it can be compressed or a pipe."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO

import polars as pl

from flowsieve.common import InputError, format_count
from flowsieve.flows.mapping import ParsedChunk
from flowsieve.flows.parsers import TextParser
from flowsieve.flows.schema import Repair
from flowsieve.flows.sources.auxiliary_logs import NoFlowsError
from flowsieve.flows.sources.capture.capture_meter import CaptureMeter, MeterSettings
from flowsieve.flows.sources.capture.normalizer import describe_undecoded
from flowsieve.flows.sources.capture.packets import INCOMPLETE_RECORD
from flowsieve.flows.sources.capture.pcap import CAPTURE_MAGICS, MAGIC_BYTES, create_splitter
from flowsieve.flows.sources.compression import READ_ERRORS

_MIN_BATCH_FLOWS = 4096
"""Each batch has a fixed cost downstream, so the flows of a file are collected until there are this many."""
_MAX_BATCH_FLOWS = 8192
"""As a message, a flow has nearly 2 kB, and `replay` holds several copies of a batch."""
_MIN_FULL_PIECE_BYTES = 1 << 20
"""A smaller piece comes from a slow pipe, whose flows are not delayed."""
_FILE_ERRORS: tuple[type[Exception], ...] = (InputError, *READ_ERRORS)
_FIRST_PACKET_READ_BYTES = 1 << 16


def parse_capture(
    magic: bytes, pieces: Iterable[bytes], parser: TextParser, settings: MeterSettings
) -> Iterator[ParsedChunk]:
    """Yield the flows of a capture file, with the frames that are in no flow as repairs.

    Args:
        magic: The first bytes of the file, one of CAPTURE_MAGICS.
        pieces: The whole file. An empty piece says that a pipe is idle.
        parser: Receives the flows as nfstream's CSV, from which their fingerprints and messages derive.
        settings: For the flow meter.

    Raises:
        NoFlowsError: No packet is decoded.
        InputError: The file is corrupt. This, or an error from `pieces`, is raised after the earlier flows.
    """
    splitter = create_splitter(magic)
    writer = _ChunkWriter(parser)
    with CaptureMeter(settings) as meter:
        try:
            for piece in pieces:
                for block in splitter.split_bytes(piece):
                    writer.add_flows(meter.add_frames(block))
                if writer.pending_count >= _MIN_BATCH_FLOWS or len(piece) < _MIN_FULL_PIECE_BYTES:
                    yield from writer.write_chunks(meter.take_repairs())
            incomplete_repairs = [describe_undecoded(INCOMPLETE_RECORD, 1)] if splitter.has_incomplete_packet() else []
        except _FILE_ERRORS:
            writer.add_flows(meter.flush())
            yield from writer.write_chunks(meter.take_repairs(), has_more=False)
            raise
        writer.add_flows(meter.flush())
        yield from writer.write_chunks(meter.take_repairs() + incomplete_repairs, has_more=False)
    if not meter.flow_count:
        causes = "; ".join(f"{count:,} {description}" for description, count in writer.repair_counts.items())
        packets = format_count(meter.frame_count + len(incomplete_repairs), "packet")
        raise NoFlowsError(f"the capture has {packets} and no flows: {causes}" if causes else "the file has no records")


class _ChunkWriter:
    """Collects tables of flows, and passes them to `parser` as CSV."""

    def __init__(self, parser: TextParser) -> None:
        self._parser = parser
        self._tables: list[pl.DataFrame] = []
        self._has_header = False
        self.pending_count = 0
        self.repair_counts: Counter[str] = Counter()

    def add_flows(self, flows: pl.DataFrame) -> None:
        if flows.height:
            self._tables.append(flows)
            self.pending_count += flows.height

    def write_chunks(self, repairs: list[Repair], has_more: bool = True) -> Iterator[ParsedChunk]:
        """Yield the collected flows, and then a chunk with `repairs`."""
        for flows in pl.concat(self._tables).iter_slices(_MAX_BATCH_FLOWS) if self._tables else ():
            buffer = io.BytesIO()
            flows.write_csv(buffer, include_header=not self._has_header)
            self._has_header = True
            yield from self._parser.parse_bytes(buffer.getvalue())
        self._tables = []
        self.pending_count = 0
        if not has_more:
            yield from self._parser.parse_bytes(b"", has_more=False)
        self.repair_counts.update({repair.description: repair.count for repair in repairs})
        yield ParsedChunk(repairs=repairs)


def read_first_timestamp(stream: IO[bytes]) -> int | None:
    """Return the time of a capture's first packet in microseconds, or None if `stream` has none or is no capture.

    Raises:
        InputError: The capture is corrupt before its first packet.
    """
    piece = stream.read(MAGIC_BYTES)
    if piece not in CAPTURE_MAGICS:
        return None
    splitter = create_splitter(piece)
    while piece:
        for block in splitter.split_bytes(piece):
            return int(block.frames["timestamp_us"][0])
        piece = stream.read(_FIRST_PACKET_READ_BYTES)
    return None
