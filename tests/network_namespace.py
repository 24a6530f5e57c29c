"""An isolated network for tests of live capture: a veth pair with each end in a new namespace, and no route out."""

import ctypes
import os
import shutil
import socket
import subprocess
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from flowsieve.flows.sources.capture import LiveCapture
from tests.support import wait_until_contains

SENSOR_INTERFACE = "sensor0"
PEER_INTERFACE = "peer0"
SENSOR_IP = "10.99.0.1"
PEER_IP = "10.99.0.2"

_CLONE_NEWNET = 0x40000000
_LIBC = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Namespace:
    name: str

    def wrap_command(self, *command):
        """Return the arguments that run `command` in the namespace, with the process id of `ip`."""
        return ["ip", "netns", "exec", self.name, *map(str, command)]

    def run_command(self, *command):
        process = subprocess.run(self.wrap_command(*command), capture_output=True, text=True, timeout=120)
        assert process.returncode == 0, process.stderr
        return process.stdout

    def run_ip(self, arguments):
        return subprocess.run(["ip", "-n", self.name, *arguments.split()], check=True, stdout=subprocess.PIPE).stdout

    @contextmanager
    def enter_thread(self):
        """Move this thread into the namespace. The sockets and threads that it creates meanwhile stay there."""
        with Path("/proc/thread-self/ns/net").open() as original, Path("/run/netns", self.name).open() as target:
            _set_namespace(target)
            try:
                yield
            finally:
                _set_namespace(original)

    def create_socket(self, *arguments):
        with self.enter_thread():
            return socket.socket(*arguments)


@dataclass(frozen=True)
class VethPair:
    sensor: Namespace
    """Has SENSOR_INTERFACE, with SENSOR_IP."""
    peer: Namespace
    """Has PEER_INTERFACE, with PEER_IP."""

    def send_frames(self, frames):
        """Send each of the Ethernet `frames` to the sensor's interface, as a mirror port would."""
        with self.peer.create_socket(socket.AF_PACKET, socket.SOCK_RAW) as packet_socket:
            packet_socket.bind((PEER_INTERFACE, 0))
            for frame in frames:
                packet_socket.send(frame)


class NamespaceCapture(LiveCapture):
    """A capture in `namespace`, for a caller that stays outside it and so can reach the test broker."""

    def __init__(self, namespace, interface_name=SENSOR_INTERFACE, settings=None):
        self._namespace = namespace
        self.is_started = False
        with namespace.enter_thread():
            super().__init__(interface_name, settings)

    def __enter__(self):
        with self._namespace.enter_thread():
            super().__enter__()
        self.is_started = True
        return self


@contextmanager
def create_veth_pair():
    """Yield a `VethPair` that is silent until the test sends something, and remove it afterwards."""
    with ExitStack() as stack:
        sensor, peer = (stack.enter_context(_create_namespace()) for _ in range(2))
        sensor.run_ip(f"link add name {SENSOR_INTERFACE} type veth peer name {PEER_INTERFACE} netns {peer.name}")
        ends = (sensor, SENSOR_INTERFACE, SENSOR_IP), (peer, PEER_INTERFACE, PEER_IP)
        for namespace, interface_name, address in ends:
            namespace.run_ip(f"address add {address}/24 dev {interface_name}")
            namespace.run_ip(f"link set dev {interface_name} mtu 9000")
            namespace.run_ip(f"link set dev {interface_name} up")
        for namespace, interface_name, _ in ends:
            wait_for_link(namespace, interface_name)
        yield VethPair(sensor, peer)


def wait_for_link(namespace, interface_name):
    """Block until the interface is operational. Before that, the kernel discards what is sent on it."""
    wait_until_contains(lambda: namespace.run_ip(f"link show dev {interface_name}"), b"state UP")


@contextmanager
def _create_namespace():
    name = f"flowsieve-test-{uuid.uuid4().hex[:10]}"
    has_programs = shutil.which("ip") and shutil.which("nmap")
    if not has_programs or subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs iproute2, nmap, and root to create a namespace")
    try:
        namespace = Namespace(name)
        namespace.run_ip("link set dev lo up")
        with namespace.enter_thread():
            if (path := Path("/proc/sys/net/ipv6/conf/default/disable_ipv6")).exists():
                path.write_text("1")  # no neighbor discovery or multicast reports
        yield namespace
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


def _set_namespace(namespace_file):
    if _LIBC.setns(namespace_file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")
