"""Capturing frames with the libpcap that is linked into nfstream's engine.

libpcap writes the frames in its file format to a buffer in memory, so no Python code runs per frame, and the reader
of capture files parses them.
"""

import ctypes
import select
from ctypes import c_char_p, c_int, c_long, c_size_t, c_uint32, c_void_p
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from flowsieve.flows.sources.capture.frames import FrameBlock
from flowsieve.flows.sources.capture.pcap import MAGIC_BYTES, create_splitter

PERMISSION_DENIED = -8
INTERFACE_NOT_UP = -9

BLOCK_TIMEOUT_SECONDS = 0.1
"""The kernel hands over a block of frames when it is full, or after this long."""

_ENGINE_MODULE = "_lib_engine"
_SNAP_BYTES = 512
"""Only headers are read. This holds those of nested tunnels."""
_MAX_DISPATCH_FRAMES = 8192
_RECORD_OVERHEAD_BYTES = 64
"""An upper bound for a record's header, a restored VLAN tag, and the record's share of the file header."""
_ERROR_BUFFER_BYTES = 256
_NETMASK_UNKNOWN = 0xFFFFFFFF
_COUNTER_MODULUS = 1 << 32

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "pcap_create": (c_void_p, c_char_p, c_char_p),
    "pcap_set_snaplen": (c_int, c_void_p, c_int),
    "pcap_set_promisc": (c_int, c_void_p, c_int),
    "pcap_set_timeout": (c_int, c_void_p, c_int),
    "pcap_set_buffer_size": (c_int, c_void_p, c_int),
    "pcap_activate": (c_int, c_void_p),
    "pcap_compile": (c_int, c_void_p, c_void_p, c_char_p, c_int, c_uint32),
    "pcap_setfilter": (c_int, c_void_p, c_void_p),
    "pcap_freecode": (None, c_void_p),
    "pcap_setnonblock": (c_int, c_void_p, c_int, c_char_p),
    "pcap_get_selectable_fd": (c_int, c_void_p),
    "pcap_dispatch": (c_int, c_void_p, c_int, c_void_p, c_void_p),
    "pcap_dump_fopen": (c_void_p, c_void_p, c_void_p),
    "pcap_dump_ftell": (c_long, c_void_p),
    "pcap_dump_close": (None, c_void_p),
    "pcap_stats": (c_int, c_void_p, c_void_p),
    "pcap_geterr": (c_char_p, c_void_p),
    "pcap_statustostr": (c_char_p, c_int),
    "pcap_close": (None, c_void_p),
    "fmemopen": (c_void_p, c_void_p, c_size_t, c_char_p),  # of the C library, which the engine links
}
"""The return type and the parameter types of each function."""


class PcapError(Exception):
    """A call of libpcap failed. `status` is its PCAP_ERROR value, such as PERMISSION_DENIED."""

    def __init__(self, message: str, status: int = -1) -> None:
        super().__init__(message)
        self.status = status


class DropCounts(NamedTuple):
    kernel: int
    """The frames that did not fit in the kernel's buffer."""
    interface: int
    """The frames that the network card or its driver missed."""


class _BpfProgram(ctypes.Structure):
    _fields_ = (("length", ctypes.c_uint), ("instructions", c_void_p))


