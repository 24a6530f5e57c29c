"""Opening a network interface for capture, with errors that name the remedy."""

import fcntl
import os
import socket
import struct
import sys
from typing import Literal

from flowsieve.common import InputError
from flowsieve.flows.sources.capture import libpcap
from flowsieve.flows.sources.capture.libpcap import PcapError, PcapHandle

LinkState = Literal["up", "down", "no carrier", "missing"]

_ALL_INTERFACES = "any"
_MAX_LISTED_INTERFACES = 30
_SIOCGIFFLAGS = 0x8913
_IFREQ_FLAGS = struct.Struct("16sH22x")
_IFF_UP = 0x1
_IFF_RUNNING = 0x40
_PRIVILEGE_REMEDY = (
    "Run the command as root, or grant that one capability: AmbientCapabilities=CAP_NET_RAW in a systemd unit, "
    "or --cap-add NET_RAW for a container. docs/interface.md has the commands."
)


def open_interface(name: str, buffer_bytes: int) -> PcapHandle:
    """Return a capture on the interface `name`, with a kernel buffer of `buffer_bytes`.

    Raises:
        InputError: The interface is unknown or down, or the process lacks CAP_NET_RAW.
    """
    try:
        return PcapHandle(os.fsencode(name), buffer_bytes)
    except PcapError as error:
        if error.status == libpcap.PERMISSION_DENIED:
            raise InputError(f"Capturing on {name} needs the CAP_NET_RAW capability. {_PRIVILEGE_REMEDY}") from None
        if error.status == libpcap.INTERFACE_NOT_UP:
            raise InputError(f"The interface {name} is down; bring it up with: ip link set {name} up") from None
        raise InputError(f"Cannot capture on {name}: {error}") from None


def check_interface(name: str) -> None:
    """Raise InputError, with the names of the existing interfaces, unless `name` is one of them or `any`."""
    if sys.platform != "linux":
        raise InputError("Capturing on an interface needs Linux; elsewhere, analyze a file that tcpdump has written")
    if get_link_state(name) != "missing":
        return
    names = [existing_name for _, existing_name in socket.if_nameindex()]
    if len(names) > _MAX_LISTED_INTERFACES:
        names[_MAX_LISTED_INTERFACES:] = ["..."]
    raise InputError(f"There is no interface {name!r}. The interfaces are {', '.join(names)}, and {_ALL_INTERFACES}")


def get_link_state(name: str) -> LinkState:
    """Return the state of the interface `name` in the calling thread's network namespace."""
    if name == _ALL_INTERFACES:
        return "up"
    try:
        socket.if_nametoindex(name)  # the ioctl would truncate a name that is too long
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as control_socket:
            response = fcntl.ioctl(control_socket, _SIOCGIFFLAGS, _IFREQ_FLAGS.pack(os.fsencode(name), 0))
    except (OSError, ValueError):
        return "missing"
    _, flags = _IFREQ_FLAGS.unpack(response)
    if not flags & _IFF_UP:
        return "down"
    return "up" if flags & _IFF_RUNNING else "no carrier"
