"""Where the console listens, and who may use it."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from flowsieve.common import InputError

MIN_SECRET_LENGTH = 12
MAX_SECRET_LENGTH = 1024
_DEFAULT_HOST = "127.0.0.1"
_DEFAULT_PORT = 8080
_MAX_PORT = 65535
_AUTHORITY = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]{0,254}))(?::(?P<port>[0-9]{1,5}))?")

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address


@dataclass(frozen=True, kw_only=True)
class ConsoleSettings:
    """The constructor raises InputError for settings that would expose the console without a secret.

    Attributes:
        port: 0 selects a free port.
        allowed_hosts: Further names that a request's Host header may have.
        password: A secret for people, and `token` one for programs. Each works in the sign-in form and as a bearer
            token. If either is set, requests need one on loopback too.
    """

    host: str = _DEFAULT_HOST
    port: int = _DEFAULT_PORT
    allowed_hosts: tuple[str, ...] = ()
    password: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for kind, secret in (("password", self.password), ("token", self.token)):
            if secret is not None and not MIN_SECRET_LENGTH <= len(secret.strip()) <= MAX_SECRET_LENGTH:
                raise InputError(
                    f"The console's {kind} must have {MIN_SECRET_LENGTH} to {MAX_SECRET_LENGTH:,} characters; "
                    "`openssl rand -hex 16` prints a suitable one"
                )
        if not self.secrets and not self.is_loopback:
            raise InputError(
                f"{self.host} is not a loopback address, so the console needs a password or token: set "
                "FLOWSIEVE_CONSOLE_PASSWORD or FLOWSIEVE_CONSOLE_TOKEN, or pass --password-file or --token-file"
            )
        if any(parse_host_name(name) is None for name in self.allowed_hosts):
            raise InputError(
                "--allow-host takes one host name or address, such as console.example.org, "
                "without a scheme, path or wildcard; write an international name in its xn-- form"
            )

    @property
    def secrets(self) -> list[str]:
        return [secret.strip() for secret in (self.password, self.token) if secret]

    @property
    def is_loopback(self) -> bool:
        return is_loopback_host(self.host)


def parse_listen_address(text: str) -> tuple[str, int]:
    """Return the host and port of HOST:PORT, [IPV6]:PORT, HOST or PORT. The defaults are 127.0.0.1 and 8080."""
    text = text.strip().lower()
    match = _AUTHORITY.fullmatch(f":{text}" if text.isdigit() else text)
    if not match or int(match["port"] or 0) > _MAX_PORT:
        raise InputError(
            f"--listen takes HOST:PORT with a port up to {_MAX_PORT}, such as 127.0.0.1:8080 or [::1]:8080, "
            f"not {text!r}"
        )
    return match["ipv6"] or match["name"] or _DEFAULT_HOST, int(match["port"] or _DEFAULT_PORT)


def parse_host_name(authority: str) -> str | None:
    """Return the canonical host of HOST or HOST:PORT, or None if `authority` is malformed."""
    if address := parse_ip_address(authority):
        return str(address)
    if not (match := _AUTHORITY.fullmatch(authority.lower())):
        return None
    if match["ipv6"]:
        return str(address) if (address := parse_ip_address(match["ipv6"])) else None
    return match["name"].removesuffix(".") or None


def parse_ip_address(text: str) -> IpAddress | None:
    """Return the IP address `text`, with an IPv4-mapped address as IPv4, or None for any other text."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback_host(host: str) -> bool:
    address = parse_ip_address(host)
    return address.is_loopback if address else host == "localhost"


def read_secret(kind: Literal["password", "token"], path: Path | None) -> str | None:
    """Return the text of the file `path` if it is given, else FLOWSIEVE_CONSOLE_`kind` unless it is empty.

    Errors omit `path`, because a user may pass the secret itself by mistake.
    """
    if path is None:
        return os.environ.get(f"FLOWSIEVE_CONSOLE_{kind.upper()}") or None
    description = f"the file of --{kind}-file"
    try:
        with path.open(encoding="utf-8-sig") as file:
            secret = file.read(2 * MAX_SECRET_LENGTH).strip()
    except OSError as error:
        raise InputError(f"Cannot read {description}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"Cannot read {description}: it is not UTF-8 text") from None
    if "\n" in secret:
        raise InputError(f"Cannot read {description}: it has more than one line")
    return secret