class PcapHandle:
    """A promiscuous, non-blocking capture on `interface_name`, with a kernel buffer of `buffer_bytes`.

    The constructor and the methods raise PcapError. Use it from one thread at a time.
    """

    def __init__(self, interface_name: bytes, buffer_bytes: int) -> None:
        self._library = _load_library()
        self._dump_buffer = ctypes.create_string_buffer(_MAX_DISPATCH_FRAMES * (_SNAP_BYTES + _RECORD_OVERHEAD_BYTES))
        self._previous_drop_counts = DropCounts(0, 0)
        error_buffer = ctypes.create_string_buffer(_ERROR_BUFFER_BYTES)
        self._handle = self._library.pcap_create(interface_name, error_buffer)
        if not self._handle:
            raise PcapError(error_buffer.value.decode(errors="replace"))
        try:
            self._activate_handle(buffer_bytes)
            self._check_status(self._library.pcap_setnonblock(self._handle, 1, error_buffer))
        except PcapError:
            self.close()
            raise
        self._poller = select.poll()
        self._poller.register(self._library.pcap_get_selectable_fd(self._handle), select.POLLIN)

    def wait_for_frames(self, timeout_seconds: float) -> None:
        """Block until there are frames or an error to read, or until the timeout."""
        self._poller.poll(1000 * timeout_seconds)

    def read_blocks(self) -> list[FrameBlock]:
        """Return up to _MAX_DISPATCH_FRAMES of the frames that the kernel has handed over, without blocking."""
        library = self._library
        file = library.fmemopen(self._dump_buffer, len(self._dump_buffer), b"wb")
        if not (dumper := file and library.pcap_dump_fopen(self._handle, file)):
            raise self._create_error()
        try:
            self._check_status(library.pcap_dispatch(self._handle, _MAX_DISPATCH_FRAMES, library.pcap_dump, dumper))
            byte_count = library.pcap_dump_ftell(dumper)
        finally:
            library.pcap_dump_close(dumper)
        data = ctypes.string_at(self._dump_buffer, byte_count)
        return list(create_splitter(data[:MAGIC_BYTES]).split_bytes(data))

    def take_drop_counts(self) -> DropCounts:
        """Return the drops since the previous call."""
        counters = (c_uint32 * 3)()  # struct pcap_stat: received, dropped, dropped by the interface
        self._check_status(self._library.pcap_stats(self._handle, counters))
        previous_counts, self._previous_drop_counts = self._previous_drop_counts, DropCounts(*counters[1:])
        pairs = zip(self._previous_drop_counts, previous_counts, strict=True)
        return DropCounts(*((count - previous_count) % _COUNTER_MODULUS for count, previous_count in pairs))

    def close(self) -> None:
        if self._handle:
            self._library.pcap_close(self._handle)
            self._handle = None

    def _activate_handle(self, buffer_bytes: int) -> None:
        library = self._library
        library.pcap_set_snaplen(self._handle, _SNAP_BYTES)
        library.pcap_set_promisc(self._handle, 1)
        library.pcap_set_timeout(self._handle, round(1000 * BLOCK_TIMEOUT_SECONDS))
        library.pcap_set_buffer_size(self._handle, buffer_bytes)
        self._check_status(library.pcap_activate(self._handle))
        # The kernel applies the snap length only through a filter. The empty one accepts every frame.
        program = ctypes.byref(_BpfProgram())
        self._check_status(library.pcap_compile(self._handle, program, b"", 1, _NETMASK_UNKNOWN))
        status = library.pcap_setfilter(self._handle, program)
        library.pcap_freecode(program)
        self._check_status(status)

    def _check_status(self, status: int) -> None:
        """Raise PcapError for a negative `status`. A positive one is a count or a warning."""
        if status < 0:
            raise self._create_error(status)

    def _create_error(self, status: int = -1) -> PcapError:
        message = self._library.pcap_geterr(self._handle) or self._library.pcap_statustostr(status)
        return PcapError(message.decode(errors="replace"), status)


@cache
def _load_library() -> ctypes.CDLL:
    """Return nfstream's engine as a shared library, with the types of _SIGNATURES."""
    module_spec = find_spec(_ENGINE_MODULE)
    try:
        library = ctypes.CDLL(module_spec.origin if module_spec else _ENGINE_MODULE)
        for name, (return_type, *parameter_types) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype = return_type
            function.argtypes = parameter_types
    except (OSError, AttributeError) as error:
        raise PcapError(f"this build of nfstream does not export libpcap: {error}") from None
    return library
