"""nfstream's C engine, which computes the counters and statistics of one flow, bound for use in compiled code.

nfstream's own driver costs a Python object per packet and a pickled one per flow, and its decoder drops packets
silently. Only the engine's flow functions are used here. The layouts of their structs are read from the library.
"""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from flowsieve.common import jit_compile, jit_inline, require_extra

MAX_PACKET_BYTES = 0xFFFF
"""The engine's packet sizes have 16 bits."""

_ACCOUNT_IP_BYTES = 1
_WITH_STATISTICS = 1
_NO_TIMEOUT = 1 << 62
_LAST_FLOW_FIELD = "dst2src_fin_packets"
"""The later fields are for payload inspection."""
_CTYPES_BY_SIZE = {1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32, 8: ctypes.c_int64}


class Engine(NamedTuple):
    """C functions, which take pointers as integers, and the packet struct that is their argument."""

    initialize_flow: Any
    update_flow: Any
    free_flow: Any
    copy_memory: Any
    packet: np.ndarray


def create_engine() -> Engine:
    """Return an engine for use by one thread at a time; raise InputError if nfstream is not installed."""
    ffi, library = _load_library()
    functions = [_bind_function(ffi, library, f"meter_{verb}_flow") for verb in ("initialize", "update", "free")]
    copy_memory = ctypes.cast(ctypes.memmove, ctypes.CFUNCTYPE(*[ctypes.c_ssize_t] * 4))
    # `fin` is the first of eight bit fields, which are in the order of TCP's flags.
    packet_dtype = _convert_struct(ffi, "struct nf_packet", "ip_size", bit_field="fin")
    buffer = np.zeros(ffi.sizeof("struct nf_packet"), np.uint8)
    return Engine(*functions, copy_memory, buffer[: packet_dtype.itemsize].view(packet_dtype))  # type: ignore[call-arg]


@cache
def get_flow_dtype() -> np.dtype:
    """Return the layout of the engine's flow struct, up to its last counter."""
    return _convert_struct(_load_library()[0], "struct nf_flow", _LAST_FLOW_FIELD)


def _load_library() -> tuple[Any, Any]:
    require_extra("pcap", "Reading a capture")
    import _lib_engine  # `import nfstream` would load pandas too

    return _lib_engine.ffi, _lib_engine.lib


def _bind_function(ffi: Any, library: Any, name: str) -> Any:
    pointer = ffi.addressof(library, name)
    signature = ffi.typeof(pointer)
    result_type = None if signature.result.kind == "void" else _CTYPES_BY_SIZE[ffi.sizeof(signature.result)]
    argument_types = [_CTYPES_BY_SIZE[ffi.sizeof(argument)] for argument in signature.args]
    return ctypes.CFUNCTYPE(result_type, *argument_types)(int(ffi.cast("uintptr_t", pointer)))


def _convert_struct(ffi: Any, struct_name: str, last_field: str, bit_field: str = "") -> np.dtype:
    """Return the dtype of a C struct up to `last_field`. Of its bit fields, only the word of `bit_field` is kept."""
    fields: Any = {}
    for name, field in ffi.typeof(struct_name).fields:
        if field.bitsize < 0 or name == bit_field:
            fields[name] = (_convert_type(ffi, field.type), field.offset)
        if name == last_field:
            break
    return np.dtype(fields)


def _convert_type(ffi: Any, c_type: Any) -> Any:
    if c_type.kind == "array":
        return f"S{c_type.length}" if c_type.item.cname == "char" else (_convert_type(ffi, c_type.item), c_type.length)
    return "f8" if c_type.cname == "double" else f"u{ffi.sizeof(c_type)}"


@jit_inline
def start_flow(engine: Engine, packet: Any, time_ms: int) -> Any:
    """Return the address of a new flow struct with `packet`, or 0 if memory is exhausted."""
    argument = engine.packet[0]
    argument.vlan_id = packet.vlan_id
    argument.protocol = packet.protocol
    for index in range(6):
        argument.src_mac[index] = packet.src_mac >> 8 * index & 0xFF
        argument.dst_mac[index] = packet.dst_mac >> 8 * index & 0xFF
    address = _fill_packet(engine, packet, time_ms)
    return engine.initialize_flow(address, _ACCOUNT_IP_BYTES, _WITH_STATISTICS, 0, 0, 0, 0)


@jit_inline
def update_flow(engine: Engine, flow_address: int, packet: Any, time_ms: int) -> None:
    """Add `packet` to a flow struct. `time_ms` must not precede the flow's last packet."""
    address = _fill_packet(engine, packet, time_ms)
    engine.update_flow(flow_address, address, _NO_TIMEOUT, _NO_TIMEOUT, _ACCOUNT_IP_BYTES, _WITH_STATISTICS, 0, 0, 0, 0)


@jit_inline
def _fill_packet(engine: Engine, packet: Any, time_ms: int) -> Any:
    """Copy the fields that every call needs from `packet` to the packet struct, and return its address."""
    argument = engine.packet[0]
    argument.direction = 0
    argument.time = time_ms
    argument.ip_version = packet.ip_version
    argument.src_ip[0] = packet.src_head
    argument.src_ip[1] = packet.src_tail
    argument.dst_ip[0] = packet.dst_head
    argument.dst_ip[1] = packet.dst_tail
    argument.src_port = packet.src_port
    argument.dst_port = packet.dst_port
    argument.fin = packet.tcp_flags
    argument.ip_size = min(packet.ip_bytes, MAX_PACKET_BYTES)
    return engine.packet.ctypes.data


@jit_compile
def take_flow_structs(engine: Engine, flow_addresses: np.ndarray, rows: np.ndarray) -> None:
    """Copy the start of each flow struct to a row of the uint8 matrix `rows`, and free the struct."""
    for index, flow_address in enumerate(flow_addresses):
        engine.copy_memory(rows[index].ctypes.data, flow_address, rows.shape[1])
        engine.free_flow(flow_address, 0, 0, 1)
