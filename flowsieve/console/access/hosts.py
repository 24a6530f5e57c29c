"""The check of the Host header, which stops a web page from reaching the console by DNS rebinding."""

import socket

from fastapi import HTTPException, Request, status

from flowsieve.console.settings import ConsoleSettings, is_loopback_host, parse_host_name, parse_ip_address


class HostCheck:
    """Accepts loopback names, the listen address and `settings.allowed_hosts`, with any port.

    A console that listens beyond loopback also accepts the machine's name and every IP address. It cannot know the
    address by which NAT or a container runtime publishes it, and rebinding needs a name.
    """

    def __init__(self, settings: ConsoleSettings) -> None:
        names = [settings.host, *settings.allowed_hosts]
        if not settings.is_loopback:
            names.append(socket.gethostname())
        self._allowed_names = {parse_host_name(name) for name in names}
        self._allows_any_address = not settings.is_loopback

    def verify_request(self, request: Request) -> None:
        """Raise HTTPException unless the Host header of `request` is allowed."""
        headers = request.headers.getlist("host")
        name = parse_host_name(headers[0]) if len(headers) == 1 else None
        if name is None:
            raise HTTPException(status.HTTP_400_BAD_REQUEST, "The Host header is missing or malformed")
        is_allowed_address = self._allows_any_address and parse_ip_address(name) is not None
        if not (is_allowed_address or is_loopback_host(name) or name in self._allowed_names):
            raise HTTPException(
                status.HTTP_400_BAD_REQUEST,
                f"The console does not answer to the host name {name}. "
                f"If the name is yours, start the console with --allow-host {name}",
            )
