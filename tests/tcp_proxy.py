"""A TCP proxy on loopback, with which a test takes a database away from one client without stopping the server."""

import socket
import threading
from contextlib import contextmanager, suppress

from sqlalchemy import make_url

_BUFFER_BYTES = 65_536


class TcpProxy:
    """Forwards each connection on `port` to `target_address`."""

    def __init__(self, target_address):
        self._target_address = target_address
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._lock = threading.Lock()
        self._is_refusing = False
        self._is_forwarding = threading.Event()
        self._is_forwarding.set()
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def drop_connections(self):
        """Close every connection, and each new one until `resume_forwarding`."""
        with self._lock:
            self._is_refusing = True
            for connection in self._sockets:
                _shutdown_socket(connection)

    def pause_forwarding(self):
        """Keep the connections open but forward nothing, like a server that hangs."""
        self._is_forwarding.clear()

    def resume_forwarding(self):
        self._is_refusing = False
        self._is_forwarding.set()

    def close(self):
        _shutdown_socket(self._listener)
        self.drop_connections()
        self._is_forwarding.set()
        for connection in (self._listener, *self._sockets):
            connection.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                with self._lock:
                    if self._is_refusing:
                        client.close()
                        continue
                    server = socket.create_connection(self._target_address)
                    self._sockets += [client, server]
                for source, destination in (client, server), (server, client):
                    destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._forward_data, args=[source, destination], daemon=True).start()

    def _forward_data(self, source, destination):
        with suppress(OSError):
            while data := source.recv(_BUFFER_BYTES):
                self._is_forwarding.wait()
                destination.sendall(data)
        _shutdown_socket(destination)


@contextmanager
def proxy_database(url):
    """Yield a proxy to the server of `url`, and the URL that leads through it."""
    parsed_url = make_url(url)
    proxy = TcpProxy((parsed_url.host, parsed_url.port))
    try:
        yield proxy, parsed_url.set(host="127.0.0.1", port=proxy.port).render_as_string(hide_password=False)
    finally:
        proxy.close()


def _shutdown_socket(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
