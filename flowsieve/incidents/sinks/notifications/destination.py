"""Sending a message to one Apprise URL. The URL is a secret, so no log record or error quotes any part of it."""

import hashlib
import logging
import re
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from apprise import Apprise, AppriseAsset, NotifyBase, NotifyFormat, NotifyType, OverflowMode, PersistentStoreMode
from apprise.plugins import N_MGR
from apprise.plugins.discord import NotifyDiscord
from apprise.plugins.email import NotifyEmail
from apprise.plugins.telegram import NotifyTelegram

from flowsieve.common import FlowsieveError, InputError
from flowsieve.incidents.sinks.notifications.messages import Message
from flowsieve.incidents.sinks.notifications.rendering import render_body, render_line
from flowsieve.incidents.sinks.notifications.sanitizing import ELLIPSIS

SEND_TIMEOUT = 30.0
"""Maximum seconds for one message, including name resolution and Apprise's pauses between requests."""
_SOCKET_TIMEOUT = 15.0
"""Replaces Apprise's 4 seconds, after which a slow server would receive the message a second time."""
_MAX_STALLED_THREADS = 4
_MAX_PARTIAL_ATTEMPTS = 3
_TITLE_MARKUP_BYTES = 16
"""What Apprise may add when it joins the title to the body."""
_NOTIFY_TYPES = {"critical": NotifyType.FAILURE, "high": NotifyType.FAILURE, "medium": NotifyType.WARNING}
_PAGING_SERVICES = {
    *("betterstack", "firehydrant", "goalert", "ilert", "incidentio", "jira", "opsgenie"),
    *("pagerduty", "pagertree", "signl4", "spike", "splunk", "squadcast", "xmatters"),
}
"""There each message opens, triggers or closes an alert of the service's own."""
_MIN_FOLLOW_UP_BYTES = 500
"""A lower length limit, such as that of SMS, leaves no room for a summary."""
_QUIET_SETTINGS: dict[str, dict[str, Any]] = {
    "discord": {"ping": []},
    "gotify": {"priority": 3},
    "ntfy": {"priority": "low"},
    "pushover": {"priority": -1},
}
"""By service, the attributes of its plugin that replace the URL's for a follow-up."""
_URL_SEPARATOR = re.compile(r"[\s,]+(?=[A-Za-z0-9]+://)")
_HTTP_STATUS = re.compile(r"\berror=([1-5]\d\d)\b")
_CONNECTION_FAILURE = re.compile(r"connection error", re.IGNORECASE)


