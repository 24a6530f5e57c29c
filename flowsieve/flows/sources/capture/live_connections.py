"""Recognizing the flows of the capturing process's own connections, such as those to Kafka."""

import os
import socket
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path

import polars as pl

_DESCRIPTOR_DIRECTORY = Path("/proc/self/fd")
_MAX_SERVICES = 1024


class OwnConnections:
    """Remembers each TCP service that this process has been seen connected to, with the local address that it used.

    The local port is not compared, so that the short attempts to reconnect during an outage match too.
    """

    def __init__(self) -> None:
        self._services: dict[tuple[str, str, int], None] = {}
        """The local address, the remote address and the remote port of each, with the least recently seen first."""

    def scan_sockets(self) -> None:
        """Add the services of the process's connected sockets."""
        with suppress(OSError):  # without /proc, no flow is left out
            for path in _DESCRIPTOR_DIRECTORY.iterdir():
                if service := _get_service(path):
                    self._services.pop(service, None)
                    self._services[service] = None
        self._services = dict.fromkeys(list(self._services)[-_MAX_SERVICES:])

    def remove_flows(self, flows: pl.DataFrame) -> pl.DataFrame:
        """Return `flows`, which have nfstream's columns, without those of the remembered services."""
        ports = {port for _, _, port in self._services}
        if ports.isdisjoint(flows["dst_port"].unique()) and ports.isdisjoint(flows["src_port"].unique()):
            return flows
        keys = [f"{local_ip} {remote_ip} {port}" for local_ip, remote_ip, port in self._services]
        is_request = pl.concat_str("src_ip", "dst_ip", "dst_port", separator=" ").is_in(keys)
        is_reply = pl.concat_str("dst_ip", "src_ip", "src_port", separator=" ").is_in(keys)
        return flows.remove((pl.col("protocol") == socket.IPPROTO_TCP) & (is_request | is_reply))


def _get_service(descriptor_path: Path) -> tuple[str, str, int] | None:
    """Return the local address, remote address and remote port of a descriptor that is a connected TCP socket."""
    with suppress(OSError):  # another thread may close or reuse the descriptor at any time
        if not descriptor_path.is_socket():
            return None
        descriptor = os.dup(int(descriptor_path.name))
        try:
            connection = socket.socket(fileno=descriptor)
        except OSError:
            os.close(descriptor)
            raise
        with connection:
            if connection.family in (socket.AF_INET, socket.AF_INET6) and connection.type == socket.SOCK_STREAM:
                remote_ip, remote_port, *_ = connection.getpeername()
                return _normalize_address(connection.getsockname()[0]), _normalize_address(remote_ip), remote_port
    return None


def _normalize_address(text: str) -> str:
    """Return a socket's address as it appears in packets: without a zone, and not mapped to IPv6."""
    address = ip_address(text.partition("%")[0])
    return str((isinstance(address, IPv6Address) and address.ipv4_mapped) or address)