class DeliveryError(FlowsieveError):
    """No recipient accepted a message. `status` is the HTTP status, if there was one."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status


@dataclass
class _Attempt:
    """The progress of one message, which the sending thread records."""

    is_complete: bool = False
    accepted_targets: set[str] = field(default_factory=set)
    error: DeliveryError = field(default_factory=lambda: DeliveryError("the service did not accept the message"))


_thread_state = threading.local()
"""In a sending thread, `attempt` is its `_Attempt`."""


class Destination:
    """One URL of `--notify`. Creating it sends nothing.

    Args:
        url: An Apprise URL, or a service's own webhook URL if Apprise recognizes it.
        position: The URL's position among the others, from 1.
        timeout: Maximum seconds for `send_message`.

    Attributes:
        name: The position and the service, such as `1-slack`, for logs and metrics.
        key: Identifies the URL in checkpoints and stores. The hash is slow, because a URL may hold a weak password.
        accepts_follow_ups: Whether a further message with an LLM summary is of use, and pages nobody.

    Raises:
        InputError: `url` is invalid.
    """

    def __init__(self, url: str, position: int, timeout: float = SEND_TIMEOUT) -> None:
        _suppress_library_logs()
        self._plugin = _create_plugin(url, position)
        self._timeout = timeout
        self._threads: list[threading.Thread] = []
        service = type(self._plugin).__name__.removeprefix("Notify").lower()
        self._quiet_settings = _QUIET_SETTINGS.get(service, {})
        self._url_settings = {name: getattr(self._plugin, name) for name in self._quiet_settings}
        self.name = f"{position}-{service}"
        is_too_short = 0 < self._plugin.body_maxlen < _MIN_FOLLOW_UP_BYTES
        self.accepts_follow_ups = service not in _PAGING_SERVICES and not is_too_short
        self.key = hashlib.scrypt(url.encode(errors="replace"), salt=b"flowsieve", n=1 << 13, r=8, p=1, dklen=8).hex()

    def send_message(self, message: Message) -> bool:
        """Send `message`, and return whether all of the URL's recipients accepted it, rather than only some.

        Raises:
            DeliveryError: None of them accepted it within the timeout.
        """
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) >= _MAX_STALLED_THREADS:
            raise DeliveryError(f"{len(self._threads)} earlier requests have not ended")
        for name, value in (self._quiet_settings if message.is_follow_up else self._url_settings).items():
            setattr(self._plugin, name, value)
        attempt = _Attempt()
        # Apprise's own timeout uses a thread pool, where a stalled request would prevent the process from exiting.
        thread = threading.Thread(
            target=self._run_attempt, args=(attempt, self._build_arguments(message)), name="apprise", daemon=True
        )
        self._threads.append(thread)
        thread.start()
        thread.join(self._timeout)
        if attempt.is_complete or attempt.accepted_targets:
            return attempt.is_complete
        if thread.is_alive():
            raise DeliveryError(f"no complete response within {self._timeout:g} s")
        raise attempt.error

    def _build_arguments(self, message: Message) -> dict[str, Any]:
        """Return the arguments of `NotifyBase.notify`. Lengths are counted in bytes, which satisfies every service."""
        plugin = self._plugin
        body_format = NotifyFormat(plugin.resolve_format(NotifyFormat.TEXT))
        title = message.title
        max_bytes = plugin.body_maxlen - plugin.body_reserved
        if plugin.title_maxlen <= 0 or plugin.overflow_amalgamate_title:
            if len(title.encode()) > max_bytes // 2:
                title = title.encode()[: max_bytes // 2].decode(errors="ignore") + ELLIPSIS
            if plugin.title_maxlen <= 0:
                title = render_line(title, body_format.value)
            max_bytes -= len(title.encode()) + _TITLE_MARKUP_BYTES

        def is_short_enough(body: str) -> bool:
            return plugin.body_maxlen <= 0 or len(plugin.dialect_convert(body, body_format).encode()) <= max_bytes

        return {
            "title": title,
            "body": render_body(message, body_format.value, is_short_enough),
            "body_format": body_format,
            "notify_type": _NOTIFY_TYPES.get(message.severity, NotifyType.INFO),
            "overflow": OverflowMode.TRUNCATE,
        }

    def _run_attempt(self, attempt: _Attempt, arguments: dict[str, Any]) -> None:
        """Call the plugin. If only some of its targets fail, call it again, and it skips the others."""
        _thread_state.attempt = attempt
        for _ in range(_MAX_PARTIAL_ATTEMPTS):
            try:
                attempt.is_complete = bool(self._plugin.notify(**arguments))
            except Exception as error:  # noqa: BLE001 - a plugin can raise anything, and its text can quote the URL
                attempt.error = DeliveryError(f"Apprise raised {type(error).__name__}")
            if attempt.is_complete or not attempt.accepted_targets:
                return


def create_destinations(values: Iterable[str]) -> list[Destination]:
    """Return a destination for each distinct URL. As in Apprise, commas or spaces separate several in one value."""
    urls = dict.fromkeys(url.strip(", \t\r\n") for value in values for url in _URL_SEPARATOR.split(value.strip()))
    return [Destination(url, position) for position, url in enumerate(urls, start=1)]


def _create_plugin(url: str, position: int) -> NotifyBase:
    asset = AppriseAsset(
        app_id="flowsieve",
        app_desc="flowsieve",
        image_url_mask="",
        image_url_logo="",
        image_path_mask=False,
        storage_mode=PersistentStoreMode.MEMORY,
        pgp_autogen=False,
        pem_autogen=False,
        http_redirects=False,  # a redirected POST becomes a GET, which succeeds and delivers nothing
    )
    try:
        plugin = Apprise.instantiate(url, asset=asset)
    except Exception:  # noqa: BLE001 - a plugin's parser can raise anything, and its text can quote the URL
        plugin = None
    if plugin is None:
        raise InputError(f"--notify URL {position} {_explain_invalid_url(url)}")
    if _lacks_recipient(plugin):
        raise InputError(f"--notify URL {position} has no valid recipient; see {plugin.setup_url}")
    if "rto=" not in url:
        plugin.socket_read_timeout = max(plugin.socket_read_timeout, _SOCKET_TIMEOUT)
    if "cto=" not in url:  # SMTP uses it for every operation
        plugin.socket_connect_timeout = max(plugin.socket_connect_timeout, _SOCKET_TIMEOUT)
    if isinstance(plugin, NotifyDiscord):
        plugin.parse = False  # sets `allowed_mentions` to the URL's own `ping=`
    # Plugins report each target through these two methods. Apprise itself discards the targets when a call fails.
    plugin.mark_delivered = _record_accepted_target  # type: ignore[method-assign]
    plugin.is_delivered = _is_target_accepted  # type: ignore[method-assign]
    return plugin


def _lacks_recipient(plugin: NotifyBase) -> bool:
    """Return whether Apprise has discarded every recipient as invalid, which it reports only when it sends."""
    if isinstance(plugin, NotifyTelegram):
        return not plugin.targets and not plugin.detect_owner
    return isinstance(plugin, NotifyEmail) and not plugin.targets


def _explain_invalid_url(url: str) -> str:
    scheme, separator, _ = url.lower().partition("://")
    if scheme in ("http", "https"):
        return "is not a webhook URL that Apprise recognizes; use the service's Apprise URL, or --webhook for JSON"
    if not separator or scheme not in N_MGR:
        return "does not start with a scheme that Apprise supports, such as slack://, discord:// or mailtos://"
    plugin_type = N_MGR[scheme]
    if not plugin_type.enabled:
        return f"needs a Python package that is not installed; see {plugin_type.setup_url}"
    return f"is not a valid URL for {plugin_type.service_name}; see {plugin_type.setup_url}"


def _record_accepted_target(key: Any, per_message: bool = False) -> None:
    _thread_state.attempt.accepted_targets.add(repr(key))


def _is_target_accepted(key: Any, per_message: bool = False) -> bool:
    return repr(key) in _thread_state.attempt.accepted_targets


def _suppress_library_logs() -> None:
    """Discard the log records of Apprise and its HTTP libraries, which quote URLs even at the warning level."""
    for name in ("apprise", "urllib3", "requests_oauthlib", "oauthlib"):
        logger = logging.getLogger(name)
        logger.propagate = False
        logger.setLevel(logging.WARNING if name == "apprise" else logging.CRITICAL + 1)
    logging.getLogger("apprise").addFilter(_extract_failure_reason)


def _extract_failure_reason(record: logging.LogRecord) -> bool:
    """Record the reason for a failure, which Apprise reports only in its log, and discard `record`."""
    attempt = getattr(_thread_state, "attempt", None)
    if attempt is not None and record.levelno >= logging.WARNING:
        text = record.getMessage()
        if status_match := _HTTP_STATUS.search(text):
            attempt.error = DeliveryError(f"HTTP {status_match[1]}", int(status_match[1]))
        elif _CONNECTION_FAILURE.search(text):
            attempt.error = DeliveryError("the connection, TLS or the login failed")
    return False
